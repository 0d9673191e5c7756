//! Whose work is taken while a disk is low.

use berth_specs::{Policy, Principal};

/// Whether a disk with `free` bytes is low.
pub fn is_below_minimum(policy: &Policy, free: u64) -> bool {
    free < policy.min_free_disk.0
}

/// An operator's work is always admitted, since it may be what frees the disk.
pub fn is_refused_by_low_disk(who: &Principal) -> bool {
    *who != Principal::Operator
}
