//! History of which only so much is kept, such as finished runs.

use std::collections::{BTreeMap, HashMap};

use berth_specs::Name;

/// The platform and the conversation that an entry is about, as far as it has them.
type Owner = (Option<Name>, Option<String>);

/// Chooses what goes when there is no more room. The platform with the most entries loses one: the oldest of a
/// conversation that has more than a tenth of them, or else its oldest.
pub struct Retention {
    most: usize,
    added: u64,
    places: HashMap<Name, (Owner, u64)>,
    platforms: HashMap<Option<Name>, Platform>,
}

#[derive(Default)]
struct Platform {
    /// Each oldest first.
    entries: BTreeMap<u64, Name>,
    conversations: HashMap<Option<String>, BTreeMap<u64, Name>>,
}

impl Retention {
    pub fn new(most: usize) -> Self {
        Self {
            most,
            added: 0,
            places: HashMap::new(),
            platforms: HashMap::new(),
        }
    }

    /// Returns the entry that has to make room, if one has.
    pub fn add(
        &mut self,
        name: &Name,
        platform: Option<&Name>,
        conversation: Option<&str>,
    ) -> Option<Name> {
        self.remove(name);
        self.added += 1;
        let owner = (platform.cloned(), conversation.map(str::to_owned));
        let platform = self.platforms.entry(owner.0.clone()).or_default();
        platform.entries.insert(self.added, name.clone());
        platform
            .conversations
            .entry(owner.1.clone())
            .or_default()
            .insert(self.added, name.clone());
        self.places.insert(name.clone(), (owner, self.added));
        if self.places.len() <= self.most {
            return None;
        }
        let platform = self.platforms.values().max_by_key(|it| it.entries.len())?;
        let largest = platform.conversations.values().max_by_key(|it| it.len())?;
        let losers = if largest.len() > platform.entries.len() / 10 {
            largest
        } else {
            &platform.entries
        };
        let oldest = losers.first_key_value()?.1.clone();
        self.remove(&oldest);
        Some(oldest)
    }

    pub fn remove(&mut self, name: &Name) {
        let Some(((platform, conversation), order)) = self.places.remove(name) else {
            return;
        };
        let platform = self.platforms.entry(platform).or_default();
        platform.entries.remove(&order);
        let own = platform
            .conversations
            .entry(conversation.clone())
            .or_default();
        own.remove(&order);
        if own.is_empty() {
            platform.conversations.remove(&conversation);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is dropped when `slack/quiet` adds one entry, and then 1,000 come from `owner_of` each.
    fn dropped(owner_of: impl Fn(usize) -> (&'static str, String)) -> Vec<String> {
        let mut retention = Retention::new(100);
        let name = |text: &str| text.parse::<Name>().unwrap();
        retention.add(&name("first"), Some(&name("slack")), Some("quiet"));
        let add = |index| {
            let (platform, conversation) = owner_of(index);
            retention.add(
                &name(&format!("e{index}")),
                Some(&name(platform)),
                Some(&conversation),
            )
        };
        (0..1000)
            .filter_map(add)
            .map(|name| name.to_string())
            .collect()
    }

    #[test]
    fn a_flood_pushes_out_only_its_own() {
        let own: Vec<String> = (0..901).map(|index| format!("e{index}")).collect();
        assert_eq!(dropped(|_| ("slack", "loud".into())), own);
        assert_eq!(dropped(|index| ("teams", format!("c{index}"))), own);
    }

    #[test]
    fn among_equals_the_oldest_goes() {
        assert_eq!(
            dropped(|index| ("slack", format!("c{index}")))[..2],
            ["first", "e0"]
        );
    }
}
