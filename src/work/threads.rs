//! Threads, and which way each one's runs go: to the container, or for a sudo thread to the host.

use std::sync::Arc;

use berth_controllers::not_an_admin;
use berth_specs::{
    Audited, Claim, History, Metadata, Name, Place, PlatformId, Reason, Refusal, Run, RunRequest,
    Sessions, Settings, Thread, ThreadSpec, ThreadStatus, Timestamp,
};
use tokio::sync::OwnedMutexGuard;

use super::locks::Locks;
use crate::state::{Body, Resource, Store};

/// How a request came in. Only a thread's own route can lead to the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    General,
    Thread,
}

/// Where a run of a thread goes. The thread cannot be switched until this is dropped.
pub struct Routed {
    pub name: Name,
    pub place: Place,
    _lock: OwnedMutexGuard<()>,
}

pub struct Threads {
    store: Arc<Store>,
    locks: Locks,
}

/// Notes the sessions that a request names, and keeps those that it leaves out.
pub fn remember(thread: &mut Thread, given: Sessions) {
    let known = &mut thread.spec.sessions;
    *known = Sessions {
        claude: given.claude.or(known.claude.take()),
        codex: given.codex.or(known.codex.take()),
    };
}

impl Threads {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            store,
            locks: Locks::default(),
        })
    }

    fn stored(&self, name: &Name) -> Option<Thread> {
        match &self.store.view.get(Resource::Threads, name)?.body {
            Body::Thread(thread) => Some(Thread::clone(thread)),
            _ => None,
        }
    }

    /// The thread as it is stored, or as every thread starts.
    pub fn get(&self, settings: &Settings, id: &PlatformId) -> Thread {
        let name = self
            .store
            .kept
            .of(&settings.name, &settings.identity)
            .thread_name(id);
        self.stored(&name).unwrap_or_else(|| Thread {
            metadata: Metadata {
                creation_timestamp: Some(Timestamp::now()),
                ..Metadata::named(name)
            },
            spec: ThreadSpec {
                conversation: settings.name.clone(),
                platform: settings.identity.platform.clone(),
                id: id.clone(),
                sessions: Sessions::default(),
            },
            status: ThreadStatus {
                sudo: false,
                history: History::None,
                reason: None,
            },
        })
    }

    /// Held while a thread is switched, and while one of its runs is routed and queued.
    pub async fn lock(
        &self,
        settings: &Settings,
        id: &PlatformId,
    ) -> (OwnedMutexGuard<()>, Thread) {
        let lock = self.locks.of(&self.get(settings, id).metadata.name);
        (lock.lock_owned().await, self.get(settings, id))
    }

    /// Says where a run goes, if it belongs to a thread, and notes the sessions that it names. The request keeps
    /// its context only if the thread is fresh.
    pub async fn route(
        &self,
        settings: &Settings,
        route: Route,
        run: &Run,
        request: &mut RunRequest,
    ) -> Result<Option<Routed>, Refusal> {
        let Some(id) = &request.thread else {
            request.context = None;
            return Ok(None);
        };
        let (lock, mut thread) = self.lock(settings, id).await;
        if thread.status.sudo
            && let Err(refusal) = self.may_run_on_host(route, run)
        {
            let entry = Audited::of(run, "", String::new());
            return Err(self.store.audit.add_refusal(entry, refusal).await);
        }
        if thread.status.history != History::Fresh {
            request.context = None;
        }
        let before = thread.clone();
        if let Some(sessions) = request.sessions.take()
            && route == Route::Thread
        {
            remember(&mut thread, sessions);
        }
        if thread != before {
            self.save(settings, thread.clone()).await?;
        }
        Ok(Some(Routed {
            name: thread.metadata.name,
            place: if thread.status.sudo {
                Place::Host
            } else {
                Place::Container
            },
            _lock: lock,
        }))
    }

    fn may_run_on_host(&self, route: Route, run: &Run) -> Result<(), Refusal> {
        if route == Route::General {
            let message = "this is a sudo thread, which only its own route can run work in";
            return Err(Refusal::new(Reason::Forbidden, message));
        }
        match Claim::of(run.spec.sender.as_ref(), &run.spec.owner) {
            Some(claim) if self.store.catalog().policy().sudoer(&claim).is_some() => Ok(()),
            _ => Err(not_an_admin()),
        }
    }

    /// A thread is part of its conversation's storage, so that it follows a rename and goes with a purge.
    pub async fn save(&self, settings: &Settings, thread: Thread) -> Result<(), Refusal> {
        let kept = self.store.kept.of(&settings.name, &settings.identity);
        self.store.kept.update(&kept, |_| {}).await?;
        self.store
            .history
            .put_durably(Body::Thread(Arc::new(thread)))
            .await
    }

    /// A thread is no longer fresh once a run has started in it.
    pub fn note_run(&self, name: &Name) {
        if let Some(mut thread) = self.stored(name)
            && thread.status.history == History::Fresh
        {
            thread.status.history = History::None;
            thread.status.reason = None;
            self.store.history.put(Body::Thread(Arc::new(thread)));
        }
    }
}
