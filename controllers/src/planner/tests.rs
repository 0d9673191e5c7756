//! Each row changes one thing in the [`healthy`] world, and gives the whole plan that must follow.

use std::time::Duration;

use berth_specs::*;

use crate::{ContainerState::*, fixture::*, *};

/// The actions, then who waits, then in how many seconds the loop is woken.
fn describe(plan: &Plan) -> String {
    let action = |action: &Action| match action {
        Action::List => "list".into(),
        Action::Resolve(_) => "resolve".into(),
        Action::Design(name, _) => format!("design {name}"),
        Action::Admit(id, blueprint) => format!("admit {} to {}", id.0, blueprint.name),
        Action::Permit(id) => format!("permit {}", id.0),
        Action::Place(id) => format!("place {}", id.0),
        Action::Refuse(id, refusal) => format!("refuse {} ({})", id.0, refusal.reason),
        Action::Lose(id, why) => format!("lose {} ({why})", id.0),
        Action::Start(blueprint, StartReason::Work(_)) => format!("start {}", blueprint.name),
        Action::Start(blueprint, reason) => format!("start {} ({reason:?})", blueprint.name),
        Action::Stop(_, container, StopReason::EvictedFor(other)) => {
            format!("evict {container} for {other}")
        }
        Action::Stop(_, container, StopReason::Outdated(fields)) => {
            format!("stop {container} ({fields})")
        }
        Action::Stop(_, container, reason) => format!("stop {container} ({reason:?})"),
        Action::Unpause(_, container) => format!("unpause {container}"),
        Action::Remove(_, container, _) => format!("remove {container}"),
        Action::DropSuccessor(name) => format!("drop successor of {name}"),
        Action::Freeze(container) => format!("freeze {container}"),
        Action::Thaw(container) => format!("thaw {container}"),
        Action::LookAtDisks => "look at disks".into(),
        Action::Measure(name) => format!("measure {name}"),
        Action::Pause(name, _) => format!("pause {name}"),
        Action::Resume(name) => format!("resume {name}"),
    };
    let waiting = plan.waiting.iter().map(|id| format!("{} waits", id.0));
    let wake = plan
        .wake_at
        .map(|time| format!("wake in {}", time.since(at(NOW)).as_secs()));
    plan.actions
        .iter()
        .map(action)
        .chain(waiting)
        .chain(wake)
        .collect::<Vec<_>>()
        .join(", ")
}

macro_rules! table {
    ($($test:ident: |$world:ident| $change:expr => $plan:literal;)*) => {$(
        #[test]
        fn $test() {
            let $world = &mut healthy();
            $change;
            assert_eq!(describe(&plan($world, at(NOW))), $plan);
        }
    )*};
}

fn refused<T>(reason: Reason, time: u64) -> Probe<T> {
    Probe::answered(at(time), Err(Refusal::new(reason, "no")))
}

fn age_image(world: &mut World) {
    world.images.insert(
        ImageRef::built_in(),
        Probe::answered(at(NOW - 1), Ok(ImageId("v1".into()))),
    );
}

fn fill(world: &mut World) {
    world.grant("a", Hold::Run);
    world.grant("b", Hold::Run);
}

fn queue_background(world: &mut World, conversation: &str, waited: u64) {
    let lease = world.ask(conversation);
    (lease.request.priority, lease.arrived) = (Priority::Background, at(NOW - waited));
}

fn grant_host_home(world: &mut World, conversation: &str) {
    world.policy.max_running = 4;
    world.policy.admins = vec!["slack:BOSS".parse().unwrap()];
    world.settings(conversation).host_home = true;
    world.design(conversation, "v1");
}

fn ask_as(world: &mut World, conversation: &str, sender: &str, by: Principal) {
    world.ask(conversation).request.claim = Some(Claim {
        sender: sender.parse().unwrap(),
        by,
    });
}

/// Adds stopped containers. The last one, and so not the first by name, is the oldest.
fn keep_stopped(world: &mut World, count: usize) {
    for index in 0..count {
        let name = format!("s{index}");
        world.declare(&name);
        world.design(&name, "v1");
        world.add(&name, Stopped, NOW - index as u64);
    }
}

fn trouble(refuses: bool) -> Option<Trouble> {
    let refusal = Refusal::new(Reason::StartFailed, "no");
    Some(Trouble {
        refusal,
        count: 1,
        at: at(NOW - 1),
        retry_at: at(NOW + 2),
        refuses,
    })
}

// Demand and facts.
table! {
    a_healthy_world_only_waits_for_its_idle_deadline: |_w| {} => "wake in 580";
    nothing_is_planned_before_the_first_listing: |w| { w.ask("a"); w.engine = Probe::default() } => "list";
    first_demand_creates: |w| { w.policy.max_running = 3; w.ask("c") } => "start c-v1, place 0, wake in 580";
    two_turns_share_one_start: |w| { w.policy.max_running = 4; w.ask("c"); w.ask("c") }
        => "start c-v1, place 0, wake in 580";
    a_warm_turn_is_admitted: |w| w.ask("a") => "admit 0 to a-v1, wake in 590";
    an_old_image_fact_is_renewed_first: |w| { age_image(w); w.ask("a") } => "resolve, wake in 590";
    old_blueprints_are_renewed_meanwhile: |w| { age_image(w); w.get("a").blueprints.invalidate(); w.ask("a") }
        => "resolve, design a, wake in 590";
    nothing_is_evicted_on_old_facts: |w| { age_image(w); w.ask("c") } => "resolve, wake in 580";
    a_changed_spec_is_designed_first: |w| { w.get("a").blueprints.invalidate(); w.ask("a") }
        => "design a, wake in 590";
}

// Idleness and eviction.
table! {
    an_idle_container_stops_at_its_deadline: |w| w.first("a").last_used = at(NOW - 600)
        => "stop a-v1 (Idle), wake in 590";
    work_outlasts_the_idle_deadline: |w| { w.first("a").last_used = at(0); w.grant("a", Hold::Pin) }
        => "wake in 590";
    an_idle_timeout_can_be_lifted: |w| w.settings("a").idle_timeout = None => "wake in 590";
    the_least_recently_used_is_evicted: |w| { w.first("b").last_used = at(NOW - 30); w.ask("c") }
        => "evict b-v1 for c, place 0, wake in 580";
    leftovers_are_evicted_last: |w| {
        w.leave("a", 1);
        w.ask("c")
    } => "evict b-v1 for c, place 0, wake in 580";
    a_busy_container_is_not_evicted: |w| {
        w.grant("a", Hold::Run);
        w.ask("c")
    } => "evict b-v1 for c, place 1";
    a_stopping_container_holds_its_slot_and_spares_the_rest: |w| { w.set_state("a", Stopping); w.ask("c") }
        => "place 0, wake in 590";
    a_lowered_cap_evicts: |w| w.policy.max_running = 1 => "stop a-v1 (OverCap), wake in 590";
    a_lowered_cap_lets_work_drain: |w| { fill(w); w.policy.max_running = 1 } => "";
    stopped_containers_are_kept: |w| keep_stopped(w, KEEP_STOPPED) => "wake in 580";
    the_oldest_stopped_container_goes_first: |w| keep_stopped(w, KEEP_STOPPED + 1)
        => "remove s64-v1, wake in 580";
}

// The queue and run permits.
table! {
    first_come_first_served: |w| { fill(w); w.ask("c"); w.ask("d").arrived = at(NOW - 1) }
        => "3 waits, 2 waits, wake in 299";
    people_go_before_background_work: |w| { fill(w); queue_background(w, "c", 59); w.ask("d") }
        => "3 waits, 2 waits, wake in 241";
    background_work_does_not_starve: |w| { fill(w); w.ask("d"); queue_background(w, "c", 61) }
        => "3 waits, 2 waits, wake in 239";
    placed_work_is_not_overtaken: |w| {
        fill(w);
        w.ask("c").arrived = at(NOW - 1);
        w.ask("d").stage = Stage::Placed
    } => "3 waits, 2 waits, wake in 299";
    conversations_take_turns: |w| { fill(w); w.ask("c"); w.ask("c"); w.ask("d") } => "2 waits, 4 waits, 3 waits, wake in 300";
    who_was_just_served_goes_last: |w| { fill(w); w.ask("c").arrived = at(NOW - 9); w.get("c").last_served = Some((at(NOW), 1)); w.ask("d") } => "3 waits, 2 waits, wake in 291";
    runs_queue_for_the_process_limit: |w| { w.settings("a").limits.pids = Some(Count(8)); w.grant("a", Hold::Run); w.ask("a"); w.ask("a") } => "admit 1 to a-v1, 2 waits, wake in 300";
    a_warm_turn_skips_the_queue: |w| {
        fill(w);
        w.ask("c");
        w.ask("a")
    } => "admit 3 to a-v1, 2 waits, wake in 300";
    waiting_ends_in_a_refusal: |w| { fill(w); w.ask("c").arrived = at(NOW - 300) } => "refuse 2 (NoCapacity)";
    the_last_permit_goes_to_one_run: |w| { w.policy.max_concurrent_runs = Some(1); w.ask("a"); w.ask("b") }
        => "admit 0 to a-v1, 1 waits, wake in 300";
    a_run_with_no_permit_takes_no_slot:
        |w| { w.policy.max_concurrent_runs = Some(1); w.grant("a", Hold::Run); w.ask("c") }
        => "1 waits, wake in 300";
    a_pin_needs_no_permit: |w| {
        w.policy.max_concurrent_runs = Some(1);
        w.grant("a", Hold::Run);
        w.ask("b").request.hold = Hold::Pin
    } => "admit 1 to b-v1";
    permits_wait_for_runs_that_may_be_unreported:
        |w| { w.policy.max_concurrent_runs = Some(1); w.set_state("a", Silent(at(NOW + 5))); w.ask("b") }
        => "0 waits, wake in 5";
}

// States and deletion.
table! {
    running_is_started_unasked: |w| { w.policy.max_running = 3; w.settings("c").state = State::Running }
        => "start c-v1 (KeptWarm), wake in 580";
    running_is_neither_idle_nor_evicted:
        |w| { w.settings("a").state = State::Running; w.first("a").last_used = at(0); w.ask("c") }
        => "evict b-v1 for c, place 0";
    stopped_refuses_and_stops: |w| { w.settings("a").state = State::Stopped; w.ask("a") }
        => "refuse 0 (Stopped), stop a-v1 (StateStopped), wake in 590";
    stopped_drains: |w| { w.settings("a").state = State::Stopped; w.grant("a", Hold::Run) } => "wake in 590";
    a_dismissed_container_takes_no_work: |w| { w.first("a").dismissed = true; w.ask("a") }
        => "stop a-v1 (Dismissed), 0 waits, wake in 300";
    deletion_refuses_and_stops: |w| { w.get("a").settings = None; w.ask("a") }
        => "refuse 0 (NotFound), stop a-v1 (Deleted), wake in 590";
    deletion_drains: |w| { w.get("a").settings = None; w.grant("a", Hold::Run) } => "wake in 590";
    deletion_removes_what_has_stopped: |w| { w.get("a").settings = None; w.set_state("a", Stopped) }
        => "remove a-v1, wake in 590";
}

// Draining and replacing.
table! {
    an_idle_outdated_container_stops: |w| w.design("a", "v2") => "stop a-v1 (limits), wake in 580";
    its_successor_starts: |w| {
        w.design("a", "v2");
        w.set_state("a", Stopped);
        w.get("a").successor = Some((Role::Standard, at(0)))
    } => "start a-v2 (Replacement), wake in 590";
    a_successor_yields_to_work:
        |w| { w.set_state("a", Stopped); w.get("a").successor = Some((Role::Standard, at(0))); w.ask("c") }
        => "start c-v1, place 0, drop successor of a, wake in 590";
    new_work_starts_beside_a_draining_container:
        |w| { w.policy.max_running = 3; w.grant("a", Hold::Run); w.design("a", "v2"); w.ask("a") }
        => "start a-v2, place 1, wake in 590";
    new_work_never_joins_a_draining_container: |w| { fill(w); w.design("a", "v2"); w.ask("a") }
        => "2 waits, wake in 300";
    the_old_container_goes_once_the_new_is_up:
        |w| { w.set_state("a", Stopped); w.design("a", "v2"); w.add("a", Up, NOW) }
        => "remove a-v1, wake in 590";
    warm_leases_do_not_deadlock_a_full_cap:
        |w| { w.grant("a", Hold::Warm); w.grant("b", Hold::Warm); w.build("v2"); w.ask("a"); w.ask("b") }
        => "stop a-v1 (image, limits), stop b-v1 (image, limits)";
    a_warm_lease_gets_its_slot_back_ahead_of_the_queue: |w| {
        w.grant("a", Hold::Warm);
        w.grant("b", Hold::Warm);
        w.design("a", "v2");
        w.set_state("a", Stopped);
        w.ask("c")
    } => "start a-v2 (KeptWarm), 2 waits, wake in 300";
}

// Healing.
table! {
    a_paused_container_is_unpaused: |w| { w.grant("a", Hold::Run); w.set_state("a", Paused) }
        => "unpause a-v1, wake in 590";
    a_silent_container_counts_as_busy: |w| { w.set_state("a", Silent(at(NOW + 5))); w.ask("c") }
        => "evict b-v1 for c, place 0, wake in 5";
    silence_ends_in_a_stop: |w| w.set_state("a", Silent(at(NOW))) => "stop a-v1 (Unresponsive), wake in 590";
    an_unknown_container_holds_a_slot_and_is_left_alone: |w| { w.set_state("a", Unknown); w.ask("c") }
        => "evict b-v1 for c, place 0";
    what_is_gone_is_cleared_away: |w| w.set_state("a", Gone) => "remove a-v1, wake in 590";
    work_in_what_is_gone_is_lost: |w| { w.grant("a", Hold::Run); w.set_state("a", Gone) }
        => "lose 0 (its container was removed), wake in 590";
    a_crowded_container_restarts_before_new_work: |w| { w.leave("a", 1000); w.ask("a") }
        => "stop a-v1 (Crowded), 0 waits, wake in 300";
    a_crowded_container_keeps_its_work: |w| { w.leave("a", 1000); w.grant("a", Hold::Run) } => "wake in 590";
    work_waits_out_a_backoff: |w| { w.get("c").trouble = trouble(false); w.ask("c") } => "0 waits, wake in 2";
}

// Roles.
table! {
    an_admin_gets_the_admin_container: |w| {
        grant_host_home(w, "c");
        ask_as(w, "c", "slack:BOSS", Principal::Operator)
    } => "start c-admin-v1, place 0, wake in 580";
    a_member_gets_the_reader_container: |w| {
        grant_host_home(w, "c");
        ask_as(w, "c", "slack:ANN", Principal::Operator)
    } => "start c-reader-v1, place 0, wake in 580";
    a_connector_cannot_name_an_admin_untrusted:
        |w| { grant_host_home(w, "c"); ask_as(w, "c", "slack:BOSS", Principal::Connector(name("bot"))) }
        => "start c-reader-v1, place 0, wake in 580";
    an_admin_waits_for_the_standard_container_to_drain: |w| {
        w.grant("a", Hold::Run);
        grant_host_home(w, "a");
        ask_as(w, "a", "slack:BOSS", Principal::Operator)
    } => "1 waits, wake in 300";
    a_revoked_host_home_is_unmounted_even_with_no_image: |w| {
        grant_host_home(w, "c");
        w.add("c", Up, NOW);
        w.settings("c").host_home = false;
        w.images.insert(ImageRef::built_in(), refused(Reason::ImageMissing, NOW))
    } => "stop c-reader-v1 (host-home access), wake in 580";
}

// Holds that take no container.
table! {
    a_host_run_needs_an_admin: |w| w.ask("a").request.hold = Hold::Host => "refuse 0 (Forbidden), wake in 580";
    an_admins_host_run_takes_no_slot: |w| {
        fill(w);
        w.policy.admins = vec!["slack:BOSS".parse().unwrap()];
        ask_as(w, "c", "slack:BOSS", Principal::Operator);
        w.leases.get_mut(&LeaseId(2)).unwrap().request.hold = Hold::Host
    } => "permit 2";
}

fn hold(world: &mut World, conversation: &str, hold: Hold, stage: Stage) {
    let lease = world.ask(conversation);
    (lease.request.hold, lease.request.wait, lease.stage) =
        (hold, Some(Duration::from_secs(5)), stage);
}

fn pause(world: &mut World, stage: Stage, freeze: Freeze) {
    hold(world, "a", Hold::Pause, stage);
    let container = world.first("a").name.clone();
    world.freezes.insert(container, freeze);
}

// Holds on a conversation's files.
table! {
    a_pause_gives_live_work_its_wait: |w| { fill(w); hold(w, "a", Hold::Pause, Stage::Queued) } => "wake in 5";
    a_pause_then_takes_a_busy_conversation: |w| {
        fill(w);
        hold(w, "a", Hold::Pause, Stage::Queued);
        w.leases.get_mut(&LeaseId(2)).unwrap().arrived = at(NOW - 5)
    } => "place 2, freeze a-v1";
    a_pause_is_not_granted_on_an_open_request: |w| pause(w, Stage::Placed, Freeze::Asked) => "wake in 590";
    a_pause_is_granted_once_frozen: |w| pause(w, Stage::Placed, Freeze::Confirmed) => "permit 0, wake in 590";
    a_pause_that_is_not_confirmed_is_refused:
        |w| pause(w, Stage::Placed, Freeze::Unconfirmed) => "refuse 0 (Busy), wake in 590";
    the_end_of_a_pause_thaws:
        |w| { pause(w, Stage::Placed, Freeze::Confirmed); w.leases.clear() } => "thaw a-v1, wake in 580";
    a_pause_waits_for_a_silent_container: |w| {
        w.set_state("a", Silent(at(NOW + 100)));
        hold(w, "a", Hold::Pause, Stage::Queued)
    } => "wake in 25";
    a_pause_needs_no_engine:
        |w| { w.engine = refused(Reason::EngineUnavailable, NOW); hold(w, "a", Hold::Pause, Stage::Queued) }
        => "place 0, freeze a-v1";
    work_waits_for_a_pause: |w| { pause(w, Stage::Granted(None), Freeze::Confirmed); w.ask("a") }
        => "1 waits, wake in 300";
    a_paused_container_is_neither_stopped_nor_evicted: |w| {
        pause(w, Stage::Granted(None), Freeze::Confirmed);
        w.first("a").dismissed = true;
        w.ask("c")
    } => "evict b-v1 for c, place 1";
    an_exclusive_hold_waits_for_work: |w| { fill(w); hold(w, "a", Hold::Exclusive, Stage::Queued) } => "wake in 5";
    later_work_waits_once_an_exclusive_hold_has_its_turn:
        |w| { hold(w, "a", Hold::Exclusive, Stage::Queued); w.ask("a") } => "place 0, 1 waits, wake in 300";
    an_exclusive_hold_stops_the_container:
        |w| hold(w, "a", Hold::Exclusive, Stage::Placed) => "stop a-v1 (Vacated(\"work\")), wake in 590";
    an_exclusive_hold_then_removes_it:
        |w| { w.set_state("a", Stopped); hold(w, "a", Hold::Exclusive, Stage::Placed) } => "remove a-v1, wake in 590";
    an_exclusive_hold_is_granted_with_no_container:
        |w| hold(w, "c", Hold::Exclusive, Stage::Placed) => "permit 0, wake in 580";
    a_prune_removes_an_outdated_stopped_container:
        |w| { w.set_state("a", Stopped); w.design("a", "v2"); hold(w, "a", Hold::Prune, Stage::Queued) }
        => "remove a-v1, wake in 590";
    a_prune_spares_a_current_one:
        |w| { w.set_state("a", Stopped); hold(w, "a", Hold::Prune, Stage::Queued) } => "permit 0, wake in 590";
}

// Refusals, which remove nothing.
table! {
    a_missing_image_refuses_and_spares_the_outdated: |w| {
        w.design("a", "v2");
        w.images.insert(ImageRef::built_in(), refused(Reason::ImageMissing, NOW));
        w.ask("a")
    } => "refuse 0 (ImageMissing), wake in 580";
    an_older_refusal_is_checked_again:
        |w| { w.images.insert(ImageRef::built_in(), refused(Reason::ImageMissing, NOW - 1)); w.ask("a") }
        => "resolve, wake in 590";
    an_unsafe_mount_evicts_nobody: |w| {
        w.get("c").blueprints = refused(Reason::UnsafeMount, NOW);
        w.ask("c")
    } => "refuse 0 (UnsafeMount), wake in 580";
    a_failed_start_refuses_until_its_retry: |w| { w.get("c").trouble = trouble(true); w.ask("c") }
        => "refuse 0 (StartFailed), wake in 2";
    a_failed_listing_refuses_and_deletes_nothing:
        |w| { w.engine = refused(Reason::EngineUnavailable, NOW); w.get("a").settings = None; w.ask("b") }
        => "refuse 0 (EngineUnavailable)";
    an_engine_that_was_down_is_tried_again: |w| {
        w.engine = refused(Reason::EngineUnavailable, NOW - 1);
        w.ask("b")
    } => "list";
}
