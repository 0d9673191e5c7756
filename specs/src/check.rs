//! The checks that look across records.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use crate::{
    AllowList, Catalog, Clash, Fault, Flag, HostPath, Identity, ImageRef, Key, Kind, Limits, Mount,
    Name, NetworkMode, Policy, Record, Settings, Spec, cluster::host_only, kinds::Layer, load,
    overlap, unknown,
};
use crate::{HostPattern, NetworkSpec};

/// With more records of a kind than this, none is suggested: each unknown name would be compared with them all.
const MAX_SUGGESTED: usize = 200;

impl Catalog {
    /// Checks a catalog that was valid until the records at `changed` were written or removed.
    pub fn check(&self, changed: &[Key]) -> Vec<Clash> {
        if changed.iter().any(|key| key.kind != Kind::Conversation) {
            return self.check_all_but(&HashSet::new());
        }
        let checker = Checker::new(self, HashSet::new());
        checker.check(
            changed
                .iter()
                .filter_map(|key| self.get(key))
                .map(AsRef::as_ref),
        )
    }

    /// Checks every record, but says nothing that depends on an `unread` one.
    pub(crate) fn check_all_but(&self, unread: &HashSet<Key>) -> Vec<Clash> {
        Checker::new(self, unread.clone()).check(self.iter().map(AsRef::as_ref))
    }

    /// The ignored `allow` lists that writing `changed` has brought about. Berth 0.1.0 accepted such records,
    /// so one that was in `before`, and is left as it was, holds up no other write.
    pub fn newly_ignored_allow_lists(&self, before: &Self, changed: &[Key]) -> Vec<Clash> {
        let is_new = |record: &&Arc<Record>| {
            before.get(&record.key()) != Some(*record)
                || before.ignored_allow_list(record).is_none()
        };
        let affected: Vec<&Arc<Record>> =
            if changed.iter().any(|key| key.kind != Kind::Conversation) {
                self.iter().collect()
            } else {
                changed.iter().filter_map(|key| self.get(key)).collect()
            };
        let faulty = affected
            .into_iter()
            .filter(|record| self.ignored_allow_list(record).is_some());
        faulty
            .filter(is_new)
            .filter_map(|record| self.ignored_allow_list(record))
            .collect()
    }

    /// The fault of a record that sets one of `mode: Bridge` and an `allow` list, and inherits the other.
    pub(crate) fn ignored_allow_list(&self, record: &Record) -> Option<Clash> {
        let (own, profile) = match &record.spec {
            Spec::Profile(spec) => (spec.network.as_ref()?, None),
            Spec::Conversation(spec) => (spec.network.as_ref()?, spec.profile.as_ref()),
            _ => return None,
        };
        // The nearest layer comes first. A Profile that is missing is a fault of its own.
        let mut inherited = Vec::new();
        if let Some(name) = profile {
            inherited.extend(&self.profile(name)?.network);
        }
        inherited.extend(
            self.runtime()
                .and_then(|runtime| runtime.defaults.as_ref()?.network.as_ref()),
        );
        let inherits_bridge =
            inherited.iter().find_map(|layer| layer.mode) == Some(NetworkMode::Bridge);
        let inherits_list = matches!(
            inherited.iter().find_map(|layer| layer.allow.as_ref()),
            Some(AllowList::Only(_))
        );
        let fault = match (own.mode, &own.allow) {
            (Some(NetworkMode::Bridge), None) if inherits_list => Fault::at(
                "spec.network.mode",
                "`Bridge` reaches every host, and would ignore the inherited `allow` list; use `Proxy`, or lift the list with `allow: unlimited`",
            ),
            (None, Some(AllowList::Only(_))) if inherits_bridge => Fault::at(
                "spec.network.allow",
                "the inherited mode `Bridge` reaches every host, and would ignore this list; add `mode: Proxy`, or remove the list",
            ),
            _ => return None,
        };
        Some(Clash {
            key: record.key(),
            fault,
        })
    }
}

struct Checker<'a> {
    catalog: &'a Catalog,
    policy: Policy,
    unread: HashSet<Key>,
    knows_runtime: bool,
    /// The first Image record for each reference.
    builders: BTreeMap<ImageRef, &'a Name>,
}

impl<'a> Checker<'a> {
    fn new(catalog: &'a Catalog, unread: HashSet<Key>) -> Self {
        let knows_runtime = !unread.iter().any(|key| key.kind == Kind::Runtime);
        let mut builders = BTreeMap::new();
        for (name, spec) in catalog.images() {
            builders.entry(spec.reference.canonical()).or_insert(name);
        }
        Self {
            catalog,
            policy: catalog.policy(),
            unread,
            knows_runtime,
            builders,
        }
    }

    fn check(&self, records: impl Iterator<Item = &'a Record>) -> Vec<Clash> {
        let of_record = |record: &Record| {
            let key = record.key();
            self.faults(record)
                .into_iter()
                .take(load::MAX_FAULTS)
                .map(move |fault| Clash {
                    key: key.clone(),
                    fault,
                })
        };
        records
            .flat_map(of_record)
            .chain(self.over_the_cap())
            .collect()
    }

    fn faults(&self, record: &Record) -> Vec<Fault> {
        let name = &record.metadata.name;
        match &record.spec {
            Spec::Runtime(spec) => {
                let mut faults: Vec<_> = spec
                    .defaults
                    .iter()
                    .flat_map(|it| self.layer(it.layer(), "spec.defaults"))
                    .collect();
                if spec.is_on_cluster() {
                    faults.extend(
                        spec.clone()
                            .take_host_only()
                            .iter()
                            .map(|(field, what)| host_only(field, what)),
                    );
                    if spec
                        .defaults
                        .as_ref()
                        .and_then(|it| it.limits.as_ref()?.pids)
                        .is_none()
                    {
                        faults.extend(
                            self.policy
                                .cluster
                                .lacks(Limits::PIDS)
                                .map(|why| Fault::at("spec.engine", why)),
                        );
                    }
                }
                faults
            }
            Spec::Profile(spec) => self.layer(spec.layer(), "spec"),
            Spec::Connector(spec) => {
                let named = spec.profiles.iter().flatten().enumerate();
                let mut faults: Vec<Fault> = named
                    .filter_map(|(index, name)| {
                        self.profile(name, &format!("spec.profiles.{index}"))
                    })
                    .collect();
                faults.extend(self.secrets(spec.secrets.as_deref(), "spec"));
                faults
            }
            Spec::Secret(_) => Vec::new(),
            Spec::Image(spec) => {
                let reference = spec.reference.canonical();
                let other = self
                    .builders
                    .get(&reference)
                    .filter(|other| **other != name);
                let why = |other| format!("image/{other} already says how `{reference}` is built");
                other
                    .map(|other| Fault::at("spec.reference", why(other)))
                    .into_iter()
                    .collect()
            }
            Spec::Conversation(spec) => {
                let mut faults = self.layer(spec.layer(), "spec");
                faults.extend(
                    spec.workspace
                        .as_ref()
                        .and_then(|path| self.shared(path, "spec.workspace")),
                );
                let is_admin = spec.admin == Some(Flag(true)) && self.policy.is_on_cluster();
                faults.extend(is_admin.then(|| host_only("spec.admin", "the host home")));
                if let Some(settings) = self.catalog.settings(name) {
                    faults.extend(self.layered_network(&settings));
                    faults.extend(self.layered_targets(settings));
                }
                faults.extend(
                    spec.profile
                        .as_ref()
                        .and_then(|name| self.profile(name, "spec.profile")),
                );
                faults.extend(
                    record
                        .identity()
                        .and_then(|identity| self.identity(name, &identity)),
                );
                faults
            }
        }
    }

    fn layer(&self, layer: Layer, parent: &str) -> Vec<Fault> {
        let unshared = |(index, mount): (usize, &Mount)| {
            self.shared(&mount.source, &format!("{parent}.mounts.{index}.source"))
        };
        let pids = layer
            .limits
            .and_then(|limits| limits.pids?.0)
            .filter(|_| self.policy.is_on_cluster());
        let unenforced = pids.and_then(|pids| self.policy.cluster.lacks(pids));
        let unenforced = unenforced.map(|why| Fault::at(&format!("{parent}.limits.pids"), why));
        let has_disk_limit = layer
            .limits
            .is_some_and(|limits| limits.disk.is_some_and(|disk| disk.0.is_some()));
        let unmeasured = (has_disk_limit && self.policy.is_on_cluster()).then(|| Fault::at(&format!("{parent}.limits.disk"), "on Kubernetes only a claim's size limits a conversation's files; set cluster.homeSize and cluster.workspaceSize in the Runtime instead"));
        let unheeded = layer.network.filter(|it| {
            it.mode == Some(NetworkMode::Bridge) && matches!(it.allow, Some(AllowList::Only(_)))
        });
        let unheeded = unheeded.map(|_| {
            Fault::at(
                &format!("{parent}.network.allow"),
                "only the proxy heeds `allow`, and `Bridge` reaches every host; remove one of them",
            )
        });
        layer
            .mounts
            .iter()
            .enumerate()
            .filter_map(unshared)
            .chain(unenforced)
            .chain(unmeasured)
            .chain(unheeded)
            .chain(self.secrets(layer.secrets, parent))
            .chain(layer.network.and_then(|network| idle_rule(network, parent)))
            .collect()
    }

    fn shared(&self, path: &HostPath, field: &str) -> Option<Fault> {
        if self.policy.is_on_cluster() {
            return Some(host_only(field.trim_end_matches(".source"), "host folders"));
        }
        let shared = self
            .policy
            .shared_folders
            .iter()
            .any(|folder| path.is_under(folder));
        let why = || {
            format!(
                "`{path}` is not under any of the Runtime's `sharedFolders`; add it, or a parent, there"
            )
        };
        (!shared && self.knows_runtime).then(|| Fault::at(field, why()))
    }

    fn layered_targets(&self, settings: Settings) -> Option<Fault> {
        let Settings {
            mounts, workspace, ..
        } = settings;
        if let Some((_, why)) = Mount::first_clash(&mounts) {
            return Some(Fault::at(
                "spec.mounts",
                format!("with its layers applied, {why}"),
            ));
        }
        let workspace = workspace?.to_string();
        let mount = mounts
            .iter()
            .find(|mount| overlap(workspace.as_ref(), mount.target.as_path()))?;
        let why = format!(
            "the workspace appears at `{workspace}`, which clashes with the mount target `{}`",
            mount.target
        );
        Some(Fault::at("spec.workspace", why))
    }

    fn profile(&self, name: &Name, field: &str) -> Option<Fault> {
        self.missing(Kind::Profile, name, field)
    }

    fn secrets(&self, names: Option<&[Name]>, parent: &str) -> Vec<Fault> {
        let names = names.unwrap_or_default().iter().enumerate();
        names
            .filter_map(|(index, name)| {
                self.missing(Kind::Secret, name, &format!("{parent}.secrets.{index}"))
            })
            .collect()
    }

    /// The fault of naming a record that there is not.
    fn missing(&self, kind: Kind, name: &Name, field: &str) -> Option<Fault> {
        let key = Key::new(kind, name);
        if self.catalog.get(&key).is_some() || self.unread.contains(&key) {
            return None;
        }
        let known: Vec<&str> = match self.catalog.count(kind) {
            ..=MAX_SUGGESTED => self
                .catalog
                .of_kind(kind)
                .map(|it| &*it.metadata.name)
                .collect(),
            _ => Vec::new(),
        };
        Some(Fault::at(
            field,
            unknown(&kind.as_str().to_lowercase(), name, &known),
        ))
    }

    /// Secrets and rules work only through the proxy, and each Secret needs a variable of its own.
    fn layered_network(
        &self,
        Settings {
            network, secrets, ..
        }: &Settings,
    ) -> Option<Fault> {
        if network.mode == NetworkMode::Bridge && !(secrets.is_empty() && network.rules.is_empty())
        {
            let why = "with its layers applied it has secrets or rules, which `Bridge` would ignore; use `Proxy`, or set them to `[]`";
            return Some(Fault::at("spec.network", why));
        }
        let mut variables = BTreeMap::new();
        for name in secrets {
            let env = &self.catalog.secret(name)?.env;
            if let Some(other) = variables.insert(env, name) {
                return Some(Fault::at(
                    "spec.secrets",
                    format!("secret/{other} and secret/{name} both use the variable {env}"),
                ));
            }
        }
        None
    }

    fn identity(&self, name: &Name, identity: &Identity) -> Option<Fault> {
        let other = self
            .catalog
            .with_identity(identity)
            .filter(|other| *other != name)?;
        let Identity { platform, id } = identity;
        Some(Fault::at(
            "spec.id",
            format!("conversation/{other} already has the {platform} id `{id}`"),
        ))
    }

    fn over_the_cap(&self) -> Option<Clash> {
        let (wanted, cap) = (self.catalog.always_running().len(), self.policy.max_running);
        let name = self
            .catalog
            .always_running()
            .nth(cap)
            .filter(|_| self.knows_runtime)?;
        let why = format!(
            "{wanted} conversations are `Running`, but the Runtime's `maxRunning` is {cap}"
        );
        Some(Clash {
            key: Key::new(Kind::Conversation, name),
            fault: Fault::at("spec.state", why),
        })
    }
}

/// A rule whose host is mistyped would leave the host that was meant with no limits.
fn idle_rule(network: &NetworkSpec, parent: &str) -> Option<Fault> {
    let allowed = network.allow.as_ref()?.hosts()?;
    let is_idle =
        |host: &HostPattern| !host.is_address() && !allowed.iter().any(|it| it.overlaps(host));
    let (index, rule) = network
        .rules
        .iter()
        .flatten()
        .enumerate()
        .find(|(_, rule)| is_idle(&rule.host))?;
    Some(Fault::at(
        &format!("{parent}.network.rules.{index}.host"),
        format!(
            "`{}` is not in `allow`, so this rule limits nothing",
            rule.host
        ),
    ))
}
