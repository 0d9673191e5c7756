//! What runs inside a Berth container.
//!
//! The [`supervisor`] is each container's PID 1. It dials the daemon, and the two speak the
//! [`protocol`] over that one connection. Copies, forwarded ports and SSH are runs of the [`tools`].

pub mod files;
pub mod history;
pub mod install;
#[cfg(feature = "cluster")]
pub mod pod;
pub mod protocol;
pub mod supervisor;
pub mod tools;

/// The name that an extra CA bundle has in a build context.
pub const CA_BUNDLE: &str = "extra-ca.crt";

/// The build context of the runtime image: each file's name and text. Only these make the image stale.
pub const SOURCES: &[(&str, &str)] = &[
    ("Containerfile", include_str!("../Containerfile")),
    ("install-tools.sh", include_str!("../install-tools.sh")),
    ("versions.env", include_str!("../versions.env")),
    (CA_BUNDLE, include_str!("../extra-ca.crt")),
];
