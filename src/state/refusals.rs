//! What the proxy has refused lately. It is kept in memory only.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use berth_client::api::Refused;
use berth_specs::{Name, Timestamp};
use parking_lot::Mutex;

const KEPT_FOR_EACH: usize = 100;
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);

/// By the name of the conversation's folder, each with its latest last.
#[derive(Default)]
pub struct Refusals(Mutex<HashMap<Name, VecDeque<Refused>>>);

impl Refusals {
    /// A repeat only adds to the count.
    pub fn add(&self, folder: Name, mut refused: Refused) {
        let mut all = self.0.lock();
        if !all.contains_key(&folder) {
            all.retain(|_, kept| kept.back().is_some_and(is_recent));
        }
        let kept = all.entry(folder).or_default();
        let earlier = kept
            .iter()
            .position(|it| it.target == refused.target && it.reason == refused.reason);
        if let Some(earlier) = earlier.and_then(|place| kept.remove(place)) {
            refused.count += earlier.count;
        }
        kept.push_back(refused);
        if kept.len() > KEPT_FOR_EACH {
            kept.pop_front();
        }
    }

    /// Those of one conversation or of all, by host.
    pub fn list(&self, folder: Option<&Name>) -> Vec<Refused> {
        let mut found = Vec::new();
        for (_, kept) in self
            .0
            .lock()
            .iter()
            .filter(|(it, _)| folder.is_none_or(|folder| folder == *it))
        {
            found.extend(kept.iter().filter(|it| is_recent(it)).cloned());
        }
        found.sort_by(|a, b| (&a.target, &a.conversation).cmp(&(&b.target, &b.conversation)));
        found
    }

    pub fn forget(&self, folder: &Name) {
        self.0.lock().remove(folder);
    }
}

fn is_recent(refused: &Refused) -> bool {
    Timestamp::now().since(refused.last) < KEPT_FOR
}
