//! Runs, leases, threads, events and activity: shown at once, and stored at once or within a second.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use berth_controllers::Report;
use berth_host::files::storage_failed;
use berth_specs::{
    Event, EventRecord, Metadata, Name, Refusal, Run, Severity, Timestamp, json::to_json, printable,
};
use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::Notify;

use super::{Body, Resource, Store, bodies, rows, save};

const KEEP_EVENTS: usize = 2000;
/// How many finished runs are kept of those that had a client, and of those that have a log.
const KEEP_ATTACHED: usize = 1000;
const KEEP_DETACHED: usize = 5000;
const FLUSH_DELAY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct History {
    state: Mutex<State>,
    unsaved: Notify,
    /// Keeps an older state of an object from being stored after a newer one.
    saving: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    /// Oldest first.
    events: VecDeque<Name>,
    attached: VecDeque<Name>,
    detached: VecDeque<Name>,
    activity: BTreeMap<Name, Timestamp>,
    unsaved_objects: BTreeSet<(Resource, Name)>,
    unsaved_activity: bool,
}

impl History {
    pub fn last_active(&self, conversation: &Name) -> Option<Timestamp> {
        self.state.lock().activity.get(conversation).copied()
    }

    pub fn note_activity(&self, report: &Report) {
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

impl Store {
    pub(super) fn load_history(&self, connection: &Connection) -> anyhow::Result<()> {
        for body in bodies(connection, Resource::Events)? {
            self.show_history(Body::Event(serde_json::from_str(&body)?));
        }
        for body in bodies(connection, Resource::Leases)? {
            self.show_history(Body::Lease(serde_json::from_str(&body)?));
        }
        for body in bodies(connection, Resource::Threads)? {
            self.show_history(Body::Thread(serde_json::from_str(&body)?));
        }
        let runs = bodies(connection, Resource::Runs)?.map(|body| serde_json::from_str(&body));
        let mut runs: Vec<Arc<Run>> = runs.collect::<Result<_, _>>()?;
        runs.sort_by_key(|run| run.status.finished_at);
        runs.into_iter()
            .for_each(|run| self.show_history(Body::Run(run)));

        let activity = rows(connection, "SELECT conversation, time FROM activity")?.into_iter();
        let parsed = activity.filter_map(|[name, time]| name.parse().ok().zip(time.parse().ok()));
        self.history.state.lock().activity = parsed.collect();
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
            .and_then(|name| Some(self.catalog().conversation(&name)?.platform.clone()));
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
    pub fn show_history(&self, body: Body) {
        let (resource, name) = (body.resource(), body.metadata().name.clone());
        let is_final = |body: &Body| matches!(body, Body::Run(run) if run.status.phase.is_final());
        let before = self
            .view
            .get(resource, &name)
            .map(|object| is_final(&object.body));
        let (was_live, was_final) = (before == Some(false), before == Some(true));
        let mut state = self.history.state.lock();
        // A key names the same run again, which must not expire in the turn of the one before it.
        if !was_live && !is_final(&body) && matches!(&body, Body::Run(run) if run.spec.detached) {
            state.detached.retain(|earlier| *earlier != name);
        }
        let kept = match &body {
            Body::Event(_) if before.is_none() => Some((&mut state.events, KEEP_EVENTS)),
            _ if was_final || !is_final(&body) => None,
            Body::Run(run) if run.spec.detached => Some((&mut state.detached, KEEP_DETACHED)),
            _ => Some((&mut state.attached, KEEP_ATTACHED)),
        };
        let expired = kept.and_then(|(names, most)| {
            names.push_back(name);
            (names.len() > most).then(|| names.pop_front())?
        });
        drop(state);
        self.view.put(body);
        expired.iter().for_each(|name| self.forget(resource, name));
    }

    /// Shows an object, and stores it soon.
    pub fn put(&self, body: Body) {
        self.save_soon(body.resource(), &body.metadata().name);
        self.show_history(body);
    }

    /// Stores an object, and then shows it.
    pub async fn put_durably(&self, body: Body) -> Result<(), Refusal> {
        let _saving = self.history.saving.lock().await;
        let (resource, name, json) = (
            body.resource(),
            body.metadata().name.clone(),
            stored_form(&body),
        );
        self.database
            .commit(move |db| save(db, resource, &name, json))
            .await
            .map_err(storage_failed)?;
        self.show_history(body);
        Ok(())
    }

    pub fn forget(&self, resource: Resource, name: &Name) {
        self.view.remove(resource, name);
        self.save_soon(resource, name);
    }

    fn save_soon(&self, resource: Resource, name: &Name) {
        self.history
            .state
            .lock()
            .unsaved_objects
            .insert((resource, name.clone()));
        self.history.unsaved.notify_one();
    }

    /// Stores whatever is shown but not yet stored.
    pub async fn flush(&self) -> Result<(), Refusal> {
        let _saving = self.history.saving.lock().await;
        let (keys, activity) = {
            let mut state = self.history.state.lock();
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
            activity.iter().try_for_each(|(name, time)| {
                insert
                    .execute([name.to_string(), time.to_string()])
                    .map(drop)
            })
        });
        saved.await.map_err(|error| {
            let mut state = self.history.state.lock();
            state.unsaved_objects.extend(keys);
            state.unsaved_activity = true;
            self.history.unsaved.notify_one();
            storage_failed(error)
        })
    }

    pub async fn keep_flushing(&self) {
        let mut failing = false;
        loop {
            self.history.unsaved.notified().await;
            tokio::time::sleep(FLUSH_DELAY).await;
            let failure = self.flush().await.err();
            if let Some(refusal) = failure.as_ref().filter(|_| !failing) {
                tracing::warn!("{refusal}");
            }
            failing = failure.is_some();
        }
    }
}
