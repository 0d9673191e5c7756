//! Something that is taken and given back, such as connections.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use berth_specs::Name;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Holder;

/// A conversation may hold as much as is still free, and a platform three times that. So some is always left for
/// a newcomer.
pub struct Pool {
    most_for_each: usize,
    state: Mutex<State>,
    freed: Notify,
}

#[derive(Default)]
struct State {
    free: usize,
    by_conversation: HashMap<Holder, usize>,
    by_platform: HashMap<Name, usize>,
}

/// It goes back to its pool when dropped.
pub struct Share {
    pool: Arc<Pool>,
    holder: Holder,
}

impl Pool {
    pub fn new(size: usize, most_for_each: usize) -> Arc<Self> {
        let state = Mutex::new(State {
            free: size,
            ..State::default()
        });
        Arc::new(Self {
            most_for_each,
            state,
            freed: Notify::new(),
        })
    }

    pub fn try_take(self: &Arc<Self>, holder: &Holder) -> Option<Share> {
        let mut state = self.state.lock();
        let own = state.by_conversation.get(holder).copied().unwrap_or(0);
        let platforms = state
            .by_platform
            .get(&holder.platform)
            .copied()
            .unwrap_or(0);
        if own >= self.most_for_each.min(state.free) || platforms >= 3 * state.free {
            return None;
        }
        state.free -= 1;
        state.by_conversation.insert(holder.clone(), own + 1);
        state
            .by_platform
            .insert(holder.platform.clone(), platforms + 1);
        Some(Share {
            pool: self.clone(),
            holder: holder.clone(),
        })
    }

    /// Waits until the holder may have one more.
    pub async fn take(self: &Arc<Self>, holder: &Holder) -> Share {
        loop {
            let freed = self.freed.notified();
            if let Some(share) = self.try_take(holder) {
                return share;
            }
            freed.await;
        }
    }
}

fn count_down<K: Eq + Hash>(counts: &mut HashMap<K, usize>, key: &K) {
    match counts.get_mut(key) {
        Some(count) if *count > 1 => *count -= 1,
        _ => drop(counts.remove(key)),
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut state = self.pool.state.lock();
        state.free += 1;
        count_down(&mut state.by_conversation, &self.holder);
        count_down(&mut state.by_platform, &self.holder.platform);
        self.pool.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_conversation_and_a_greedy_platform_leave_room() {
        let pool = Pool::new(100, 80);
        let take_all = |platform: &str, conversation: &str| -> Vec<Share> {
            let holder = Holder::new(&platform.parse().unwrap(), &conversation.parse().unwrap());
            std::iter::from_fn(|| pool.try_take(&holder)).collect()
        };
        let first = take_all("slack", "first");
        let others: Vec<_> = (0..100)
            .flat_map(|index| take_all("slack", &format!("c{index}")))
            .collect();
        assert_eq!(
            [first.len(), others.len(), take_all("teams", "new").len()],
            [50, 25, 13]
        );
        drop((first, others));
        assert_eq!(take_all("slack", "first").len(), 50);
    }
}
