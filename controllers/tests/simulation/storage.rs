//! Backups, restores and prunes: the leases that they take, and what must be true while they hold them.

use std::time::Duration;

use berth_controllers::{EngineState, Hold, Request};
use tokio::time::sleep;

use crate::host::{Host, Machine};

/// How long a request takes to reach a supervisor.
pub const SUPERVISOR_LAG: Duration = Duration::from_millis(2);

impl Machine {
    /// Asks for a lease on a conversation's files, and once it is granted keeps it for `length`.
    pub fn hold_files(&self, request: Request, length: Duration) {
        let mut host = self.host();
        let Some(mut held) = host.controller().map(|it| it.request(request.clone())) else {
            return;
        };
        host.note(format_args!(
            "{} asks for {:?} in {}",
            request.name, request.hold, request.conversation
        ));
        host.unanswered.push(request.name.clone());
        let machine = self.clone();
        host.spawn(async move {
            let answer = held.granted().await;
            machine.host().answer(&request.name);
            if answer.is_err() || request.hold == Hold::Prune {
                return;
            }
            {
                let mut host = machine.host();
                host.check_files_are_free(&request);
                host.check_files_stay_still(&request);
                host.files_held.insert(request.conversation.clone());
            }
            sleep(length).await;
            let mut host = machine.host();
            host.check_files_stay_still(&request);
            host.files_held.remove(&request.conversation);
        });
    }
}

impl Host {
    pub fn check_files_are_free(&mut self, request: &Request) {
        let is_free = !self.files_held.contains(&request.conversation);
        self.require(
            is_free,
            format_args!("{} is granted while the files are held", request.name),
        );
    }

    /// A pause leaves no process going that Berth can reach, and an exclusive hold leaves no container.
    fn check_files_stay_still(&mut self, request: &Request) {
        let mut offenders = Vec::new();
        for (name, container) in &self.containers {
            let can_be_reached = container.connected
                && container.listed.state == EngineState::Running
                && container.connected_at.elapsed() > SUPERVISOR_LAG;
            let offends = request.hold == Hold::Exclusive || (can_be_reached && !container.frozen);
            if container.listed.conversation == request.conversation && offends {
                offenders.push(name.to_string());
            }
        }
        self.require(
            offenders.is_empty(),
            format_args!("{} is held beside {offenders:?}", request.name),
        );
    }
}
