//! Keeps the world's desired state in step with the records.

use std::{collections::HashSet, time::Duration};

use berth_specs::{Catalog, Key, Kind, Name, State};

use super::Executor;
use crate::{Engine, Store};

/// How long status shows that a container has died, or has failed to start for a cause that may pass.
const TROUBLE_SHOWN: Duration = Duration::from_secs(600);

impl<E: Engine, S: Store> Executor<E, S> {
    /// Takes in written records. Writing one conversation costs the same however many are declared.
    pub fn reload(&mut self, keys: &[Key]) {
        let catalog = self.store.catalog();
        if keys.iter().any(|key| key.kind != Kind::Conversation) {
            return self.reload_all(&catalog);
        }
        for Key { name, .. } in keys {
            let settings = catalog.settings(name);
            let mut is_active = self.world.conversations.contains_key(name);
            if let Some(settings) = &settings {
                self.world.images.entry(settings.image.clone()).or_default();
                is_active |= settings.state == State::Running;
            }
            if is_active {
                self.activate(name).set_settings(settings);
            }
        }
    }

    fn reload_all(&mut self, catalog: &Catalog) {
        let earlier = std::mem::replace(&mut self.world.policy, catalog.policy());
        if earlier.engine != self.world.policy.engine {
            self.world.engine.invalidate();
        }
        for name in catalog.always_running() {
            self.activate(name);
        }
        for (name, conversation) in &mut self.world.conversations {
            conversation.set_settings(catalog.settings(name));
            conversation.blueprints.invalidate();
        }
        self.world.disks.is_stale = true;
        let mut known = std::mem::take(&mut self.world.images);
        for reference in catalog.image_references() {
            let mut probe = known.remove(&reference).unwrap_or_default();
            probe.invalidate();
            self.world.images.insert(reference, probe);
        }
    }

    /// Forgets the conversations that are at rest, and has everything else looked at again.
    pub fn resync(&mut self) {
        let now = self.clock.now();
        let leases = self.world.leases.values();
        let leased: HashSet<&Name> = leases.map(|it| &it.request.conversation).collect();
        self.world.conversations.retain(|name, conversation| {
            if let Some(trouble) = &conversation.trouble
                && !trouble.needs_mending()
                && now.since(trouble.at) > TROUBLE_SHOWN
            {
                conversation.trouble = None;
            }
            leased.contains(name) || !conversation.is_at_rest()
        });
        self.world.engine.invalidate();
        self.reload_all(&self.store.catalog());
    }
}
