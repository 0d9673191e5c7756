//! What an image is built from. A build is kept under a digest of all of that, so a change to any input
//! makes the image stale, and the next image can be built while the last one serves.

mod containerfile;
mod context;
mod ignore;
mod inputs;
pub mod sources;

use std::collections::BTreeMap;

use berth_specs::{BuildSpec, Catalog, ImageRef};

pub use self::inputs::{Hasher, Inputs};

/// The labels of a build.
pub mod label {
    pub const REFERENCE: &str = "berth.image.reference";
    pub const INPUTS: &str = "berth.image.inputs";
    pub const BASES: &str = "berth.image.bases";
}

/// An Image record, or the built-in one, with its defaults filled in.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    pub name: String,
    pub reference: ImageRef,
    /// The same, as the record spells it.
    pub written: ImageRef,
    pub build: BuildSpec,
    pub args: BTreeMap<String, String>,
}

impl Recipe {
    /// The name that stands for the built-in record.
    const BUILT_IN: &str = "runtime";

    fn new(name: &str, reference: &ImageRef, build: BuildSpec) -> Self {
        let args = build
            .args
            .iter()
            .flat_map(|args| &args.0)
            .map(|(name, value)| (name.to_string(), value.to_string()));
        Self {
            name: name.to_owned(),
            reference: reference.canonical(),
            written: reference.clone(),
            args: args.collect(),
            build,
        }
    }

    /// Every Image record, and the built-in one unless a record replaces it.
    pub fn all(catalog: &Catalog) -> Vec<Self> {
        let declared = catalog.images().map(|(name, spec)| {
            Self::new(
                name,
                &spec.reference,
                spec.build.clone().unwrap_or_default(),
            )
        });
        let mut all: Vec<Self> = declared.collect();
        if all
            .iter()
            .all(|recipe| recipe.reference != ImageRef::built_in())
        {
            all.push(Self::new(
                Self::BUILT_IN,
                &ImageRef::built_in(),
                BuildSpec::default(),
            ));
        }
        all
    }

    pub fn find(catalog: &Catalog, reference: &ImageRef) -> Option<Self> {
        let reference = reference.canonical();
        Self::all(catalog)
            .into_iter()
            .find(|recipe| recipe.reference == reference)
    }

    /// What the tag of each of this recipe's builds starts with.
    pub fn tag_prefix(&self) -> String {
        format!("{}:berth-", self.reference.repository())
    }
}
