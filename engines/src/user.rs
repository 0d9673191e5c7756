//! The container's user.

use berth_specs::HOME;
use rustix::process::{getegid, geteuid};

/// The hash of no password, so that SSH over Berth's own API needs no keys. Nothing setuid works inside
/// a container. BusyBox would skip an entry whose field is blank.
const EMPTY_PASSWORD: &str = "$5$berth$qEu/9dTkAH5D2OJDLB6FcN80EM7kthiRE7x9JD4AFKC";

/// Who runs things in a container: the daemon account, or uid 1000 if that is root.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

impl User {
    pub const NAME: &str = "agent";
    /// The one in every Pod, too.
    pub const FIRST: Self = Self {
        uid: 1000,
        gid: 1000,
    };

    pub fn current() -> Self {
        match geteuid().is_root() {
            true => Self::FIRST,
            false => Self {
                uid: geteuid().as_raw(),
                gid: getegid().as_raw(),
            },
        }
    }

    /// An image's `passwd` or `group`, with this user in place of whoever had its name or number.
    pub fn add_to(self, file: &str, original: &str) -> String {
        let (Self { uid, gid }, name) = (self, Self::NAME);
        let shell = if original.contains("/bin/bash") {
            "/bin/bash"
        } else {
            "/bin/sh"
        };
        let (id, entry) = match file {
            "passwd" => (
                uid,
                format!("{name}:{EMPTY_PASSWORD}:{uid}:{gid}::{HOME}:{shell}"),
            ),
            _ => (gid, format!("{name}:x:{gid}:")),
        };
        let is_other = |line: &&str| {
            line.split(':').next() != Some(name) && line.split(':').nth(2) != Some(&id.to_string())
        };
        original
            .lines()
            .filter(is_other)
            .chain([&*entry])
            .flat_map(|line| [line, "\n"])
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_user_replaces_whoever_had_its_number_and_keeps_the_rest() {
        let original = "root:x:0:0::/root:/bin/bash\nnode:x:1000:1000::/home/node:/bin/sh";
        let merged = User { uid: 1000, gid: 50 }.add_to("passwd", original);
        assert_eq!(
            merged,
            format!(
                "root:x:0:0::/root:/bin/bash\nagent:{EMPTY_PASSWORD}:1000:50::/home/agent:/bin/bash\n"
            )
        );
    }
}
