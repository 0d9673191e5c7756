//! What the daemon does around the loop: it holds leases, passes on hellos, crashes and comes back.

use std::{sync::Arc, time::Duration};

use berth_controllers::*;
use berth_specs::*;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout_at},
};

use crate::host::*;

pub const RESYNC: Duration = Duration::from_secs(15);
const GRACE: Duration = Duration::from_secs(5);

/// Dropping it ends all its tasks, as a crash does.
pub struct Daemon {
    pub controller: Controller,
    tasks: JoinSet<()>,
}

impl Host {
    pub fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        if let Some(daemon) = &mut self.daemon {
            daemon.tasks.spawn(task);
        }
    }

    pub fn answer(&mut self, request: &str) {
        self.unanswered.retain(|it| it != request);
    }
}

impl Machine {
    pub fn boot(&self) {
        let mut host = self.host();
        host.note("boot");
        let (controller, mailbox) = Controller::new();
        host.daemon = Some(Daemon {
            controller,
            tasks: JoinSet::new(),
        });
        // Explicit leases are stored. Runs are known only once their supervisor has dialled in.
        self.adopt(&mut host, |work| work.request.hold != Hold::Run);
        let start = Timestamp::EPOCH + Duration::from_secs(1 << 30) + host.began.elapsed();
        let seams = Arc::new(self.clone());
        host.spawn(mailbox.reconcile(
            seams.clone(),
            seams,
            Timing {
                resync: RESYNC,
                grace: GRACE,
                start,
            },
        ));
        for container in host.containers.keys().cloned().collect::<Vec<_>>() {
            self.dial_soon(&mut host, container);
        }
    }

    /// Kills the daemon, which is soon started again.
    pub fn crash(&self) {
        let mut host = self.host();
        if host.daemon.take().is_none() {
            return;
        }
        host.note("crash");
        host.unanswered.clear();
        host.starting.clear();
        host.files_held.clear();
        for container in host.containers.values_mut() {
            container.connected = false;
            container.frozen = false;
        }
        let (machine, downtime) = (self.clone(), host.millis(1000));
        tokio::spawn(async move {
            sleep(downtime).await;
            machine.boot();
        });
    }

    pub fn dial_soon(&self, host: &mut Host, container: ContainerName) {
        let (machine, delay) = (self.clone(), host.millis(1000));
        host.spawn(async move {
            sleep(delay).await;
            machine.say_hello(&mut machine.host(), &container);
        });
    }

    pub fn say_hello(&self, host: &mut Host, container: &ContainerName) {
        let Some(controller) = host.controller().cloned() else {
            return;
        };
        let can_dial = |it: &&mut Instance| {
            it.live && !it.connected && it.listed.state == EngineState::Running
        };
        let Some(instance) = host.containers.get_mut(container).filter(can_dial) else {
            return;
        };
        instance.connected = true;
        instance.connected_at = Instant::now();
        let leftovers = instance.leftovers;
        host.note(format_args!("hello from {container}"));
        self.adopt(host, |work| {
            work.request.hold == Hold::Run && work.container.as_ref() == Some(container)
        });
        controller.supervisor(container, Some(leftovers));
    }

    fn adopt(&self, host: &mut Host, which: impl Fn(&Work) -> bool) {
        let Some(controller) = host.controller().cloned() else {
            return;
        };
        for work in host
            .live_work()
            .filter(|work| which(work))
            .cloned()
            .collect::<Vec<_>>()
        {
            let held = controller.adopt(work.request.clone(), work.container.clone());
            host.spawn(self.clone().hold(held, work));
        }
    }

    /// Asks for a lease, and once it is granted keeps it for `length`.
    pub fn request(&self, request: Request, length: Duration) {
        let mut host = self.host();
        let Some(mut held) = host.controller().map(|it| it.request(request.clone())) else {
            return;
        };
        let Request {
            name,
            hold,
            conversation,
            ..
        } = &request;
        host.note(format_args!(
            "{name} asks for {hold:?} in {conversation} for {length:?}"
        ));
        host.unanswered.push(name.clone());
        let (machine, version) = (self.clone(), host.specs.version());
        host.spawn(async move {
            let answer = held.granted().await;
            machine.host().answer(&request.name);
            let Ok(blueprint) = answer else { return };
            let admitted_to = blueprint.map(|it| it.name.clone());
            let container = admitted_to.clone().filter(|_| request.hold != Hold::Warm);
            let work = Work {
                request,
                container,
                ends: Instant::now() + length,
                is_paused: false,
            };
            {
                let mut host = machine.host();
                match &admitted_to {
                    Some(container) => host.check_admission(&work.request, version, container),
                    None => host.check_host_run(&work.request),
                }
                if admitted_to.is_none_or(|container| host.is_live(&container)) {
                    host.work.insert(work.request.name.clone(), work.clone());
                }
            }
            machine.hold(held, work).await;
        });
    }

    async fn hold(self, mut held: Held, work: Work) {
        let name = &work.request.name;
        let standing = timeout_at(work.ends, held.changed()).await;
        let mut host = self.host();
        host.note(format_args!("{name} ends: {standing:?}"));
        let was_live = host.work.remove(name).is_some();
        let is_lost = matches!(standing, Ok(Standing::Lost(_)));
        host.require(
            !(was_live && is_lost),
            format_args!("{name} is given up while it runs"),
        );
    }

    pub fn stop(&self, conversation: Name, force: bool) {
        let mut host = self.host();
        let Some(controller) = host.controller().cloned() else {
            return;
        };
        let (machine, request) = (
            self.clone(),
            format!("stop {conversation} ({})", host.log.len()),
        );
        host.note(format_args!("{request}, force {force}"));
        host.unanswered.push(request.clone());
        host.spawn(async move {
            controller.stop(&conversation, force).await.ok();
            machine.host().answer(&request);
        });
    }
}
