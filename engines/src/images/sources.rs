//! The sources of the runtime image, which the binary carries.

/// The name that an extra CA bundle has in a build context.
pub const CA_BUNDLE: &str = "extra-ca.crt";

/// The build context of the runtime image: each file's name and text. Only these make the image stale.
pub const SOURCES: &[(&str, &str)] = &[
    ("Containerfile", include_str!("../../image/Containerfile")),
    (
        "install-tools.sh",
        include_str!("../../image/install-tools.sh"),
    ),
    ("versions.env", include_str!("../../image/versions.env")),
    (CA_BUNDLE, include_str!("../../image/extra-ca.crt")),
];
