//! A set of records. Copying one costs nothing, so a write is tried on a copy and then swapped in.

use std::{collections::BTreeSet, sync::Arc};

use imbl::{OrdMap, OrdSet};

use crate::SecretSpec;
use crate::{
    ConnectorSpec, ConversationSpec, Flag, Identity, ImageRef, ImageSpec, Key, Kind, Name, Policy,
    ProfileSpec, Record, RuntimeSpec, Settings, Spec, State,
};

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    records: [OrdMap<Name, Arc<Record>>; Kind::ALL.len()],
    /// The conversations that claim each platform and id. A valid catalog has one for each.
    identities: OrdMap<Identity, Vec<Name>>,
    /// The conversations with `state: Running`.
    always_running: OrdSet<Name>,
}

impl Catalog {
    pub fn get(&self, key: &Key) -> Option<&Arc<Record>> {
        self.records[key.kind as usize].get(&key.name)
    }

    /// The records of one kind, in name order.
    pub fn of_kind(&self, kind: Kind) -> impl Iterator<Item = &Arc<Record>> {
        self.records[kind as usize].values()
    }

    pub fn count(&self, kind: Kind) -> usize {
        self.records[kind as usize].len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.records.iter().flat_map(OrdMap::values)
    }

    pub fn insert(&mut self, record: Arc<Record>) {
        let key = record.key();
        self.remove(&key);
        if let Some(identity) = record.identity() {
            self.identities
                .entry(identity)
                .or_default()
                .push(key.name.clone());
        }
        if record
            .conversation()
            .is_some_and(|spec| spec.state == Some(State::Running))
        {
            self.always_running.insert(key.name.clone());
        }
        self.records[key.kind as usize].insert(key.name, record);
    }

    pub fn remove(&mut self, key: &Key) -> Option<Arc<Record>> {
        let record = self.records[key.kind as usize].remove(&key.name)?;
        if let Some(identity) = record.identity() {
            self.always_running.remove(&key.name);
            let mut names = self.identities.remove(&identity).unwrap_or_default();
            names.retain(|name| *name != key.name);
            if !names.is_empty() {
                self.identities.insert(identity, names);
            }
        }
        Some(record)
    }

    /// The first conversation that claimed this platform and id.
    pub fn with_identity(&self, identity: &Identity) -> Option<&Name> {
        self.identities.get(identity)?.first()
    }

    pub fn always_running(&self) -> impl ExactSizeIterator<Item = &Name> {
        self.always_running.iter()
    }

    pub fn runtime(&self) -> Option<&RuntimeSpec> {
        self.of_kind(Kind::Runtime)
            .find_map(|record| match &record.spec {
                Spec::Runtime(spec) => Some(spec),
                _ => None,
            })
    }

    pub fn policy(&self) -> Policy {
        let trusted = |record: &Arc<Record>| {
            let spec = self
                .connector(&record.metadata.name)
                .filter(|spec| spec.speaks_for_admins == Some(Flag(true)))?;
            Some((record.metadata.name.clone(), spec.platforms.clone()))
        };
        let admin_connectors = self.of_kind(Kind::Connector).filter_map(trusted).collect();
        Policy {
            admin_connectors,
            ..self.runtime().map(Policy::from).unwrap_or_default()
        }
    }

    pub fn profile(&self, name: &Name) -> Option<&ProfileSpec> {
        match &self.get(&Key::new(Kind::Profile, name))?.spec {
            Spec::Profile(spec) => Some(spec),
            _ => None,
        }
    }

    pub fn secret(&self, name: &Name) -> Option<&SecretSpec> {
        match &self.get(&Key::new(Kind::Secret, name))?.spec {
            Spec::Secret(spec) => Some(spec),
            _ => None,
        }
    }

    pub fn secrets(&self) -> impl Iterator<Item = (&Name, &SecretSpec)> {
        self.of_kind(Kind::Secret)
            .filter_map(|record| Some((&record.metadata.name, self.secret(&record.metadata.name)?)))
    }

    pub fn connector(&self, name: &Name) -> Option<&ConnectorSpec> {
        match &self.get(&Key::new(Kind::Connector, name))?.spec {
            Spec::Connector(spec) => Some(spec),
            _ => None,
        }
    }

    pub fn conversation(&self, name: &Name) -> Option<&ConversationSpec> {
        self.get(&Key::new(Kind::Conversation, name))?
            .conversation()
    }

    /// The records that one conversation cannot do without.
    pub fn needed_by(&self, name: &Name) -> Vec<Key> {
        let profile = self
            .conversation(name)
            .and_then(|spec| spec.profile.as_ref());
        let mut keys = vec![Key::new(Kind::Conversation, name)];
        keys.extend(profile.map(|name| Key::new(Kind::Profile, name)));
        let of_profile = profile.and_then(|name| self.profile(name)?.secrets.as_ref());
        let own = self
            .conversation(name)
            .and_then(|spec| spec.secrets.as_ref());
        for secret in of_profile.into_iter().chain(own).flatten() {
            keys.push(Key::new(Kind::Secret, secret));
        }
        keys
    }

    pub fn images(&self) -> impl Iterator<Item = (&Name, &ImageSpec)> {
        self.of_kind(Kind::Image)
            .filter_map(|record| match &record.spec {
                Spec::Image(spec) => Some((&record.metadata.name, spec)),
                _ => None,
            })
    }

    pub fn default_image(&self) -> ImageRef {
        let named = self
            .runtime()
            .and_then(|runtime| runtime.defaults.as_ref()?.image.as_ref());
        named.map_or_else(ImageRef::built_in, ImageRef::canonical)
    }

    /// Every image that a conversation uses or an Image record builds, in its canonical spelling.
    pub fn image_references(&self) -> BTreeSet<ImageRef> {
        let default = self.default_image();
        let used = self
            .of_kind(Kind::Conversation)
            .filter_map(|record| record.conversation())
            .map(|spec| {
                let inherited = || self.profile(spec.profile.as_ref()?)?.image.as_ref();
                spec.image.as_ref().or_else(inherited).unwrap_or(&default)
            });
        let spelled: BTreeSet<&ImageRef> = used
            .chain(self.images().map(|(_, spec)| &spec.reference))
            .collect();
        spelled.into_iter().map(ImageRef::canonical).collect()
    }

    /// The conversation `name`, with its layers applied.
    pub fn settings(&self, name: &Name) -> Option<Settings> {
        let record = self.get(&Key::new(Kind::Conversation, name))?;
        let profile = record
            .conversation()?
            .profile
            .as_ref()
            .and_then(|name| self.profile(name));
        Settings::layer(record, self.runtime(), profile)
    }
}

impl FromIterator<Record> for Catalog {
    fn from_iter<I: IntoIterator<Item = Record>>(records: I) -> Self {
        let mut catalog = Self::default();
        for record in records {
            catalog.insert(Arc::new(record));
        }
        catalog
    }
}
