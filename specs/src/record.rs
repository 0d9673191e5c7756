//! A whole record, and how one is read from a JSON value.

use std::{collections::BTreeMap, path::Path};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::SecretSpec;
use crate::{
    BuildSpec, ConnectorSpec, ConversationSpec, Fault, HostPath, ImageSpec, Key, Kind, LabelKey,
    Mount, Name, ProfileSpec, RuntimeSpec, Text, Timestamp, kinds::spec, problem, problem::unknown,
};

pub const API_VERSION: &str = "berth/v1";

pub type Labels = BTreeMap<LabelKey, Text>;

spec! {
    /// What identifies a record, as in Kubernetes.
    Metadata
    required {
        /// A DNS label, unique within the kind.
        #[schemars(example = &"eng-backend")]
        name: Name,
    }
    optional {
        /// Pairs to select records by, as in `berth get conversations -l team=eng`.
        #[schemars(example = json!({"team": "eng"}))]
        labels: Labels,
        /// Pairs that Berth keeps and does not read.
        annotations: Labels,
        /// Set by the daemon: tells this record from an earlier one of the same name.
        uid: Text,
        /// Set by the daemon: counts changes to `spec`.
        generation: u64,
        /// Set by the daemon: changes whenever the record does.
        resource_version: Text,
        /// Set by the daemon.
        creation_timestamp: Timestamp,
        /// Set by the daemon: who may write the record. `folder`, `cli` or `connector:NAME`.
        manager: Text,
    }
}

impl Metadata {
    pub fn named(name: Name) -> Self {
        Self {
            name,
            labels: None,
            annotations: None,
            uid: None,
            generation: None,
            resource_version: None,
            creation_timestamp: None,
            manager: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Spec {
    Runtime(RuntimeSpec),
    Profile(ProfileSpec),
    Image(ImageSpec),
    Secret(SecretSpec),
    Connector(ConnectorSpec),
    Conversation(ConversationSpec),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub metadata: Metadata,
    pub spec: Spec,
}

/// A record as it is written.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Manifest<M, S> {
    /// Always `berth/v1`.
    api_version: String,
    /// The kind of record.
    kind: Kind,
    metadata: M,
    spec: S,
    /// Set by the daemon, and ignored when it is written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    status: Option<Value>,
}

impl Serialize for Record {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (metadata, spec) = (&self.metadata, &self.spec);
        Manifest {
            api_version: API_VERSION.into(),
            kind: self.kind(),
            metadata,
            spec,
            status: None,
        }
        .serialize(serializer)
    }
}

impl Record {
    /// The Runtime that is in force when none is declared.
    pub fn undeclared_runtime() -> Self {
        Self {
            metadata: Metadata::named(Name::runtime()),
            spec: Spec::Runtime(RuntimeSpec::default()),
        }
    }

    pub fn kind(&self) -> Kind {
        match self.spec {
            Spec::Runtime(_) => Kind::Runtime,
            Spec::Profile(_) => Kind::Profile,
            Spec::Image(_) => Kind::Image,
            Spec::Secret(_) => Kind::Secret,
            Spec::Connector(_) => Kind::Connector,
            Spec::Conversation(_) => Kind::Conversation,
        }
    }

    pub fn key(&self) -> Key {
        Key::new(self.kind(), &self.metadata.name)
    }

    pub fn conversation(&self) -> Option<&ConversationSpec> {
        match &self.spec {
            Spec::Conversation(spec) => Some(spec),
            _ => None,
        }
    }

    /// A conversation's platform and id.
    pub fn identity(&self) -> Option<Identity> {
        let spec = self.conversation()?;
        let id = spec.id.as_deref().unwrap_or(&self.metadata.name);
        Some(Identity {
            platform: spec.platform.clone(),
            id: id.to_owned(),
        })
    }

    /// The record without the version at which it was exported, so that writing it depends on no version.
    pub fn into_declared(self) -> Self {
        Self {
            metadata: Metadata {
                resource_version: None,
                ..self.metadata
            },
            spec: self.spec,
        }
    }

    /// Whether the two differ only in what the daemon sets.
    pub fn says_the_same(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.metadata, &other.metadata);
        self.spec == other.spec
            && ours.labels == theirs.labels
            && ours.annotations == theirs.annotations
    }

    /// Reads one record and checks all that needs no other. Relative paths start at `folder`.
    pub fn from_value(mut value: Value, folder: Option<&Path>) -> Result<Self, Fault> {
        let Some(fields) = value.as_object_mut() else {
            return Err(Fault::new(
                [""; 0],
                "a record is a map with apiVersion, kind, metadata and spec",
            ));
        };
        match fields.get("apiVersion") {
            Some(version) if version == API_VERSION => {}
            Some(version) => {
                return Err(Fault::new(
                    ["apiVersion"],
                    format!("{version} is not `{API_VERSION}`"),
                ));
            }
            None => return Err(missing(fields, "apiVersion", "`apiVersion: berth/v1`")),
        }
        let kind = fields
            .get("kind")
            .ok_or_else(|| missing(fields, "kind", "`kind: Conversation`"))?;
        let kind =
            Kind::deserialize(kind).map_err(|error| Fault::new(["kind"], error.to_string()))?;
        match fields.entry("spec").or_insert(Value::Null) {
            spec @ Value::Null => *spec = json!({}),
            spec => blank_empty_text(spec),
        }
        refuse_lists_for_maps(&value, &mut Vec::new())?;
        let mut record = match kind {
            Kind::Runtime => read(&value, Spec::Runtime),
            Kind::Profile => read(&value, Spec::Profile),
            Kind::Image => read(&value, Spec::Image),
            Kind::Secret => read(&value, Spec::Secret),
            Kind::Connector => read(&value, Spec::Connector),
            Kind::Conversation => read(&value, Spec::Conversation),
        }?;
        record.settle(folder)?;
        Ok(record)
    }

    fn settle(&mut self, folder: Option<&Path>) -> Result<(), Fault> {
        let Metadata {
            labels,
            annotations,
            ..
        } = &mut self.metadata;
        for pairs in [labels, annotations] {
            pairs.take_if(|pairs| pairs.is_empty());
        }
        let anchor = |path: &mut HostPath, field: &str| {
            path.anchor(folder).map_err(|why| Fault::at(field, why))
        };
        let settle_mounts = |mounts: &mut Option<Vec<Mount>>, field: &str| {
            for (index, mount) in mounts.iter_mut().flatten().enumerate() {
                anchor(&mut mount.source, &format!("{field}.{index}.source"))?;
            }
            match mounts.as_deref().and_then(Mount::first_clash) {
                Some((index, why)) => Err(Fault::at(&format!("{field}.{index}.target"), why)),
                None => Ok(()),
            }
        };
        match &mut self.spec {
            Spec::Runtime(_) if self.metadata.name != Name::runtime() => Err(Fault::at(
                "metadata.name",
                "there is one Runtime, and its name is `default`",
            )),
            Spec::Runtime(spec) => {
                if let Some(it) = &mut spec.gateway_sockets {
                    anchor(it, "spec.gatewaySockets")?;
                }
                if let Some(backups) = &mut spec.backups {
                    anchor(&mut backups.password_file, "spec.backups.passwordFile")?;
                }
                for (index, shared) in spec.shared_folders.iter_mut().flatten().enumerate() {
                    anchor(shared, &format!("spec.sharedFolders.{index}"))?;
                }
                if let Some(spec) = &mut spec.defaults {
                    settle_mounts(&mut spec.mounts, "spec.defaults.mounts")?;
                }
                Ok(())
            }
            Spec::Profile(spec) => settle_mounts(&mut spec.mounts, "spec.mounts"),
            Spec::Image(spec) if spec.reference.contains('@') => Err(Fault::at(
                "spec.reference",
                "a digest cannot be built; name a tag",
            )),
            Spec::Image(spec) => {
                let Some(BuildSpec {
                    context,
                    ca_bundle,
                    containerfile,
                    ..
                }) = &mut spec.build
                else {
                    return Ok(());
                };
                if context.is_none()
                    && containerfile
                        .as_deref()
                        .is_some_and(|file| file != "Containerfile")
                {
                    return Err(Fault::at(
                        "spec.build.containerfile",
                        "needs a `context` to lie in",
                    ));
                }
                if let Some(context) = context {
                    anchor(context, "spec.build.context")?;
                }
                if let Some(bundle) = ca_bundle {
                    anchor(bundle, "spec.build.caBundle")?;
                }
                Ok(())
            }
            Spec::Connector(_) => Ok(()),
            Spec::Secret(spec) => {
                if let Some(file) = spec.from.as_mut().and_then(|from| from.file.as_mut()) {
                    anchor(file, "spec.from.file")?;
                }
                spec.fault().map_or(Ok(()), Err)
            }
            Spec::Conversation(spec) => {
                if let Some(workspace) = &mut spec.workspace {
                    anchor(workspace, "spec.workspace")?;
                }
                settle_mounts(&mut spec.mounts, "spec.mounts")
            }
        }
    }
}

/// A conversation as its platform knows it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    pub platform: Name,
    pub id: String,
}

fn missing(fields: &serde_json::Map<String, Value>, field: &str, example: &str) -> Fault {
    match fields
        .keys()
        .find(|key| problem::closest(key, &[field]).is_some())
    {
        Some(key) => Fault::new([key], unknown("field", key, &[field])),
        None => Fault::new(
            [""; 0],
            format!("missing field `{field}`: add a line such as {example}"),
        ),
    }
}

/// Makes `""` a blank, except among variables, where it is a value.
fn blank_empty_text(value: &mut Value) {
    match value {
        Value::String(text) if text.is_empty() => *value = Value::Null,
        Value::Array(items) => {
            for item in items {
                blank_empty_text(item);
            }
        }
        Value::Object(fields) => {
            for (name, value) in fields {
                if !(holds_variables(name) && value.is_object()) {
                    blank_empty_text(value);
                }
            }
        }
        _ => {}
    }
}

/// Serde would read a list into a map of fields by position, which nobody means.
fn refuse_lists_for_maps(value: &Value, path: &mut Vec<String>) -> Result<(), Fault> {
    let inner: Vec<(String, &Value)> = match (value, path.last().map(String::as_str)) {
        (Value::Array(maps), Some("mounts" | "rules")) => maps
            .iter()
            .enumerate()
            .map(|(index, it)| (index.to_string(), it))
            .collect(),
        (Value::Array(_), _) => {
            return Err(Fault::new(
                path.iter(),
                "expected a map of fields, found a list",
            ));
        }
        (Value::Object(fields), _) => {
            let maps = [
                "metadata",
                "spec",
                "cluster",
                "defaults",
                "limits",
                "network",
                "build",
                "mounts",
                "rules",
                "from",
                "snapshots",
                "backups",
            ];
            maps.iter()
                .filter_map(|name| Some((name.to_string(), fields.get(*name)?)))
                .collect()
        }
        _ => Vec::new(),
    };
    for (step, value) in inner {
        path.push(step);
        refuse_lists_for_maps(value, path)?;
        path.pop();
    }
    Ok(())
}

pub(crate) fn holds_variables(field: &str) -> bool {
    matches!(field, "env" | "args")
}

fn read<S: DeserializeOwned>(value: &Value, wrap: fn(S) -> Spec) -> Result<Record, Fault> {
    let manifest: Manifest<Metadata, S> = read_value(value)?;
    Ok(Record {
        metadata: manifest.metadata,
        spec: wrap(manifest.spec),
    })
}

/// Reads a typed value; an error names the field and, for a misspelled one, the likely field.
pub fn read_value<T: DeserializeOwned>(value: &Value) -> Result<T, Fault> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let path = error.path().iter().map(|segment| match segment {
            serde_path_to_error::Segment::Seq { index } => index.to_string(),
            other => other.to_string(),
        });
        Fault::new(path, reword(error.inner().to_string()))
    })
}

/// Turns serde's wording into the manual's.
fn reword(message: String) -> String {
    let unknown_field = message
        .strip_prefix("unknown field `")
        .and_then(|rest| rest.rsplit_once("`, expected "));
    if let Some((field, known)) = unknown_field {
        return unknown(
            "field",
            field,
            &known.split('`').skip(1).step_by(2).collect::<Vec<_>>(),
        );
    }
    match message
        .strip_prefix("invalid type: ")
        .and_then(|rest| rest.rsplit_once(", expected "))
    {
        Some((found, expected)) => {
            let found = match found {
                "null" | "unit value" => "a blank",
                "sequence" => "a list",
                "map" => "a map",
                other => other,
            };
            format!(
                "expected {}, found {found}",
                expected.replace("a sequence", "a list")
            )
        }
        None => message,
    }
}

/// Reads a list of at most `MOST` records, and stops at the first one too many.
pub fn at_most<'de, const MOST: usize, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    struct Bounded<T>(usize, Vec<T>);
    impl<'de, T: Deserialize<'de>> serde::de::Visitor<'de> for Bounded<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(f, "a list of at most {} records", self.0)
        }

        fn visit_seq<A: serde::de::SeqAccess<'de>>(
            mut self,
            mut list: A,
        ) -> Result<Vec<T>, A::Error> {
            while let Some(item) = list.next_element()? {
                if self.1.len() == self.0 {
                    return Err(serde::de::Error::invalid_length(self.0 + 1, &self));
                }
                self.1.push(item);
            }
            Ok(self.1)
        }
    }
    from.deserialize_seq(Bounded(MOST, Vec::new()))
}
