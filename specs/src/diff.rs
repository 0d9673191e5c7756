//! What changes between two sets of records, what that does, and where it widens access.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::SecretSpec;
use crate::{
    API_VERSION, Catalog, Flag, Key, Kind, Mount, Name, NetworkMode, Record, Settings, printable,
    scalar::keywords, status::report,
};

keywords!(
    /// What a write does to one record.
    Verb { Created = "created", Configured = "configured", Deleted = "deleted" }
);

impl Verb {
    /// Given whether the record is there before and after.
    pub fn between(before: bool, after: bool) -> Self {
        match (before, after) {
            (true, true) => Self::Configured,
            (false, _) => Self::Created,
            (true, false) => Self::Deleted,
        }
    }
}

report! {
    /// One field's change. A side that is absent was not set.
    FieldChange {
        field: String,
    }
    optional {
        before: String,
        after: String,
    }
}

report! {
    /// One record's change.
    RecordChange {
        /// As `conversation/NAME`.
        object: String,
        verb: Verb,
        fields: Vec<FieldChange>,
        /// Each way in which the change widens access.
        widens: Vec<String>,
        /// Consequences that are easy to overlook.
        notes: Vec<String>,
    }
}

report! {
    /// A number of containers, and how many of them have work to finish first.
    #[derive(Copy, Default)]
    Tally {
        containers: usize,
        after_draining: usize,
    }
}

report! {
    /// What would happen to the containers that there are.
    #[derive(Default)]
    Effects {
        recreated: Tally,
        stopped: Tally,
        removed: Tally,
        /// Stopped containers that would be recreated at their next use.
        recreated_later: usize,
        started: usize,
    }
}

report! {
    /// Everything that a write would change.
    Diff {
        changes: Vec<RecordChange>,
        /// How many conversations would need a new container, for each field that causes it.
        outdated: BTreeMap<String, usize>,
    }
    optional {
        /// Known only to a running daemon.
        effects: Effects,
    }
}

impl Diff {
    pub fn between(before: &Catalog, after: &Catalog) -> Self {
        let keys: BTreeSet<Key> = before
            .iter()
            .chain(after.iter())
            .map(|record| record.key())
            .collect();
        let changes: Vec<_> = keys
            .iter()
            .filter_map(|key| change(key, before, after))
            .collect();
        let mut outdated = BTreeMap::new();
        for Key { name, .. } in keys
            .iter()
            .filter(|key| key.kind == Kind::Conversation && !changes.is_empty())
        {
            let differences = before
                .settings(name)
                .zip(after.settings(name))
                .map(|(old, new)| old.container_differences(&new));
            if let Some(fields) = differences.filter(|fields| !fields.is_empty()) {
                *outdated.entry(fields.join(", ")).or_default() += 1;
            }
        }
        Self {
            changes,
            outdated,
            effects: None,
        }
    }
}

fn change(key: &Key, before: &Catalog, after: &Catalog) -> Option<RecordChange> {
    let (old, new) = (
        before.get(key).map(AsRef::as_ref),
        after.get(key).map(AsRef::as_ref),
    );
    if old
        .zip(new)
        .is_some_and(|(old, new)| old.says_the_same(new))
    {
        return None;
    }
    let verb = Verb::between(old.is_some(), new.is_some());
    let (was, is) = (
        old.filter(|_| new.is_some())
            .map(leaves)
            .unwrap_or_default(),
        new.map(leaves).unwrap_or_default(),
    );
    let names: BTreeSet<&String> = was.keys().chain(is.keys()).collect();
    let field = |name: &String| FieldChange {
        field: name.clone(),
        before: was.get(name).cloned(),
        after: is.get(name).cloned(),
    };
    let fields: Vec<_> = names
        .into_iter()
        .map(field)
        .filter(|field| field.before != field.after)
        .collect();

    let changes =
        |field: &str| verb == Verb::Configured && fields.iter().any(|it| it.field == field);
    let notes = [
        (
            changes("workspace"),
            "no files are moved: the old workspace stays where it is",
        ),
        (
            changes("platform") || changes("id"),
            "platform and id cannot be changed, so the daemon refuses this",
        ),
        (
            changes("engine") && before.policy().is_on_cluster() != after.policy().is_on_cluster(),
            "no files are moved between the host and the cluster; bring them over with backup and restore",
        ),
        (
            changes("engine"),
            "conversations refuse work until their images are on the new engine",
        ),
        (
            key.kind == Kind::Conversation && verb == Verb::Deleted,
            "its HOME and workspace are kept",
        ),
        (
            key.kind == Kind::Image
                && new.is_some()
                && old.map(|it| &it.spec) != new.map(|it| &it.spec),
            "its conversations refuse work until it is built: berth image build",
        ),
    ];
    let notes = notes
        .into_iter()
        .filter(|(applies, _)| *applies)
        .map(|(_, note)| note.to_owned())
        .collect();
    Some(RecordChange {
        object: key.to_string(),
        verb,
        fields,
        widens: widenings(key, before, after),
        notes,
    })
}

/// Every value that a record sets, by its dotted path. A list is one value, but mounts go by target.
fn leaves(record: &Record) -> BTreeMap<String, String> {
    fn collect(path: String, value: &Value, into: &mut BTreeMap<String, String>) {
        let join = |name: &str| {
            if path.is_empty() {
                name.to_owned()
            } else {
                format!("{path}.{name}")
            }
        };
        match value {
            Value::Null => {}
            Value::Object(fields) => {
                for (name, value) in fields {
                    collect(join(name), value, into);
                }
            }
            Value::Array(mounts) if path.ends_with("mounts") => {
                into.extend(mounts.iter().map(|mount| {
                    let mode = if mount["readOnly"] == true {
                        "read-only"
                    } else {
                        "read-write"
                    };
                    (
                        format!("{path}[{}]", plain(&mount["target"])),
                        format!("{} ({mode})", plain(&mount["source"])),
                    )
                }))
            }
            Value::Array(items) => drop(into.insert(
                path,
                format!(
                    "[{}]",
                    items.iter().map(plain).collect::<Vec<_>>().join(", ")
                ),
            )),
            scalar => drop(into.insert(path, plain(scalar))),
        }
    }
    fn plain(value: &Value) -> String {
        value
            .as_str()
            .filter(|text| !text.is_empty())
            .map_or_else(|| value.to_string(), str::to_owned)
    }
    let mut leaves = BTreeMap::new();
    collect(String::new(), &json!(record.spec), &mut leaves);
    collect(
        "metadata".into(),
        &json!({"labels": record.metadata.labels, "annotations": record.metadata.annotations}),
        &mut leaves,
    );
    leaves
}

fn added<'a, T: PartialEq + fmt::Display>(
    what: &'a str,
    old: &'a [T],
    new: &'a [T],
) -> impl Iterator<Item = String> {
    new.iter()
        .filter(|item| !old.contains(item))
        .map(move |item| format!("{what} {item}"))
}

fn widenings(key: &Key, before: &Catalog, after: &Catalog) -> Vec<String> {
    // A layer is judged by what it gives a conversation that sets nothing itself.
    let bare = |catalog: &Catalog, profile: Option<&Name>| {
        let record = json!({"apiVersion": API_VERSION, "kind": "Conversation", "metadata": {"name": "a"}, "spec": {"platform": "a"}});
        Settings::layer(
            &Record::from_value(record, None).ok()?,
            catalog.runtime(),
            profile.and_then(|name| catalog.profile(name)),
        )
    };
    let between = |old: Option<Settings>, new: Option<Settings>| {
        old.zip(new)
            .map(|(old, new)| wider(&old, &new))
            .unwrap_or_default()
    };
    let name = &key.name;
    match key.kind {
        Kind::Image => Vec::new(),
        Kind::Secret => wider_secret(before.secret(name), after.secret(name)),
        Kind::Profile => between(
            bare(before, Some(name)),
            after.profile(name).and_then(|_| bare(after, Some(name))),
        ),
        Kind::Conversation => {
            let is_admin = |catalog: &Catalog| {
                catalog
                    .conversation(name)
                    .is_some_and(|spec| spec.admin == Some(Flag(true)))
            };
            let admin = (is_admin(after) && !is_admin(before))
                .then(|| "makes it an Admin conversation".to_owned());
            between(
                before.settings(name).or_else(|| bare(after, None)),
                after.settings(name),
            )
            .into_iter()
            .chain(admin)
            .collect()
        }
        Kind::Runtime => {
            let (old, new) = (before.policy(), after.policy());
            let home = (new.admin_host_home && !old.admin_host_home)
                .then(|| "gives Admin conversations the host home".to_owned());
            let shared: Vec<_> = new
                .shared_folders
                .iter()
                .filter(|it| !old.shared_folders.iter().any(|old| it.is_under(old)))
                .collect();
            (added("shares", &[], &shared)
                .chain(added("adds the admin", &old.admins, &new.admins))
                .chain(home))
            .chain(between(bare(before, None), bare(after, None)))
            .collect()
        }
        Kind::Connector => {
            let secrets = |catalog: &Catalog| {
                catalog
                    .connector(name)
                    .and_then(|spec| spec.secrets.clone())
                    .unwrap_or_default()
            };
            let grants = |catalog: &Catalog| match catalog.connector(name) {
                Some(spec) => (
                    spec.platforms.clone(),
                    spec.profiles.clone().unwrap_or_default(),
                    spec.speaks_for_admins == Some(Flag(true)),
                ),
                None => Default::default(),
            };
            let (old, new) = (grants(before), grants(after));
            let admins = (new.2 && !old.2).then(|| "lets it speak for admins".to_owned());
            added("gives it the platform", &old.0, &new.0)
                .chain(added("gives it the profile", &old.1, &new.1))
                .chain(admins)
                .chain(added(
                    "lets it set values of the secret",
                    &secrets(before),
                    &secrets(after),
                ))
                .collect()
        }
    }
}

fn wider_secret(old: Option<&SecretSpec>, new: Option<&SecretSpec>) -> Vec<String> {
    let Some(new) = new else {
        return Vec::new();
    };
    let mut ways: Vec<String> = added(
        "sends the secret to",
        old.map_or(&[], |old| &old.hosts),
        &new.hosts,
    )
    .collect();
    if let Some(command) = new.command()
        && old.and_then(SecretSpec::command) != Some(command)
    {
        let words: Vec<&str> = command.iter().map(|word| &**word).collect();
        ways.push(format!("runs `{}` on the host", words.join(" ")));
    }
    if old.is_some_and(SecretSpec::is_personal) && !new.is_personal() {
        ways.push("has everyone use the shared value".into());
    }
    if let Some(file) = new.file()
        && old.and_then(SecretSpec::file) != Some(file)
    {
        ways.push(format!("reads {file} on the host"));
    }
    ways
}

fn wider(old: &Settings, new: &Settings) -> Vec<String> {
    let is_covered = |mount: &&Mount| {
        old.mounts.iter().any(|it| {
            mount.source.is_under(&it.source) && (mount.is_read_only() || !it.is_read_only())
        })
    };
    let describe = |mount: &Mount| {
        format!(
            "mounts {} {}",
            mount.source,
            if mount.is_read_only() {
                "read-only"
            } else {
                "read-write"
            }
        )
    };
    let mut ways: Vec<String> = new
        .mounts
        .iter()
        .filter(|mount| !is_covered(mount))
        .map(describe)
        .collect();
    ways.extend(added(
        "uses the workspace",
        old.workspace.as_slice(),
        new.workspace.as_slice(),
    ));

    ways.extend(added(
        "opens gateway sockets in",
        old.gateway_sockets.as_slice(),
        new.gateway_sockets.as_slice(),
    ));

    let reach = |mode| {
        [NetworkMode::None, NetworkMode::Proxy, NetworkMode::Bridge]
            .iter()
            .position(|it| *it == mode)
    };
    let (was, is) = (&old.network, &new.network);
    if reach(is.mode) > reach(was.mode) {
        ways.push(format!(
            "opens the network from {} to {}",
            was.mode, is.mode
        ));
    }
    match (&was.allow, &is.allow) {
        (Some(old), Some(new)) => ways.extend(added("allows", old, new)),
        (Some(_), None) => ways.push("allows every public host".into()),
        (None, _) => {}
    }
    ways.extend(added(
        "allows the private address",
        &was.allow_private,
        &is.allow_private,
    ));
    ways.extend(
        new.secrets
            .difference(&old.secrets)
            .map(|name| format!("gives it the secret {name}")),
    );
    for rule in &is.rules {
        if was.rules.iter().any(|it| it.host.overlaps(&rule.host)) && !was.rules.contains(rule) {
            ways.push(format!("allows other requests to {}", rule.host));
        }
    }
    for rule in &was.rules {
        if is.rules.iter().all(|it| it.host != rule.host) {
            ways.push(format!("lifts the rules for {}", rule.host));
        }
    }
    ways.dedup();
    let lifted = [
        ("disk", old.disk_limit.is_some() && new.disk_limit.is_none()),
        (
            "memory",
            old.limits.memory.is_some() && new.limits.memory.is_none(),
        ),
        (
            "cpus",
            old.limits.cpus.is_some() && new.limits.cpus.is_none(),
        ),
        (
            "pids",
            old.limits.pids.is_some() && new.limits.pids.is_none(),
        ),
    ];
    ways.extend(
        lifted
            .iter()
            .filter(|(_, lifted)| *lifted)
            .map(|(limit, _)| format!("lifts limits.{limit}")),
    );
    ways
}

/// "1 container", "2 containers".
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for RecordChange {
            object,
            verb,
            fields,
            widens,
            notes,
        } in &self.changes
        {
            let sign = match verb {
                Verb::Created => '+',
                Verb::Configured => '~',
                Verb::Deleted => '-',
            };
            writeln!(f, "{sign} {object}")?;
            for FieldChange {
                field,
                before,
                after,
            } in fields
            {
                let [before, after] =
                    [before, after].map(|side| printable(side.as_deref().unwrap_or("(unset)")));
                match verb {
                    Verb::Created => writeln!(f, "    {} {after}", printable(field))?,
                    _ => writeln!(f, "    {} {before} -> {after}", printable(field))?,
                }
            }
            for way in widens {
                writeln!(f, "  ! widens access: {}", printable(way))?;
            }
            for note in notes {
                writeln!(f, "  note: {note}")?;
            }
        }
        if self.changes.is_empty() {
            Ok(())
        } else {
            writeln!(f, "\n{}", self.summary().join("; "))
        }
    }
}

impl Diff {
    fn summary(&self) -> Vec<String> {
        let mut parts = vec![format!("changes {}", counted(self.changes.len(), "record"))];
        parts.extend(self.outdated.iter().map(|(fields, count)| {
            format!(
                "outdates the container of {} ({fields})",
                counted(*count, "conversation")
            )
        }));
        if let Some(Effects {
            recreated,
            stopped,
            removed,
            recreated_later,
            started,
        }) = &self.effects
        {
            let tallies = [
                ("recreates", recreated),
                ("stops", stopped),
                ("removes", removed),
            ];
            for (verb, tally) in tallies {
                if tally.containers == 0 {
                    continue;
                }
                let mut part = format!("{verb} {}", counted(tally.containers, "container"));
                if tally.after_draining > 0 {
                    part = format!("{part}, {} after draining", tally.after_draining);
                }
                parts.push(part);
            }
            if *recreated_later > 0 {
                let containers = counted(*recreated_later, "stopped container");
                parts.push(format!("recreates {containers} at next use"));
            }
            if *started > 0 {
                parts.push(format!("starts {}", counted(*started, "container")));
            }
        }
        let widening = self
            .changes
            .iter()
            .filter(|change| !change.widens.is_empty())
            .count();
        parts.extend(
            (widening > 0).then(|| format!("widens access in {}", counted(widening, "record"))),
        );
        parts
    }
}
