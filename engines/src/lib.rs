//! Podman and Docker on this host (`local`), and Kubernetes (`kubernetes`), behind the [`Engine`] traits. With the
//! feature `testing` there is also a `fake` one, and a `contract` suite that all of them pass.
//!
//! [`Engines`] picks the one that the Runtime names. An engine stores nothing: the daemon tells it what is
//! declared and what each conversation [keeps](Kept), and records what it answers. Code outside this crate asks
//! what an engine can do ([`Abilities`]), never which one it is.
//!
//! Two commands work with no daemon: `berth image` through [`Builder`], and `berth doctor` through [`examine`].

mod builder;
mod choice;
mod container;
mod context;
#[cfg(feature = "testing")]
pub mod contract;
mod examine;
#[cfg(feature = "testing")]
pub mod fake;
pub mod finding;
pub mod home;
pub mod images;
mod kept;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod label;
mod local;
mod mounts;
mod traits;
mod user;

#[cfg(feature = "kubernetes")]
pub use self::kubernetes::{Dialer, pod_secret};
pub use self::{
    builder::Builder,
    choice::{Abilities, Engines},
    container::{ARTIFACTS, BINARY, GATEWAY_SOCKET, unenforceable},
    context::{Context, Earlier, Known, Presence, Supervisors},
    examine::{Account, Examination, examine},
    kept::{Holds, Kept, ListedVolume, Place, Tree},
    mounts::still_holds,
    traits::{Changed, Containers, Engine, Images, StoredImage, Volumes},
    user::User,
};
