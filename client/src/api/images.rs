//! Pulling images.

use berth_specs::ImageRef;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Pull {
    /// By default, every image that is in use.
    pub reference: Option<ImageRef>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Pulled {
    pub reference: ImageRef,
    pub image_id: String,
}
