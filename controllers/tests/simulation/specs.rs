//! What the operator has declared, and the container that follows from it.

use std::{collections::BTreeMap, sync::Arc};

use berth_controllers::*;
use berth_specs::*;
use serde_json::{Value, json};

pub const CONVERSATIONS: [&str; 4] = ["a", "b", "c", "d"];
pub const IMAGES: [&str; 2] = ["team/x:latest", "team/y:latest"];
pub const ADMIN: &str = "slack:ADMIN";

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn image(text: &str) -> ImageRef {
    text.parse::<ImageRef>().unwrap().canonical()
}

#[derive(Clone, Default)]
pub struct Specs {
    written: BTreeMap<Key, Value>,
    pub catalog: Catalog,
}

impl Specs {
    /// Sets the given fields of a record, which is created if need be.
    pub fn patch(&mut self, key: &Key, fields: Value) {
        let spec = self
            .written
            .entry(key.clone())
            .or_insert_with(|| match key.kind {
                Kind::Runtime => {
                    json!({"waitTimeout": "20s", "adminHostHome": true, "admins": [ADMIN]})
                }
                _ => json!({"platform": "slack", "image": IMAGES[0], "idleTimeout": "5s"}),
            });
        spec.as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        let metadata = json!({"name": key.name});
        let record = json!({"apiVersion": API_VERSION, "kind": key.kind, "metadata": metadata, "spec": spec});
        self.catalog
            .insert(Arc::new(Record::from_value(record, None).unwrap()));
    }

    pub fn delete(&mut self, key: &Key) {
        self.written.remove(key);
        self.catalog.remove(key);
    }
}

/// Like the real one, the name holds the conversation and all that the container cannot change.
pub fn container_name(settings: &Settings, role: Role, image: &ImageId) -> ContainerName {
    let pids = settings.limits.pids.map_or(0, |pids| pids.0);
    ContainerName(format!("berth-{}-{role}.{}.{pids}-sim", settings.name, image.0).into())
}

/// The host refuses every memory limit.
pub fn is_enforceable(settings: &Settings) -> bool {
    settings.limits.memory.is_none()
}
