//! Sudo threads: which way a thread's runs go, and the switch between the two.

use std::{
    io::{self, Seek},
    path::Path,
    sync::Arc,
    time::Duration,
};

use berth_engines::Abilities;
use berth_host::{blocking, files::private_folder};
use berth_specs::{
    Audited, Claim, History, Metadata, Name, Place, PlatformId, Reason, Refusal, Run, RunRequest,
    SUDO_PLATFORM, Sessions, Settings, Thread, ThreadSpec, ThreadStatus, Timestamp,
};
use berth_supervisor::history::{MAX_SIZE, Side};
use tokio::{io::AsyncWriteExt, sync::OwnedMutexGuard};
use tokio_util::io::ReaderStream;

use super::{Mode, Runs};
use crate::state::{Body, Resource};

/// The thread is locked meanwhile, and a process in the container can hold the carry up.
const CARRY_TIMEOUT: Duration = Duration::from_secs(120);

/// How a request came in. Only a thread's own route can lead to the host.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    General,
    Thread,
}

/// A thread that cannot be switched until this is dropped.
pub type Locked = (OwnedMutexGuard<()>, Thread);

/// A request to switch a thread.
pub struct Switch {
    pub thread: PlatformId,
    pub sudo: bool,
    pub claim: Claim,
    pub sessions: Sessions,
}

fn forbidden(message: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::Forbidden, message)
}

fn remember(thread: &mut Thread, given: Sessions) {
    let known = &mut thread.spec.sessions;
    *known = Sessions {
        claude: given.claude.or(known.claude.take()),
        codex: given.codex.or(known.codex.take()),
    };
}

impl Runs {
    /// The thread as it is stored, or as every thread starts.
    pub fn thread(&self, settings: &Settings, id: &PlatformId) -> Thread {
        let name = self
            .store
            .kept
            .of(&settings.name, &settings.identity)
            .thread_name(id);
        match self
            .store
            .view
            .get(Resource::Threads, &name)
            .as_deref()
            .map(|object| &object.body)
        {
            Some(Body::Thread(thread)) => Thread::clone(thread),
            _ => Thread {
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
            },
        }
    }

    /// Held while a thread is switched, and while one of its runs is routed and queued.
    pub(super) async fn lock_thread(&self, settings: &Settings, id: &PlatformId) -> Locked {
        let lock = self
            .thread_locks
            .of(&self.thread(settings, id).metadata.name);
        (lock.lock_owned().await, self.thread(settings, id))
    }

    /// Says where a run of a locked thread goes, and notes the sessions that it names.
    pub(super) async fn route(
        &self,
        settings: &Settings,
        mut thread: Thread,
        route: Route,
        run: &Run,
        request: &mut RunRequest,
    ) -> Result<Place, Refusal> {
        let is_admin = Claim::of(run.spec.sender.as_ref(), &run.spec.owner)
            .is_some_and(|claim| self.store.catalog().policy().sudoer(&claim).is_some());
        let refusal = match (thread.status.sudo, route) {
            (true, Route::General) => Some(forbidden(
                "this is a sudo thread, which only its own route can run work in",
            )),
            (true, Route::Thread) if !is_admin => Some(berth_controllers::not_an_admin()),
            _ => None,
        };
        if let Some(refusal) = refusal {
            return Err(self
                .store
                .audit
                .add_refusal(Audited::of(run, "", String::new()), refusal)
                .await);
        }
        request
            .context
            .take_if(|_| thread.status.history != History::Fresh);
        let before = thread.clone();
        remember(
            &mut thread,
            request
                .sessions
                .take()
                .filter(|_| route == Route::Thread)
                .unwrap_or_default(),
        );
        let place = if thread.status.sudo {
            Place::Host
        } else {
            Place::Container
        };
        if thread != before {
            self.save_thread(settings, thread).await?;
        }
        Ok(place)
    }

    /// A thread is part of its conversation's storage, so that it follows a rename and goes with a purge.
    async fn save_thread(&self, settings: &Settings, thread: Thread) -> Result<(), Refusal> {
        self.store
            .kept
            .update(
                &self.store.kept.of(&settings.name, &settings.identity),
                |_| {},
            )
            .await?;
        self.store
            .history
            .put_durably(Body::Thread(Arc::new(thread)))
            .await
    }

    /// A thread is no longer fresh once a run has started in it.
    pub(super) fn thread_has_run(&self, name: &Name) {
        if let Some(Body::Thread(thread)) = self
            .store
            .view
            .get(Resource::Threads, name)
            .as_deref()
            .map(|object| &object.body)
            && thread.status.history == History::Fresh
        {
            let status = ThreadStatus {
                history: History::None,
                reason: None,
                ..thread.status.clone()
            };
            self.store.history.put(Body::Thread(Arc::new(Thread {
                status,
                ..Thread::clone(thread)
            })));
        }
    }

    /// Switches a thread and carries its history over. The switch holds even if the history cannot follow.
    pub async fn switch(
        self: Arc<Self>,
        settings: Settings,
        switch: Switch,
    ) -> Result<Thread, Refusal> {
        let (_lock, mut thread) = self.lock_thread(&settings, &switch.thread).await;
        let Switch {
            thread: id,
            sudo,
            claim,
            sessions,
        } = switch;
        let entry = Audited {
            time: Timestamp::now(),
            action: if sudo { "SudoOn" } else { "SudoOff" }.into(),
            conversation: settings.name.clone(),
            by: claim.by.clone(),
            detail: String::new(),
            thread: Some(id.clone()),
            sender: Some(claim.sender.clone()),
        };
        let kept = self.store.kept.of(&settings.name, &settings.identity);
        let in_thread = |run: &Run| {
            kept.goes_by(&run.spec.conversation) && run.spec.thread.as_ref() == Some(&id)
        };
        let runs: Vec<_> = self
            .live
            .lock()
            .values()
            .filter(|live| in_thread(&live.run()))
            .cloned()
            .collect();
        let refusal = if !Abilities::of(&self.store.catalog().policy()).host_runs {
            Some(Refusal::new(
                Reason::Unsupported,
                "`engine: kubernetes` cannot give sudo threads",
            ))
        } else if &*settings.identity.platform != SUDO_PLATFORM {
            Some(forbidden("sudo is for Slack threads only"))
        } else if self.store.catalog().policy().sudoer(&claim).is_none() {
            Some(berth_controllers::not_an_admin())
        } else if thread.status.sudo == sudo {
            return Ok(thread);
        } else {
            let busy = runs
                .iter()
                .map(|live| live.run())
                .find(|run| run.status.parked.is_none());
            busy.map(|run| {
                Refusal::new(
                    Reason::Busy,
                    format!("run/{} is still going or queued", run.metadata.name),
                )
                .remedy("Wait for it, or kill it")
            })
        };
        if let Some(refusal) = refusal {
            return Err(self.store.audit.add_refusal(entry, refusal).await);
        }
        self.store.audit.add(entry).await?;
        // A parked run would wake up on the wrong side.
        runs.iter().for_each(|parked| parked.kill(None));
        futures_util::future::join_all(runs.iter().map(|parked| parked.ended())).await;

        remember(&mut thread, sessions);
        thread.status = ThreadStatus {
            sudo,
            history: History::Fresh,
            reason: Some("the carry was interrupted".into()),
        };
        self.save_thread(&settings, thread.clone()).await?;
        let carried =
            tokio::time::timeout(CARRY_TIMEOUT, self.carry(&settings, &thread, claim)).await;
        let failure = carried
            .unwrap_or_else(|_| Err(anyhow::anyhow!("the carry took too long")))
            .err();
        thread.status = ThreadStatus {
            sudo,
            history: if failure.is_none() {
                History::Carried
            } else {
                History::Fresh
            },
            reason: failure.map(|why| why.to_string()),
        };
        self.store
            .history
            .put(Body::Thread(Arc::new(thread.clone())));
        self.store.history.flush().await.map(|()| thread)
    }

    /// Copies the history to the side that the thread is now on. A tool does the container's half.
    async fn carry(
        self: &Arc<Self>,
        settings: &Settings,
        thread: &Thread,
        claim: Claim,
    ) -> anyhow::Result<()> {
        let Sessions { claude, codex } = &thread.spec.sessions;
        anyhow::ensure!(
            claude.is_some() || codex.is_some(),
            "no session is known for this thread"
        );
        let [claude, codex] =
            [claude, codex].map(|id| id.as_deref().unwrap_or_default().to_owned());
        let to_host = thread.status.sudo;
        let request = self.tool_request(
            &[
                if to_host {
                    "export-history"
                } else {
                    "import-history"
                },
                &claude,
                &codex,
            ],
            Some(claim.sender),
            !to_host,
        )?;
        let mut tool = self.tool(
            self.start_in(settings, request, claim.by, Mode::Service, None)
                .await?,
        )?;

        let (home, folder) = (
            self.layout.home.clone(),
            self.layout.thread(&thread.metadata.name),
        );
        private_folder(&folder)?;
        let mut archive = tempfile::tempfile_in(&self.layout.state)?;
        if to_host {
            let (mut file, mut size) = (tokio::fs::File::from_std(archive.try_clone()?), 0);
            while let Some(bytes) = tool.output.next().await? {
                size += bytes.len() as u64;
                anyhow::ensure!(size <= MAX_SIZE, "the history is too large");
                file.write_all(&bytes).await?;
            }
            file.flush().await?;
        }
        let archive = blocking(move || {
            let side = Side {
                home: &home,
                working_folder: &Path::canonicalize(&folder)?,
                claude: &claude,
                codex: &codex,
            };
            archive.rewind()?;
            if to_host {
                side.import(io::BufReader::new(&archive))
            } else {
                side.export(io::BufWriter::new(&archive))
            }?;
            archive.rewind().map(|()| archive)
        });
        let archive = archive.await?;
        if !to_host {
            tool.feed(ReaderStream::with_capacity(
                tokio::fs::File::from_std(archive),
                1 << 18,
            ))
            .await?;
        }
        Ok(())
    }
}
