//! Runs, leases, threads, events and activity: shown at once, and stored at once or within a second.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use berth_controllers::Report;
use berth_host::files::storage_failed;
use berth_specs::{
    Catalog, Event, EventRecord, Metadata, Name, Refusal, Run, Severity, Timestamp, json::to_json,
    printable,
};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::{Notify, watch};

use super::{
    Body, Resource, View,
    database::Database,
    tables::{bodies, rows, save},
};
use crate::shares::Retention;

const KEEP_EVENTS: usize = 2000;
/// How many finished runs are kept of those that had a client, and of those that have a log.
const KEEP_ATTACHED: usize = 1000;
const KEEP_DETACHED: usize = 5000;
const FLUSH_DELAY: Duration = Duration::from_secs(1);

pub struct History {
    database: Database,
    view: Arc<View>,
    catalog: watch::Receiver<Catalog>,
    state: Mutex<State>,
    unsaved: Notify,
    /// Keeps an older state of an object from being stored after a newer one.
    saving: tokio::sync::Mutex<()>,
}

struct State {
    events: Retention,
    attached: Retention,
    detached: Retention,
    activity: BTreeMap<Name, Timestamp>,
    unsaved_objects: BTreeSet<(Resource, Name)>,
    unsaved_activity: bool,
}

impl Default for State {
    fn default() -> Self {
        Self {
            events: Retention::new(KEEP_EVENTS),
            attached: Retention::new(KEEP_ATTACHED),
            detached: Retention::new(KEEP_DETACHED),
            activity: BTreeMap::new(),
            unsaved_objects: BTreeSet::new(),
            unsaved_activity: false,
        }
    }
}

impl State {
    /// Counts an event or a finished run, and returns the one that has to make room for it, if one has.
    fn add(&mut self, body: &Body) -> Option<Name> {
        let name = &body.metadata().name;
        let retention = match body {
            Body::Event(_) => &mut self.events,
            Body::Run(run) if !run.status.phase.is_final() => {
                // A key names the same run again, which must not expire in the turn of the one before it.
                self.detached.remove(name);
                return None;
            }
            Body::Run(run) if run.spec.detached => &mut self.detached,
            Body::Run(_) => &mut self.attached,
            _ => return None,
        };
        retention.add(name, body.platform(), body.conversation())
    }

    fn remove(&mut self, resource: Resource, name: &Name) {
        match resource {
            Resource::Events => self.events.remove(name),
            Resource::Runs => {
                self.attached.remove(name);
                self.detached.remove(name);
            }
            _ => {}
        }
    }
}

fn stored_form(body: &Body) -> Option<String> {
    match body {
        Body::Run(run) => Some(to_json(run)),
        Body::Lease(lease) => Some(to_json(lease)),
        Body::Thread(thread) => Some(to_json(thread)),
        Body::Event(event) => Some(to_json(event)),
        Body::Record(..) => None,
    }
}

impl History {
    pub(super) fn load(
        database: &Database,
        connection: &Connection,
        view: Arc<View>,
        catalog: watch::Receiver<Catalog>,
    ) -> anyhow::Result<Self> {
        let history = Self {
            database: database.clone(),
            view,
            catalog,
            state: Mutex::default(),
            unsaved: Notify::new(),
            saving: Default::default(),
        };
        history.show_stored(connection)?;
        Ok(history)
    }

    pub(super) fn last_active(&self, conversation: &Name) -> Option<Timestamp> {
        self.state.lock().activity.get(conversation).copied()
    }

    pub(super) fn note_activity(&self, report: &Report) {
        // Until the engine has been listed, a report lacks the containers that are there.
        if !report.listed {
            return;
        }
        let activity = report
            .active
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.last_active?)))
            .collect();
        let mut state = self.state.lock();
        if state.activity != activity {
            (state.activity, state.unsaved_activity) = (activity, true);
            self.unsaved.notify_one();
        }
    }

    fn show_stored(&self, connection: &Connection) -> anyhow::Result<()> {
        for body in bodies(connection, Resource::Events)? {
            self.show(Body::Event(serde_json::from_str(&body)?));
        }
        for body in bodies(connection, Resource::Leases)? {
            self.show(Body::Lease(serde_json::from_str(&body)?));
        }
        for body in bodies(connection, Resource::Threads)? {
            self.show(Body::Thread(serde_json::from_str(&body)?));
        }
        let runs = bodies(connection, Resource::Runs)?.map(|body| serde_json::from_str(&body));
        let mut runs: Vec<Arc<Run>> = runs.collect::<Result<_, _>>()?;
        runs.sort_by_key(|run| run.status.finished_at);
        for run in runs {
            self.show(Body::Run(run));
        }

        let activity = rows(connection, "SELECT conversation, time FROM activity")?.into_iter();
        let parsed = activity.filter_map(|[name, time]| name.parse().ok().zip(time.parse().ok()));
        self.state.lock().activity = parsed.collect();
        Ok(())
    }

    /// Logs an event and keeps it.
    pub fn record(&self, event: Event) {
        let Event {
            object,
            reason,
            message,
            ..
        } = &event;
        let message = printable(message);
        match event.r#type {
            Severity::Normal => tracing::info!(%object, %reason, "{message}"),
            Severity::Warning => tracing::warn!(%object, %reason, "{message}"),
        }
        let conversation = object
            .strip_prefix("conversation/")
            .and_then(|name| name.parse().ok());
        let platform = conversation
            .and_then(|name| Some(self.catalog.borrow().conversation(&name)?.platform.clone()));
        // Names sort by time.
        let name = Name::with_suffix("e", &format!("{:016x}", self.view.next_version()));
        let metadata = Metadata {
            creation_timestamp: Some(event.time),
            ..Metadata::named(name)
        };
        self.put(Body::Event(Arc::new(EventRecord {
            metadata,
            event,
            platform,
        })));
    }

    /// Shows an object without storing it.
    pub fn show(&self, body: Body) {
        let resource = body.resource();
        let mut state = self.state.lock();
        let expired = state.add(&body);
        self.view.put(body);
        drop(state);
        if let Some(name) = expired {
            self.forget(resource, &name);
        }
    }

    /// Shows an object, and stores it soon.
    pub fn put(&self, body: Body) {
        let (resource, name) = (body.resource(), body.metadata().name.clone());
        // In this order, since a flush on another thread stores what is shown.
        self.show(body);
        self.save_soon(resource, &name);
    }

    /// Stores an object, and then shows it.
    pub async fn put_durably(&self, body: Body) -> Result<(), Refusal> {
        let _saving = self.saving.lock().await;
        let (resource, name, json) = (
            body.resource(),
            body.metadata().name.clone(),
            stored_form(&body),
        );
        self.database
            .commit(move |db| save(db, resource, &name, json))
            .await
            .map_err(storage_failed)?;
        self.show(body);
        Ok(())
    }

    pub fn forget(&self, resource: Resource, name: &Name) {
        self.state.lock().remove(resource, name);
        self.view.remove(resource, name);
        self.save_soon(resource, name);
    }

    fn save_soon(&self, resource: Resource, name: &Name) {
        self.state
            .lock()
            .unsaved_objects
            .insert((resource, name.clone()));
        self.unsaved.notify_one();
    }

    /// Stores whatever is shown but not yet stored.
    pub async fn flush(&self) -> Result<(), Refusal> {
        let _saving = self.saving.lock().await;
        let (keys, activity) = {
            let mut state = self.state.lock();
            let activity =
                std::mem::take(&mut state.unsaved_activity).then(|| state.activity.clone());
            (std::mem::take(&mut state.unsaved_objects), activity)
        };
        let objects: Vec<_> = keys
            .iter()
            .map(|(resource, name)| (*resource, name.clone(), self.view.get(*resource, name)))
            .collect();
        let saved = self.database.commit(move |db| {
            for (resource, name, object) in objects {
                save(
                    db,
                    resource,
                    &name,
                    object.and_then(|object| stored_form(&object.body)),
                )?;
            }
            let Some(activity) = activity else {
                return Ok(());
            };
            db.execute("DELETE FROM activity", [])?;
            let mut insert = db.prepare_cached("INSERT INTO activity VALUES (?1, ?2)")?;
            for (name, time) in activity {
                insert.execute([name.to_string(), time.to_string()])?;
            }
            Ok(())
        });
        saved.await.map_err(|error| {
            let mut state = self.state.lock();
            state.unsaved_objects.extend(keys);
            state.unsaved_activity = true;
            self.unsaved.notify_one();
            storage_failed(error)
        })
    }

    pub async fn keep_flushing(&self) {
        let mut failing = false;
        loop {
            self.unsaved.notified().await;
            tokio::time::sleep(FLUSH_DELAY).await;
            let failure = self.flush().await.err();
            if let Some(refusal) = failure.as_ref().filter(|_| !failing) {
                tracing::warn!("{refusal}");
            }
            failing = failure.is_some();
        }
    }
}
