//! Locks by name.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use berth_specs::Name;

/// A lock for each name, which takes no memory while nobody wants it.
#[derive(Default)]
pub struct Locks(parking_lot::Mutex<HashMap<Name, Weak<tokio::sync::Mutex<()>>>>);

impl Locks {
    pub fn of(&self, name: &Name) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = self.0.lock();
        if locks.len() == locks.capacity() {
            locks.retain(|_, lock| lock.strong_count() > 0);
        }
        let known = locks.entry(name.clone()).or_default();
        let lock = known.upgrade().unwrap_or_default();
        *known = Arc::downgrade(&lock);
        lock
    }
}
