//! The order in which waiting work is served, and who loses a place when there are too few.

use std::collections::HashMap;

use berth_specs::{Name, Timestamp};

use crate::{Lease, LeaseId, Stage, World};

/// Work sorts by these fields, in order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Turn {
    /// Work for which room is being made is not overtaken.
    is_unplaced: bool,
    is_background: bool,
    /// How many runs its conversation has going, or ahead of it in the queue.
    round: usize,
    /// When it arrived, or its conversation was last served if that is later.
    since: Timestamp,
    /// Decides between conversations within one tick of the clock.
    last_served: u64,
}

impl World {
    /// The leases that are not yet granted, in the order in which they are served: conversations take turns,
    /// within each priority.
    pub fn queue(&self, now: Timestamp) -> Vec<(LeaseId, &Lease)> {
        let mut waiting = Vec::new();
        let mut ahead = HashMap::<&Name, usize>::new();
        for (id, lease) in &self.leases {
            if !lease.is_granted() {
                waiting.push((*id, lease));
            } else if lease.holds_permit() {
                *ahead.entry(&lease.request.conversation).or_default() += 1;
            }
        }
        waiting.sort_by_key(|(_, lease)| (lease.stage != Stage::Placed, lease.ranks_from()));
        let mut turns = Vec::new();
        for (id, lease) in waiting {
            let name = &lease.request.conversation;
            let served = self.conversations.get(name).and_then(|it| it.last_served);
            let (served_at, last_served) = served.unwrap_or((Timestamp::EPOCH, 0));
            let round = ahead.entry(name).or_default();
            let turn = Turn {
                is_unplaced: lease.stage != Stage::Placed,
                is_background: lease.ranks_from() > now,
                round: *round,
                since: lease.ranks_from().max(served_at),
                last_served,
            };
            *round += 1;
            turns.push((turn, id, lease));
        }
        turns.sort_by(|a, b| a.0.cmp(&b.0));
        turns
            .into_iter()
            .map(|(_, id, lease)| (id, lease))
            .collect()
    }

    /// Those of `waiting` that do not get one of the `places`. Platforms share the places equally, and so do the
    /// conversations of each. `waiting` is in the queue's order, in which conversations already alternate.
    pub(crate) fn left_without_a_place(&self, waiting: &[LeaseId], places: usize) -> Vec<LeaseId> {
        let mut ahead = HashMap::<Option<&Name>, usize>::new();
        let mut ranked = Vec::new();
        for id in waiting {
            let declared = self
                .leases
                .get(id)
                .and_then(|it| self.declared(&it.request.conversation));
            let platform = declared.map(|(_, settings)| &settings.identity.platform);
            let round = ahead.entry(platform).or_default();
            ranked.push((*round, *id));
            *round += 1;
        }
        ranked.sort();
        ranked.into_iter().skip(places).map(|(_, id)| id).collect()
    }
}
