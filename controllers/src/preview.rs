//! Asks the planner what other records would do to the containers that there are.

use std::sync::Arc;

use berth_specs::{Catalog, Effects, Name, Settings, State, Timestamp};

use crate::{
    Action, Blueprint, ContainerName, ContainerState, Conversation, Fingerprint, ImageId, Probe,
    StopReason, World, plan,
};

pub(crate) fn preview(world: &World, catalog: &Catalog, now: Timestamp) -> Effects {
    let is_up_or_due = |it: &Conversation| {
        it.containers
            .iter()
            .any(|container| container.state.holds_slot())
            || it
                .settings
                .as_ref()
                .is_some_and(|settings| settings.state == State::Running)
    };
    let is_started = |name: &&Name| !world.conversations.get(*name).is_some_and(is_up_or_due);
    let mut effects = Effects {
        started: catalog.always_running().filter(is_started).count(),
        ..Effects::default()
    };
    let mut world = World {
        policy: catalog.policy(),
        engine: Probe::answered(now, Ok(())),
        ..world.clone()
    };
    world.leases.retain(|_, lease| lease.is_granted());
    for (name, conversation) in &mut world.conversations {
        let settings = catalog.settings(name).map(Arc::new);
        let blueprints = conversation
            .latest_blueprints()
            .zip(settings.as_ref())
            .map(|(old, settings)| imagine(old, settings));
        if let Some(blueprints) = blueprints {
            for blueprint in &blueprints {
                world.images.insert(
                    blueprint.settings.image.clone(),
                    Probe::answered(now, Ok(blueprint.fingerprint.image.clone())),
                );
            }
            conversation.blueprints = Probe::answered(now, Ok(blueprints));
        }
        (conversation.settings, conversation.operating) = (settings, false);
    }
    // Busy containers come second: what happens to them is what happens once their work has ended.
    for after_draining in [false, true] {
        while stop_all(&mut world, now, &mut effects, after_draining) {}
        world.leases.retain(|_, lease| lease.pins().is_none());
    }
    let stopped = world.containers().filter(|(_, it, container)| {
        container.state == ContainerState::Stopped && it.is_outdated(container)
    });
    effects.recreated_later = stopped
        .filter(|(_, it, _)| {
            it.latest_blueprints()
                .is_some_and(|all| all.iter().any(|it| it.name.0.is_empty()))
        })
        .count();
    effects
}

/// The blueprints that `settings` would have, without asking the engine. A new one has no name.
fn imagine(old: &[Arc<Blueprint>], settings: &Arc<Settings>) -> Vec<Arc<Blueprint>> {
    let imagined = |old: &Arc<Blueprint>| {
        let before = old.settings.container_spec(old.role);
        let is_same = before
            .differences(&settings.container_spec(old.role))
            .is_empty();
        let name = if is_same {
            old.name.clone()
        } else {
            ContainerName("".into())
        };
        // Conversations that come to share a reference must agree on its id, which only the engine knows.
        let fingerprint = Fingerprint {
            image: ImageId(String::new()),
            ..old.fingerprint.clone()
        };
        Arc::new(Blueprint {
            name,
            fingerprint,
            settings: settings.clone(),
            ..Blueprint::clone(old)
        })
    };
    old.iter().map(imagined).collect()
}

/// Counts the stops of one plan, takes those containers away, and says whether there were any.
fn stop_all(
    world: &mut World,
    now: Timestamp,
    effects: &mut Effects,
    after_draining: bool,
) -> bool {
    let mut any = false;
    for action in plan(world, now).actions {
        let Action::Stop(name, container, reason) = action else {
            continue;
        };
        let tally = match reason {
            StopReason::Outdated(_) => Some(&mut effects.recreated),
            StopReason::Deleted => Some(&mut effects.removed),
            StopReason::StateStopped | StopReason::OverCap | StopReason::EvictedFor(_) => {
                Some(&mut effects.stopped)
            }
            StopReason::Idle if !after_draining => Some(&mut effects.stopped),
            _ => None,
        };
        if let Some(tally) = tally {
            tally.containers += 1;
            if after_draining {
                tally.after_draining += 1;
            }
        }
        world
            .conversations
            .entry(name)
            .or_default()
            .containers
            .retain(|it| it.name != container);
        any = true;
    }
    any
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Hold, fixture::*};
    use berth_specs::{ImageRef, Kind, Tally};

    fn effects(world: &World, runtime: serde_json::Value, conversations: &[&str]) -> Effects {
        let records = conversations.iter().map(|name| conversation(name));
        preview(
            world,
            &records
                .chain([record(Kind::Runtime, "default", runtime)])
                .collect(),
            at(NOW),
        )
    }

    #[test]
    fn the_same_records_do_nothing() {
        assert_eq!(
            effects(&healthy(), json!({}), &["a", "b"]),
            Effects::default()
        );
    }

    #[test]
    fn a_new_limit_recreates_now_after_draining_and_at_next_use() {
        let mut world = healthy();
        world.grant("a", Hold::Run);
        world.add("c", ContainerState::Stopped, NOW);
        let recreated = Tally {
            containers: 2,
            after_draining: 1,
        };
        assert_eq!(
            effects(
                &world,
                json!({"defaults": {"limits": {"pids": 100}}}),
                &["a", "b", "c"]
            ),
            Effects {
                recreated,
                recreated_later: 1,
                ..Effects::default()
            }
        );
    }

    #[test]
    fn conversations_that_move_from_two_images_to_one_are_both_recreated() {
        let mut world = healthy();
        world.build("v2");
        world.get("b").containers.clear();
        world.add("b", ContainerState::Up, NOW);
        world.images.insert(
            ImageRef::built_in(),
            Probe::answered(at(NOW), Ok(ImageId("v1".into()))),
        );
        world.design("a", "v1");
        let effects = effects(
            &world,
            json!({"defaults": {"image": "team/other"}}),
            &["a", "b"],
        );
        assert_eq!(effects.recreated.containers, 2);
    }

    #[test]
    fn running_starts_what_is_not_up() {
        let mut world = healthy();
        world.add("c", ContainerState::Stopped, NOW);
        let running = |name| {
            record(
                Kind::Conversation,
                name,
                json!({"platform": "slack", "state": "Running"}),
            )
        };
        let catalog = ["a", "c", "new"].map(running).into_iter().collect();
        assert_eq!(preview(&world, &catalog, at(NOW)).started, 2);
    }

    #[test]
    fn a_deleted_conversation_is_removed() {
        let removed = Tally {
            containers: 1,
            after_draining: 0,
        };
        assert_eq!(
            effects(&healthy(), json!({}), &["a"]),
            Effects {
                removed,
                ..Effects::default()
            }
        );
    }
}
