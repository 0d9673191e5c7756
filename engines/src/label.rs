//! The labels that Berth's containers and volumes carry. Only they prove ownership.

pub const INSTALL: &str = "berth.install";
pub const CONVERSATION: &str = "berth.conversation";
/// The install again, on conversations' containers alone, so that a listing can leave helpers out.
pub const OWNER: &str = "berth.owner";
pub const ROLE: &str = "berth.role";
pub const FINGERPRINT: &str = "berth.fingerprint";
pub const CONTAINER: &str = "berth.container";
/// On a container with which version 0.1 kept this volume from being pruned.
pub const KEEPS: &str = "berth.keeps";
