//! Names for runs and leases.

use berth_specs::Name;

/// A name that reads like `text` and that nothing else has.
pub fn unique_name(text: &str) -> Name {
    let suffix: String = (0..10).map(|_| fastrand::digit(36)).collect();
    Name::with_suffix(text, &suffix)
}
