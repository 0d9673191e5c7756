//! Berth's records, with no engine and no database.
//!
//! A file becomes records in [`load`], the records are held and checked against each other in a
//! [`Catalog`], and layering turns a conversation's record into its [`Settings`].

mod access;
mod catalog;
mod check;
mod cluster;
mod diff;
pub mod json;
mod kinds;
pub mod load;
mod names;
mod network;
mod paths;
mod problem;
mod quantity;
mod record;
mod scalar;
pub mod schema;
mod selector;
mod settings;
mod status;
mod time;
mod work;
mod yaml;

pub use access::*;
pub use catalog::Catalog;
pub use cluster::*;
pub use diff::*;
pub use kinds::*;
pub use names::*;
pub use network::*;
pub use paths::*;
pub use problem::*;
pub use quantity::*;
pub use record::*;
pub use scalar::{Flag, Text};
pub use selector::Selector;
pub use settings::*;
pub use status::*;
pub use time::*;
pub use work::*;
