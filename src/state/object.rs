//! Anything that the API lists, in one shape.

use std::sync::Arc;

use berth_specs::{
    API_VERSION, ConversationStatus, Event, EventRecord, ImageStatus, Key, Kind, LeaseRecord,
    Metadata, Name, Record, Run, RuntimeStatus, Thread, unknown,
};
use serde::{Serialize, Serializer, ser::SerializeMap};

/// A collection in the API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Resource {
    Records(Kind),
    Runs,
    Leases,
    Threads,
    Events,
}

impl Resource {
    pub fn all() -> impl Iterator<Item = Self> {
        Kind::ALL.iter().copied().map(Self::Records).chain([
            Self::Runs,
            Self::Leases,
            Self::Threads,
            Self::Events,
        ])
    }

    pub fn kind(self) -> &'static str {
        match self {
            Self::Records(kind) => kind.as_str(),
            Self::Runs => "Run",
            Self::Leases => "Lease",
            Self::Threads => "Thread",
            Self::Events => "Event",
        }
    }

    pub fn singular(self) -> String {
        self.kind().to_lowercase()
    }

    pub fn plural(self) -> String {
        self.singular() + "s"
    }

    pub fn short_names(self) -> &'static [&'static str] {
        if self == Self::Records(Kind::Conversation) {
            &["conv"]
        } else {
            &[]
        }
    }
}

impl std::str::FromStr for Resource {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let word = text.to_lowercase();
        let found = Self::all().find(|it| {
            word == it.singular() || word == it.plural() || it.short_names().contains(&&*word)
        });
        found.ok_or_else(|| {
            let known: Vec<String> = Self::all().map(Self::plural).collect();
            unknown(
                "kind",
                text,
                &known.iter().map(String::as_str).collect::<Vec<_>>(),
            )
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Status {
    Conversation(ConversationStatus),
    Runtime(RuntimeStatus),
    Image(ImageStatus),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Body {
    Record(Arc<Record>, Option<Arc<Status>>),
    Run(Arc<Run>),
    Lease(Arc<LeaseRecord>),
    Thread(Arc<Thread>),
    Event(Arc<EventRecord>),
}

impl Body {
    pub fn resource(&self) -> Resource {
        match self {
            Self::Record(record, _) => Resource::Records(record.kind()),
            Self::Run(_) => Resource::Runs,
            Self::Lease(_) => Resource::Leases,
            Self::Thread(_) => Resource::Threads,
            Self::Event(_) => Resource::Events,
        }
    }

    pub fn metadata(&self) -> &Metadata {
        match self {
            Self::Record(record, _) => &record.metadata,
            Self::Run(run) => &run.metadata,
            Self::Lease(lease) => &lease.metadata,
            Self::Thread(thread) => &thread.metadata,
            Self::Event(event) => &event.metadata,
        }
    }

    /// The name of the conversation whose history this is part of.
    pub fn conversation(&self) -> Option<&str> {
        match self {
            Self::Record(..) => None,
            Self::Run(run) => Some(&run.spec.conversation),
            Self::Lease(lease) => Some(&lease.spec.conversation),
            Self::Thread(thread) => Some(&thread.spec.conversation),
            Self::Event(record) => record.event.object.strip_prefix("conversation/"),
        }
    }

    /// The same under a conversation's new name, unless it is still going.
    pub fn moved_to(&self, conversation: &Name) -> Option<Self> {
        let mut moved = self.clone();
        match &mut moved {
            Self::Run(run) if run.status.phase.is_final() => {
                Arc::make_mut(run).spec.conversation = conversation.clone()
            }
            Self::Thread(thread) => Arc::make_mut(thread).spec.conversation = conversation.clone(),
            Self::Event(record) => {
                Arc::make_mut(record).event.object =
                    Key::new(Kind::Conversation, conversation).to_string();
            }
            _ => return None,
        }
        Some(moved)
    }

    /// The platform of the conversation that this is, or belongs to.
    pub fn platform(&self) -> Option<&Name> {
        match self {
            Self::Record(record, _) => record.conversation().map(|spec| &spec.platform),
            Self::Run(run) => Some(&run.spec.platform),
            Self::Lease(lease) => Some(&lease.status.platform),
            Self::Thread(thread) => Some(&thread.spec.platform),
            Self::Event(event) => event.platform.as_ref(),
        }
    }
}

/// A body, as of one resource version.
#[derive(Clone, Debug)]
pub struct Object {
    pub version: u64,
    pub body: Body,
}

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let metadata = Metadata {
            resource_version: self.version.to_string().parse().ok(),
            ..self.body.metadata().clone()
        };
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("apiVersion", API_VERSION)?;
        map.serialize_entry("kind", self.body.resource().kind())?;
        map.serialize_entry("metadata", &metadata)?;
        match &self.body {
            Body::Record(record, status) => {
                map.serialize_entry("spec", &record.spec)?;
                if let Some(status) = status {
                    map.serialize_entry("status", status)?;
                }
            }
            Body::Run(run) => {
                map.serialize_entry("spec", &run.spec)?;
                map.serialize_entry("status", &run.status)?;
            }
            Body::Lease(lease) => {
                map.serialize_entry("spec", &lease.spec)?;
                map.serialize_entry("status", &lease.status)?;
            }
            Body::Thread(thread) => {
                map.serialize_entry("spec", &thread.spec)?;
                map.serialize_entry("status", &thread.status)?;
            }
            Body::Event(record) => {
                let Event {
                    time,
                    r#type,
                    object,
                    reason,
                    message,
                } = &record.event;
                map.serialize_entry("time", time)?;
                map.serialize_entry("type", r#type)?;
                for (field, text) in [("object", object), ("reason", reason), ("message", message)]
                {
                    map.serialize_entry(field, text)?;
                }
                if let Some(platform) = &record.platform {
                    map.serialize_entry("platform", platform)?;
                }
            }
        }
        map.end()
    }
}
