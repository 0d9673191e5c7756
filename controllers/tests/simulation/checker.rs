//! The rules, stated over what is true on the host.
//!
//! Two things that happen in one instant have no order, so a rule holds if it does for any version of
//! the specs in force at that instant.

use std::{collections::BTreeSet, fmt::Display, time::Duration};

use berth_controllers::{ContainerName, EngineState, Hold, Request};
use berth_specs::*;
use tokio::time::{Instant, sleep};

use crate::{daemon::RESYNC, host::*, specs::*};

const IMAGE_LAG: Duration = Duration::from_secs(1);

/// The one container in which `request` may start, or `None` if it has to be refused.
fn proper_container(
    catalog: &Catalog,
    images: &Images,
    request: &Request,
) -> Option<ContainerName> {
    let settings = catalog.settings(&request.conversation)?;
    let role = match (settings.host_home, &request.claim) {
        (false, _) => Role::Standard,
        (true, Some(claim)) if &*claim.sender == ADMIN => Role::Admin,
        (true, _) => Role::Reader,
    };
    let image = images.get(&settings.image)?;
    (settings.state != State::Stopped && is_enforceable(&settings))
        .then(|| container_name(&settings, role, image))
}

impl Host {
    pub fn require(&mut self, holds: bool, otherwise: impl Display) {
        if !holds {
            self.note(format_args!("VIOLATION: {otherwise}"));
            self.violations.push(otherwise.to_string());
        }
    }

    fn policies(&self) -> impl Iterator<Item = Policy> {
        self.specs
            .recent(0, Duration::ZERO)
            .map(|specs| specs.catalog.policy())
    }

    /// `version` is that of the specs when the request was made.
    pub fn check_admission(
        &mut self,
        request: &Request,
        version: usize,
        container: &ContainerName,
    ) {
        let name = &request.name;
        self.note(format_args!("{name} is admitted to {container}"));
        self.admitted.push(request.clone());
        let is_proper = self.specs.recent(version, Duration::ZERO).any(|specs| {
            let proper = |images| proper_container(&specs.catalog, images, request);
            self.images
                .recent(0, IMAGE_LAG)
                .filter_map(proper)
                .any(|proper| proper == *container)
        });
        self.require(
            is_proper,
            format_args!("{name} starts in {container}, against the spec"),
        );

        let is_up = self.is_live(container) || self.last_killed_at == Some(Instant::now());
        self.require(
            is_up,
            format_args!("{name} starts in {container}, which is down"),
        );

        self.check_files_are_free(request);
        self.check_permit(request);
    }

    pub fn check_host_run(&mut self, request: &Request) {
        let name = &request.name;
        self.note(format_args!("{name} is admitted to the host"));
        let is_admin = request
            .claim
            .as_ref()
            .is_some_and(|it| &*it.sender == ADMIN);
        self.require(
            is_admin && request.hold == Hold::Host,
            format_args!("{name} may not run on the host"),
        );
        self.check_permit(request);
    }

    fn check_permit(&mut self, request: &Request) {
        let name = &request.name;
        let runs = self
            .live_work()
            .filter(|work| work.request.hold.takes_permit() && !work.is_paused)
            .count();
        let has_permit = self
            .policies()
            .any(|it| it.max_concurrent_runs.is_none_or(|most| runs < most));
        self.require(
            has_permit || !request.hold.takes_permit(),
            format_args!("{name} exceeds the run limit"),
        );
    }

    pub fn check_start(&mut self, container: &ContainerName) {
        let up = self
            .live()
            .map(|it| &it.name)
            .chain(self.starting.values())
            .collect::<BTreeSet<_>>()
            .len();
        let fits = self.policies().any(|policy| up <= policy.max_running);
        self.require(fits, format_args!("{container} exceeds the cap"));
    }

    pub fn check_is_idle(&mut self, container: &ContainerName) {
        let is_busy = self
            .live_work()
            .any(|work| work.container.as_ref() == Some(container));
        self.require(
            !is_busy,
            format_args!("stopping {container} kills live work"),
        );
    }

    pub fn check_is_listed(&mut self, verb: &str, container: &ContainerName) {
        let is_blind = self
            .listing_failed_at
            .is_some_and(|failed| failed < Instant::now());
        self.require(
            !is_blind,
            format_args!("{verb} of {container} follows a failed listing"),
        );
    }

    /// Whether the conversation has the containers that it should have once all work has ended.
    fn is_at_rest(&self, name: &Name) -> bool {
        let Some(settings) = self.catalog().settings(name) else {
            return self
                .containers
                .values()
                .all(|it| it.listed.conversation != *name);
        };
        let up: Vec<_> = self.live().filter(|it| it.conversation == *name).collect();
        let image = self
            .images
            .current()
            .get(&settings.image)
            .filter(|_| is_enforceable(&settings));
        let are_healthy = up.iter().all(|it| {
            let is_current =
                image.is_none_or(|image| it.name == container_name(&settings, it.role, image));
            is_current && it.state == EngineState::Running
        });
        are_healthy
            && match settings.state {
                State::Running => image.is_none() || !up.is_empty(),
                State::OnDemand => settings.idle_timeout.is_none() || up.is_empty(),
                State::Stopped => up.is_empty(),
            }
    }

    pub fn is_blocked_by(&self, name: &Name, reason: Reason) -> bool {
        let Some(active) = self.report.active.get(name) else {
            return false;
        };
        active
            .status
            .conditions
            .iter()
            .any(|it| it.r#type == "Ready" && it.reason == reason.as_str())
    }

    /// Fails with the history up to the first violation.
    pub fn verdict(&self) {
        if let Some(first) = self.violations.first() {
            let before = self
                .log
                .iter()
                .take_while(|line| !line.contains("VIOLATION"));
            for line in before {
                println!("{line}");
            }
            panic!("{first}");
        }
    }
}

/// Ends the faults, and requires the host to come to rest, stay there, and take work again.
pub async fn check_convergence(machine: &Machine) {
    machine.host().faults = Faults::default();
    // Long enough for the queue, the longest work, the longest backoff and a resync, one after another.
    sleep(Duration::from_secs(120)).await;
    let calls_before = {
        let mut host = machine.host();
        let unanswered = host.unanswered.clone();
        host.require(
            unanswered.is_empty(),
            format_args!("{unanswered:?} got no answer"),
        );
        for name in CONVERSATIONS.map(name) {
            let is_at_rest = host.is_at_rest(&name);
            host.require(is_at_rest, format_args!("{name} has not converged"));
            let blames_the_engine = host.is_blocked_by(&name, Reason::EngineUnavailable);
            host.require(
                !blames_the_engine,
                format_args!("{name} is blocked by an engine that answers"),
            );
        }
        let fits = host.live().count() <= host.catalog().policy().max_running;
        host.require(fits, "more containers stay up than the cap allows");
        let is_frozen = host.containers.values().any(|it| it.frozen);
        host.require(!is_frozen, "a container stays frozen");
        host.calls.len()
    };

    sleep(RESYNC).await;
    {
        let mut host = machine.host();
        let calls = host.calls[calls_before..].to_vec();
        let only_looks = calls
            .iter()
            .all(|call| ["list", "resolve", "design"].contains(call));
        // The window may hold the end of one resync and the beginning of the next.
        let is_quiet = only_looks && calls.len() <= 2 * (1 + IMAGES.len() + CONVERSATIONS.len());
        host.require(is_quiet, format_args!("an idle daemon calls {calls:?}"));
    }

    for name in CONVERSATIONS.map(name) {
        check_takes_work(
            machine,
            Request::new(format!("last-{name}"), &name, Hold::Run),
        )
        .await;
    }
    machine.host().verdict();
}

async fn check_takes_work(machine: &Machine, request: Request) {
    let is_due = {
        let host = machine.host();
        let catalog = host.catalog();
        let others = catalog
            .always_running()
            .filter(|name| **name != request.conversation)
            .count();
        others < catalog.policy().max_running
            && proper_container(catalog, host.images.current(), &request).is_some()
    };
    let name = request.name.clone();
    machine.request(request, Duration::from_secs(1));
    sleep(Duration::from_secs(1)).await;
    let is_served = machine.host().work.contains_key(&name);
    machine.host().require(
        is_served || !is_due,
        format_args!("{name} is not served by a healthy host"),
    );
    sleep(Duration::from_secs(1)).await;
}
