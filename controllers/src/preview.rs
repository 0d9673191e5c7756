//! Asks the planner what other records would do to the containers that there are.

use std::sync::Arc;

use berth_specs::*;

use crate::*;

pub(crate) fn preview(world: &World, catalog: &Catalog, now: Timestamp) -> Effects {
    let mut world = World { policy: catalog.policy(), engine: Probe::answered(now, Ok(())), ..world.clone() };
    world.leases.retain(|_, lease| lease.is_granted());
    let mut effects = Effects::default();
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
    let stopped = world
        .containers()
        .filter(|(_, it, container)| container.state == ContainerState::Stopped && it.is_outdated(container));
    effects.recreated_later = stopped
        .filter(|(_, it, _)| {
            it.latest_blueprints().is_some_and(|all| all.iter().any(|it| it.name.0.is_empty()))
        })
        .count();
    effects.started = catalog.always_running().filter(|name| !world.conversations.contains_key(name)).count();
    effects
}

/// The blueprints that `settings` would have, without asking the engine. A new one has no name.
fn imagine(old: &[Arc<Blueprint>], settings: &Arc<Settings>) -> Vec<Arc<Blueprint>> {
    let imagined = |old: &Arc<Blueprint>| {
        let is_for_admins = |field: &&str| *field == "admins" && old.role != Role::Admin;
        let is_same = old.settings.container_differences(settings).iter().all(is_for_admins);
        let name = if is_same { old.name.clone() } else { ContainerName("".into()) };
        Arc::new(Blueprint { name, settings: settings.clone(), ..Blueprint::clone(old) })
    };
    old.iter().map(imagined).collect()
}

/// Counts the stops of one plan, takes those containers away, and says whether there were any.
fn stop_all(world: &mut World, now: Timestamp, effects: &mut Effects, after_draining: bool) -> bool {
    let mut any = false;
    for action in plan(world, now).actions {
        let Action::Stop(name, container, reason) = action else { continue };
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
            tally.after_draining += usize::from(after_draining);
        }
        world.conversations.entry(name).or_default().containers.retain(|it| it.name != container);
        any = true;
    }
    any
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixture::*;

    fn effects(world: &World, runtime: serde_json::Value, conversations: &[&str]) -> Effects {
        let records = conversations.iter().map(|name| conversation(name));
        preview(world, &records.chain([record(Kind::Runtime, "default", runtime)]).collect(), at(NOW))
    }

    #[test]
    fn the_same_records_do_nothing() {
        assert_eq!(effects(&healthy(), json!({}), &["a", "b"]), Effects::default());
    }

    #[test]
    fn a_new_limit_recreates_now_after_draining_and_at_next_use() {
        let mut world = healthy();
        world.grant("a", Hold::Run);
        world.add("c", ContainerState::Stopped, NOW);
        let recreated = Tally { containers: 2, after_draining: 1 };
        assert_eq!(
            effects(&world, json!({"defaults": {"limits": {"pids": 100}}}), &["a", "b", "c"]),
            Effects { recreated, recreated_later: 1, ..Effects::default() }
        );
    }

    #[test]
    fn a_deleted_conversation_is_removed() {
        let removed = Tally { containers: 1, after_draining: 0 };
        assert_eq!(effects(&healthy(), json!({}), &["a"]), Effects { removed, ..Effects::default() });
    }
}
