//! The seams. A call travels, takes effect at one instant, and travels back, so any answer may be stale.

use std::{sync::Arc, time::Duration};

use berth_controllers::disk::{Disk, Footprint};
use berth_controllers::*;
use berth_specs::*;
use tokio::time::{Instant, sleep};

use crate::{host::*, specs::*, storage::SUPERVISOR_LAG};

impl Machine {
    fn latency(&self, slowest: u64) -> Duration {
        let mut host = self.host();
        let most = if host.is_unlucky() { slowest } else { 20 };
        host.millis(most)
    }

    /// A call that fails may have taken effect all the same.
    async fn call<T>(
        &self,
        verb: &'static str,
        effect: impl FnOnce(&mut Host) -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let lag = self.host().faults.lag;
        sleep(lag + self.latency(3000)).await;
        let (result, is_last) = {
            let mut host = self.host();
            host.calls.push(verb);
            let is_down = host
                .faults
                .outage_until
                .is_some_and(|until| Instant::now() < until);
            let fails = is_down || host.is_unlucky();
            let result = (!is_down && (!fails || host.rng.bool())).then(|| effect(&mut host));
            host.note(format_args!(
                "  {verb}: takes effect {}, fails {fails}",
                result.is_some()
            ));
            (result.filter(|_| !fails), host.faults.is_due(Mishap::Crash))
        };
        if is_last {
            self.crash();
        }
        // The second in which an image change must apply leaves 200 ms for the answer's way back.
        sleep(self.latency(if verb == "resolve" { 200 } else { 3000 })).await;
        result.unwrap_or_else(|| {
            Err(Refusal::new(
                Reason::EngineUnavailable,
                format!("cannot {verb}"),
            ))
        })
    }

    /// Starts a container that has no ticket. It shows as running until its supervisor gives up.
    pub fn start_without_ticket(&self, host: &mut Host, container: ContainerName) {
        if host.is_live(&container) {
            return;
        }
        host.set_state(&container, EngineState::Running);
        let (machine, lifetime) = (self.clone(), host.millis(1000));
        tokio::spawn(async move {
            sleep(lifetime).await;
            let mut host = machine.host();
            if !host.is_live(&container) {
                host.halt(&container);
            }
        });
    }
}

impl Engine for Machine {
    async fn list(&self) -> Result<Vec<Listed>, Refusal> {
        let list = |host: &mut Host| {
            if !host.faults.is_due(Mishap::StaleRead) {
                host.last_listing = host
                    .containers
                    .values()
                    .map(|it| it.listed.clone())
                    .collect();
            }
            Ok(host.last_listing.clone())
        };
        let listing = self.call("list", list).await;
        let mut host = self.host();
        host.note(format_args!("  listed: {}", listing.is_ok()));
        host.listing_failed_at = listing.is_err().then(Instant::now);
        listing
    }

    async fn resolve(&self, reference: &ImageRef) -> Result<ImageId, Refusal> {
        let missing = || Refusal::new(Reason::ImageMissing, reference);
        self.call("resolve", |host| {
            host.images
                .current()
                .get(reference)
                .cloned()
                .ok_or_else(missing)
        })
        .await
    }

    async fn design(
        &self,
        settings: Arc<Settings>,
        image: ImageId,
        roles: &'static [Role],
    ) -> Result<Vec<Blueprint>, Refusal> {
        let blueprint = |&role: &Role| {
            let name = container_name(&settings, role, &image);
            let fingerprint = Fingerprint {
                hash: name.to_string(),
                image: image.clone(),
                fields: Default::default(),
            };
            Blueprint {
                name,
                role,
                fingerprint,
                settings: settings.clone(),
                workspace: "/workspace".into(),
                access: Arc::default(),
                mount_inodes: None,
            }
        };
        self.call("design", |_| match is_enforceable(&settings) {
            true => Ok(roles.iter().map(blueprint).collect()),
            false => Err(Refusal::new(Reason::LimitUnenforceable, "limits.memory")),
        })
        .await
    }

    async fn start(&self, blueprint: &Blueprint) -> Result<(), Refusal> {
        let Blueprint {
            name,
            role,
            fingerprint,
            settings,
            ..
        } = blueprint.clone();
        self.host()
            .starting
            .insert(settings.name.clone(), name.clone());
        self.host().check_start(&name);
        let start = |host: &mut Host| {
            if host.faults.starts_fail {
                return Err(Refusal::new(Reason::StartFailed, "it cannot be created"));
            }
            let (conversation, state) = (settings.name.clone(), EngineState::Stopped);
            let listed = Listed {
                name: name.clone(),
                conversation,
                role,
                fingerprint,
                state,
            };
            if !host.containers.contains_key(&name) {
                host.turnover.0 += 1;
            }
            let created = Instance {
                listed,
                live: false,
                connected: false,
                connected_at: Instant::now(),
                frozen: false,
                leftovers: Leftovers::default(),
            };
            let is_late = host.is_unlucky();
            let instance = host.containers.entry(name.clone()).or_insert(created);
            if is_late {
                self.start_without_ticket(host, name.clone());
                return Err(Refusal::new(
                    Reason::StartFailed,
                    "its supervisor never dialled in",
                ));
            }
            instance.live = true;
            host.set_state(&name, EngineState::Running);
            self.say_hello(host, &name);
            Ok(())
        };
        let result = self.call("start", start).await;
        self.host().starting.remove(&settings.name);
        result
    }

    async fn stop(&self, container: &ContainerName) -> Result<Halted, Refusal> {
        self.host().check_is_listed("stop", container);
        self.call("stop", |host| {
            host.check_is_idle(container);
            host.halt(container);
            host.containers
                .retain(|name, _| !host.removes_on_stop || name != container);
            Ok(if host.removes_on_stop {
                Halted::Removed
            } else {
                Halted::Kept
            })
        })
        .await
    }

    async fn unpause(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.call("unpause", |host| {
            if !host.is_live(container) {
                return Err(Refusal::new(Reason::StartFailed, "it is not paused"));
            }
            host.set_state(container, EngineState::Running);
            self.dial_soon(host, container.clone());
            Ok(())
        })
        .await
    }

    async fn remove(&self, container: &ContainerName) -> Result<(), Refusal> {
        self.host().check_is_listed("remove", container);
        self.call("remove", |host| {
            host.require(
                !host.is_live(container),
                format_args!("{container} is removed while it runs"),
            );
            host.halt(container);
            if host.containers.remove(container).is_some() {
                host.turnover.1 += 1;
            }
            Ok(())
        })
        .await
    }

    async fn freeze(&self, container: &ContainerName) -> bool {
        sleep(SUPERVISOR_LAG).await;
        let mut host = self.host();
        host.note(format_args!("  freeze {container}"));
        let Some(instance) = host.containers.get_mut(container).filter(|it| it.connected) else {
            return false;
        };
        instance.frozen = true;
        instance.listed.state == EngineState::Running
    }

    fn thaw(&self, container: &ContainerName) {
        let mut host = self.host();
        host.note(format_args!("  thaw {container}"));
        if let Some(instance) = host.containers.get_mut(container) {
            instance.frozen = false;
        }
    }

    async fn disks(&self) -> Vec<Disk> {
        vec![self.host().disk.look()]
    }

    async fn measure(&self, conversation: &Name) -> Footprint {
        let (footprint, walk) = {
            let disk = &self.host().disk;
            (disk.footprint(conversation), disk.walk)
        };
        sleep(walk).await;
        footprint
    }

    fn pause_runs(&self, container: &ContainerName, why: Option<&str>) {
        self.host().pause_runs(container, why.is_some());
    }

    async fn post_mortem(&self, _: &ContainerName) -> Result<String, Refusal> {
        self.call("inspect", |_| Ok("it was killed".into())).await
    }
}

impl Store for Machine {
    fn catalog(&self) -> Catalog {
        self.host().catalog().clone()
    }

    fn last_active(&self, conversation: &Name) -> Option<Timestamp> {
        self.host().last_active.get(conversation).copied()
    }

    fn publish(&self, report: Report) {
        let times = report
            .active
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.last_active?)));
        self.host().last_active.extend(times);
        self.host().report = report;
        if self.host().faults.is_due(Mishap::Crash) {
            self.crash();
        }
    }

    fn record(&self, event: Event) {
        self.host().note(format_args!("berth: {}", event.message));
    }
}
