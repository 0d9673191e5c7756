//! Keeps one sender's runs from reading the environment or the memory of another's.
//!
//! A process in a Landlock domain cannot inspect one outside it. A domain passes from a thread to the processes that
//! it starts, so each sender gets a thread that has entered one. All of a sender's runs share it, so a later turn
//! can still look into a server that an earlier one has left. Signals are not restricted.

use std::{collections::VecDeque, io, sync::mpsc, thread};

use landlock::{CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreated, Scope};
use rustix::process::Pid;

use super::program::Program;

/// Each thread counts against `limits.pids`. A sender who has lost theirs gets a new domain.
const MOST_THREADS: usize = 8;

#[derive(Default)]
pub struct Senders {
    /// The one that was used last is last.
    threads: VecDeque<Starter>,
}

struct Starter {
    sender: String,
    programs: mpsc::Sender<Program>,
    children: mpsc::Receiver<io::Result<Pid>>,
}

impl Senders {
    /// Before Linux 6.12, or where the engine forbids Landlock, the process starts in no domain.
    pub fn start(&mut self, sender: &str, program: Program) -> io::Result<Pid> {
        let known = self.threads.iter().position(|it| it.sender == sender);
        let starter = match known.and_then(|place| self.threads.remove(place)) {
            Some(starter) => starter,
            None => match domain() {
                Some(domain) => Starter::new(sender, domain)?,
                None => return program.start(),
            },
        };
        starter.programs.send(program).ok();
        let child = starter
            .children
            .recv()
            .map_err(|_| io::Error::other("cannot enter a Landlock domain"))?;
        self.threads.push_back(starter);
        if self.threads.len() > MOST_THREADS {
            self.threads.pop_front();
        }
        child
    }
}

/// A domain has to restrict something, and this restricts least.
fn domain() -> Option<RulesetCreated> {
    let ruleset = Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    ruleset.scope(Scope::AbstractUnixSocket).ok()?.create().ok()
}

impl Starter {
    fn new(sender: &str, domain: RulesetCreated) -> io::Result<Self> {
        let (programs, to_start) = mpsc::channel::<Program>();
        let (started, children) = mpsc::channel();
        thread::Builder::new()
            .stack_size(256 << 10)
            .spawn(move || {
                if domain.restrict_self().is_ok() {
                    for program in to_start {
                        started.send(program.start()).ok();
                    }
                }
            })?;
        Ok(Self {
            sender: sender.to_owned(),
            programs,
            children,
        })
    }
}
