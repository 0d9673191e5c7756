//! Joins records with their status, for the view.

use std::{collections::BTreeMap, sync::Arc};

use berth_controllers::Report;
use berth_specs::Timestamp;
use berth_specs::{
    Catalog, Condition, EngineInfo, Key, Kind, Name, Policy, Record, RuntimeStatus, Spec, Truth,
};
use berth_specs::{Reason, Refusal};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{Body, Resource, Status, View};

#[derive(Default)]
struct State {
    report: Report,
    engine: Option<EngineInfo>,
    last_backup: Option<Timestamp>,
    /// The Runtime's conditions that the loop knows nothing of, by type.
    conditions: BTreeMap<String, Condition>,
    /// The last status that was made. Unused conversations mostly have the same one, and share it.
    last: Option<Arc<Status>>,
}

pub struct Statuses {
    view: Arc<View>,
    catalog: watch::Receiver<Catalog>,
    state: Mutex<State>,
}

impl Statuses {
    pub(super) fn new(view: Arc<View>, catalog: watch::Receiver<Catalog>) -> Self {
        Self {
            view,
            catalog,
            state: Mutex::default(),
        }
    }

    pub fn set_engine(&self, engine: EngineInfo) {
        self.state.lock().engine = Some(engine);
        self.show_runtime();
    }

    pub fn set_last_backup(&self, time: Timestamp) {
        self.state.lock().last_backup = Some(time);
        self.show_runtime();
    }

    pub fn last_backup(&self) -> Option<Timestamp> {
        self.state.lock().last_backup
    }

    pub fn remove_condition(&self, condition: &str) {
        if self.state.lock().conditions.remove(condition).is_some() {
            self.show_runtime();
        }
    }

    pub fn engine(&self) -> Option<EngineInfo> {
        self.state.lock().engine.clone()
    }

    /// Sets a condition of the Runtime, and says whether that changed it.
    pub fn set_condition(&self, condition: Condition) -> bool {
        let before = self
            .state
            .lock()
            .conditions
            .insert(condition.r#type.clone(), condition.clone());
        self.show_runtime();
        before != Some(condition)
    }

    pub fn is_failing(&self, condition: &str) -> bool {
        self.state
            .lock()
            .conditions
            .get(condition)
            .is_some_and(|it| it.status == Truth::False)
    }

    /// What the loop last published.
    pub fn report(&self) -> Report {
        self.state.lock().report.clone()
    }

    /// Whether the conversation has a container or a lease, as a deleted one has while it drains.
    pub fn is_active(&self, conversation: &Name) -> bool {
        self.state
            .lock()
            .report
            .active
            .get(conversation)
            .is_some_and(|it| !it.status.containers.is_empty() || !it.status.leases.is_empty())
    }

    pub(super) fn show_report(&self, report: Report) {
        let mut state = self.state.lock();
        let before = std::mem::replace(&mut state.report, report);
        let after = &state.report;
        let everyone = before.engine != after.engine || before.images != after.images;
        let differs = |name: &&Name| {
            before.active.get(name).map(|it| &it.status)
                != after.active.get(name).map(|it| &it.status)
        };
        let names = before
            .active
            .keys()
            .chain(after.active.keys())
            .filter(differs);
        let changed: Vec<_> = names
            .map(|name| Key::new(Kind::Conversation, name))
            .collect();
        drop(state);
        if everyone {
            self.show_all()
        } else {
            self.show(&changed)
        }
    }

    pub(super) fn show_all(&self) {
        let mut state = self.state.lock();
        let catalog = self.catalog.borrow().clone();
        for record in catalog.iter() {
            self.show_record(&mut state, &catalog, record);
        }
        drop(state);
        self.show_runtime();
    }

    pub(super) fn show(&self, keys: &[Key]) {
        // The catalog is read under this lock, so that no thread shows an older record after a newer one.
        let mut state = self.state.lock();
        let catalog = self.catalog.borrow().clone();
        for key in keys.iter().filter(|key| key.kind != Kind::Runtime) {
            match catalog.get(key) {
                Some(record) => self.show_record(&mut state, &catalog, record),
                None => self.view.remove(Resource::Records(key.kind), &key.name),
            }
        }
        drop(state);
        // A layer may have given any conversation another image.
        if keys
            .iter()
            .any(|key| matches!(key.kind, Kind::Runtime | Kind::Profile))
        {
            self.show_all()
        } else {
            self.show_runtime()
        }
    }

    /// The Runtime is shown also when it is not declared, since its status is the host's.
    fn show_runtime(&self) {
        let mut state = self.state.lock();
        let catalog = self.catalog.borrow().clone();
        let record = match catalog.get(&Key::runtime()) {
            Some(record) => record.clone(),
            None => Arc::new(Record::undeclared_runtime()),
        };
        self.show_record(&mut state, &catalog, &record);
    }

    fn show_record(&self, state: &mut State, catalog: &Catalog, record: &Arc<Record>) {
        let status = match &record.spec {
            Spec::Runtime(spec) => Some(Status::Runtime(state.runtime(&spec.into()))),
            Spec::Image(spec) => Some(Status::Image(state.report.image_status(&spec.reference))),
            Spec::Conversation(_) => catalog
                .settings(&record.metadata.name)
                .map(|it| Status::Conversation(state.report.status(&it))),
            Spec::Profile(_) | Spec::Connector(_) | Spec::Secret(_) => None,
        };
        if status.as_ref() != state.last.as_deref() {
            state.last = status.map(Arc::new);
        }
        self.view
            .put(Body::Record(record.clone(), state.last.clone()));
    }
}

impl State {
    /// Only the operator reads the Runtime, so this may name any conversation.
    fn disk_space(&self) -> Condition {
        const TYPE: &str = "DiskSpace";
        let paused: Vec<&str> = self.report.paused.iter().map(|name| &**name).collect();
        if !paused.is_empty() {
            let message = format!("paused for taking too much disk: {}", paused.join(", "));
            let refusal = Refusal::new(Reason::DiskLimit, message)
                .remedy("Run: berth describe conversation NAME");
            return Condition::refused(TYPE, &refusal);
        }
        match &self.report.shortage {
            Some(refusal) => Condition::refused(TYPE, refusal),
            None => Condition::new(
                TYPE,
                Truth::True,
                "Enough",
                "every disk is above minFreeDisk",
            ),
        }
    }

    fn runtime(&self, policy: &Policy) -> RuntimeStatus {
        let engine = match (&self.report.engine, &self.engine) {
            (Some(Err(refusal)), _) => Condition::refused("EngineReady", refusal),
            (
                Some(Ok(())),
                Some(EngineInfo {
                    name,
                    version,
                    rootless: true,
                    ..
                }),
            ) => Condition::new(
                "EngineReady",
                Truth::True,
                "Rootless",
                format!("{name} {version}, rootless"),
            ),
            (Some(Ok(())), Some(EngineInfo { name, version, .. })) => {
                let message = format!(
                    "{name} {version} is not rootless, so whoever escapes a container may gain root"
                );
                Condition::new("EngineReady", Truth::True, "NotRootless", message)
            }
            _ => Condition::new(
                "EngineReady",
                Truth::Unknown,
                "Unchecked",
                "the engine has not answered yet",
            ),
        };
        RuntimeStatus {
            running: self.report.running,
            max_running: policy.max_running,
            runs: self.report.runs,
            queued: self.report.queued,
            conditions: [engine, self.disk_space()]
                .into_iter()
                .chain(self.conditions.values().cloned())
                .collect(),
            engine: self.engine.clone(),
            last_backup: self.last_backup,
        }
    }
}
