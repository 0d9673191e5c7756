//! Divides what the daemon has a limited amount of, so that no conversation or connector pushes the others out.

mod pool;
mod retention;

use berth_specs::{Name, Settings};

pub use self::{
    pool::{Pool, Share},
    retention::Retention,
};

/// Whose share something counts against. A connector's conversations are those of its platforms.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Holder {
    pub platform: Name,
    pub conversation: Name,
}

impl Holder {
    pub fn new(platform: &Name, conversation: &Name) -> Self {
        Self {
            platform: platform.clone(),
            conversation: conversation.clone(),
        }
    }

    pub fn of(settings: &Settings) -> Self {
        Self::new(&settings.identity.platform, &settings.name)
    }
}
