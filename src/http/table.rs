//! The columns that `berth get` and `kubectl get` show.

use std::sync::Arc;

use berth_client::api::{Column, Row, Table};
use berth_specs::{
    Condition, Event, Kind, LeaseRecord, Metadata, Purpose, Record, Run, Spec, Thread, Timestamp,
    Truth, printable,
};
use serde_json::{Value, json};

use crate::state::{Body, Object, Resource, Status};

/// The columns after the name, and those that only the wide form adds.
fn headings(resource: Resource) -> (&'static [&'static str], &'static [&'static str]) {
    match resource {
        Resource::Records(Kind::Conversation) => (
            &["Platform", "Phase", "Reason", "Leases", "Stops in", "Age"],
            &["Id", "Profile", "Manager", "Message"],
        ),
        Resource::Records(Kind::Runtime) => (
            &["Engine", "Slots", "Runs", "Queued", "Problem"],
            &["Socket"],
        ),
        Resource::Records(Kind::Profile) => (&["Image", "Memory", "Cpus", "Age"], &["Manager"]),
        Resource::Records(Kind::Image) => (&["Reference", "State", "Age"], &["Message"]),
        Resource::Records(Kind::Secret) => (
            &["Variable", "Hosts", "From", "Personal", "Age"],
            &["Manager"],
        ),
        Resource::Records(Kind::Connector) => (
            &["Platforms", "Profiles", "Speaks for admins", "Age"],
            &["Manager"],
        ),
        Resource::Runs => (
            &["Conversation", "Phase", "Exit", "Age", "Command"],
            &["Owner", "Sender", "Reason"],
        ),
        Resource::Leases => (
            &["Conversation", "Holder", "Purpose", "Phase", "Expires in"],
            &["Owner"],
        ),
        Resource::Threads => (&["Conversation", "Thread", "Sudo", "History"], &["Reason"]),
        Resource::Events => (&["Age", "Type", "Reason", "Object", "Message"], &[]),
    }
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn joined(items: &[impl ToString], separator: &str) -> String {
    items
        .iter()
        .map(ToString::to_string)
        .collect::<Vec<_>>()
        .join(separator)
}

/// A duration in one unit, as kubectl shows ages.
fn roughly(duration: std::time::Duration) -> String {
    let seconds = duration.as_secs();
    let unit = [(86_400, 'd'), (3600, 'h'), (60, 'm')]
        .into_iter()
        .find(|(size, _)| seconds >= 2 * size)
        .unwrap_or((1, 's'));
    format!("{}{}", seconds / unit.0, unit.1)
}

fn record_cells(
    record: &Record,
    status: Option<&Status>,
    age: String,
    now: Timestamp,
) -> Vec<String> {
    let manager = or_blank(record.metadata.manager.as_ref());
    let problem = |conditions: &[Condition]| {
        conditions
            .iter()
            .find(|it| it.status == Truth::False)
            .cloned()
    };
    match (&record.spec, status) {
        (Spec::Conversation(spec), Some(Status::Conversation(status))) => {
            let (reason, message) = problem(&status.conditions)
                .map(|it| (it.reason, it.message))
                .unwrap_or_default();
            let stops_in = or_blank(
                status
                    .idle_deadline
                    .map(|deadline| roughly(deadline.since(now))),
            );
            let (id, leases) = (
                or_blank(record.identity().map(|it| it.id)),
                status.leases.len().to_string(),
            );
            vec![
                spec.platform.to_string(),
                status.phase.to_string(),
                reason,
                leases,
                stops_in,
                age,
                id,
                or_blank(spec.profile.as_ref()),
                manager,
                message,
            ]
        }
        (_, Some(Status::Runtime(status))) => vec![
            or_blank(status.engine.as_ref().map(|it| {
                format!(
                    "{} {}{}",
                    it.name,
                    it.version,
                    if it.rootless { "" } else { " (not rootless)" }
                )
            })),
            format!("{}/{}", status.running, status.max_running),
            status.runs.to_string(),
            status.queued.to_string(),
            or_blank(
                problem(&status.conditions).map(|it| format!("{}: {}", it.reason, it.message)),
            ),
            or_blank(status.engine.as_ref().map(|it| &it.socket)),
        ],
        (Spec::Image(spec), Some(Status::Image(status))) => {
            let (state, message) = status
                .conditions
                .first()
                .map(|it| (it.reason.clone(), it.message.clone()))
                .unwrap_or_default();
            vec![spec.reference.to_string(), state, age, message]
        }
        (Spec::Profile(spec), _) => {
            let limits = spec.limits.as_ref();
            let (memory, cpus) = (
                or_blank(limits.and_then(|it| it.memory?.0)),
                or_blank(limits.and_then(|it| it.cpus?.0)),
            );
            vec![or_blank(spec.image.as_ref()), memory, cpus, age, manager]
        }
        (Spec::Secret(spec), _) => {
            let from = match (spec.file(), spec.command()) {
                (Some(_), _) => "file",
                (_, Some(_)) => "command",
                _ => "stored",
            };
            vec![
                spec.env.to_string(),
                joined(&spec.hosts, ","),
                from.into(),
                spec.is_personal().to_string(),
                age,
                manager,
            ]
        }
        (Spec::Connector(spec), _) => {
            let (profiles, speaks) = (
                spec.profiles.as_deref().unwrap_or_default(),
                spec.speaks_for_admins.unwrap_or_default().0,
            );
            vec![
                joined(&spec.platforms, ","),
                joined(profiles, ","),
                speaks.to_string(),
                age,
                manager,
            ]
        }
        _ => Vec::new(),
    }
}

fn cells(body: &Body, now: Timestamp) -> Vec<String> {
    let age = or_blank(
        body.metadata()
            .creation_timestamp
            .map(|time| roughly(now.since(time))),
    );
    let queued = |phase: &str, place: Option<usize>| {
        place.map_or(phase.into(), |place| format!("{phase} ({place})"))
    };
    match body {
        Body::Record(record, status) => record_cells(record, status.as_deref(), age, now),
        Body::Run(run) => {
            let Run { spec, status, .. } = &**run;
            let phase = if status.parked.is_some() {
                "Parked".into()
            } else if status.paused.is_some() {
                "Paused".into()
            } else {
                queued(status.phase.as_str(), status.queue_position)
            };
            let command = joined(&spec.command, " ").chars().take(60).collect();
            let (owner, sender, reason) = (
                spec.owner.to_string(),
                or_blank(spec.sender.as_ref()),
                or_blank(status.reason.as_ref()),
            );
            vec![
                spec.conversation.to_string(),
                phase,
                or_blank(status.exit_code),
                age,
                command,
                owner,
                sender,
                reason,
            ]
        }
        Body::Lease(lease) => {
            let LeaseRecord { spec, status, .. } = &**lease;
            let (purpose, phase) = (
                spec.purpose.unwrap_or(Purpose::Turn).to_string(),
                queued(status.phase.as_str(), status.queue_position),
            );
            let expires = or_blank(status.expires_at.map(|time| roughly(time.since(now))));
            vec![
                spec.conversation.to_string(),
                spec.holder.to_string(),
                purpose,
                phase,
                expires,
                status.owner.to_string(),
            ]
        }
        Body::Thread(thread) => {
            let Thread { spec, status, .. } = &**thread;
            let (sudo, reason) = (
                if status.sudo { "on" } else { "off" }.into(),
                or_blank(status.reason.as_ref()),
            );
            vec![
                spec.conversation.to_string(),
                spec.id.to_string(),
                sudo,
                status.history.to_string(),
                reason,
            ]
        }
        Body::Event(record) => {
            let Event {
                r#type,
                object,
                reason,
                message,
                ..
            } = record.event.clone();
            vec![age, r#type.to_string(), reason, object, message]
        }
    }
}

pub fn of_one(object: &Arc<Object>) -> Table {
    let metadata = json!({"resourceVersion": object.version.to_string()});
    of(
        object.body.resource(),
        std::slice::from_ref(object),
        metadata,
    )
}

pub fn of(resource: Resource, objects: &[Arc<Object>], metadata: Value) -> Table {
    let ((narrow, wide), now) = (headings(resource), Timestamp::now());
    let column = |name: &str, priority| {
        let format = if name == "Name" { "name" } else { "" }.into();
        Column {
            name: name.into(),
            r#type: "string".into(),
            format,
            description: String::new(),
            priority,
        }
    };
    let name = column("Name", u8::from(resource == Resource::Events));
    let row = |object: &Arc<Object>| {
        let Metadata { name, labels, .. } = object.body.metadata();
        let cells = [name.to_string()]
            .into_iter()
            .chain(cells(&object.body, now))
            .map(|cell| printable(&cell).into_owned());
        let metadata =
            json!({"name": name, "labels": labels, "resourceVersion": object.version.to_string()});
        Row {
            cells: cells.collect(),
            object: berth_specs::json::raw_json(
                &json!({"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": metadata}),
            ),
        }
    };
    Table {
        api_version: "meta.k8s.io/v1".into(),
        kind: "Table".into(),
        metadata,
        column_definitions: [name]
            .into_iter()
            .chain(narrow.iter().map(|it| column(it, 0)))
            .chain(wide.iter().map(|it| column(it, 1)))
            .collect(),
        rows: objects.iter().map(row).collect(),
    }
}
