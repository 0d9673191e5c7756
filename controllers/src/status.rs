//! Describes the world to people.

use std::collections::{BTreeMap, HashMap};

use berth_specs::{
    Condition, ContainerPhase, ContainerStatus, ConversationStatus, ImageRef, ImageStatus,
    LeaseSummary, Name, Phase, Reason, Refusal, Role, Settings, State, Timestamp, Truth,
};

use crate::planner::shortage;
use crate::{
    Container, ContainerState, Conversation, Hold, ImageId, Lease, LeaseId, Request, World,
    planner::{outdated, stopped},
};

/// After this many deaths in a row, a conversation shows as blocked.
const CRASH_LOOP: u32 = 3;

/// The status of everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// `None` until the engine has been asked.
    pub engine: Option<Result<(), Refusal>>,
    /// Whether the last listing succeeded, so that no container is left out.
    pub listed: bool,
    pub images: BTreeMap<ImageRef, Result<ImageId, Refusal>>,
    /// The conversations that the loop has in hand. For all others, see [`Report::status`].
    pub active: BTreeMap<Name, Active>,
    pub running: usize,
    pub runs: usize,
    pub queued: usize,
    /// The first disk that is below its minimum.
    pub shortage: Option<Refusal>,
    /// The conversations that are paused for lack of disk.
    pub paused: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Active {
    pub status: ConversationStatus,
    pub last_active: Option<Timestamp>,
}

impl Report {
    pub(crate) fn of(world: &World, waiting: &[LeaseId]) -> Self {
        let images = world
            .images
            .iter()
            .filter_map(|(image, probe)| Some((image.clone(), probe.latest()?.result.clone())));
        let mut report = Self {
            engine: world.engine.latest().map(|seen| seen.result.clone()),
            listed: world.is_listed(),
            images: images.collect(),
            active: BTreeMap::new(),
            running: world.slots_in_use(),
            runs: world.runs(),
            queued: waiting.len(),
            shortage: shortage(world),
            paused: Vec::new(),
        };
        let places: HashMap<_, _> = waiting.iter().zip(1..).collect();
        let mut leases = HashMap::<&Name, Vec<_>>::new();
        for (id, lease) in &world.leases {
            leases
                .entry(&lease.request.conversation)
                .or_default()
                .push((lease, places.get(id).copied()));
        }
        for (name, conversation) in &world.conversations {
            let view = View {
                report: &report,
                world,
                conversation,
                leases: leases.remove(name).unwrap_or_default(),
            };
            let last_active = conversation
                .containers
                .iter()
                .map(|container| container.last_used)
                .max();
            let active = Active {
                status: view.status(conversation.settings.as_deref()),
                last_active,
            };
            report.active.insert(name.clone(), active);
            if conversation.account.pause.is_some() {
                report.paused.push(name.clone());
            }
        }
        report
    }

    pub fn containers(&self) -> Vec<(&Name, &ContainerStatus)> {
        self.active
            .iter()
            .flat_map(|(name, it)| {
                it.status
                    .containers
                    .iter()
                    .map(move |container| (name, container))
            })
            .collect()
    }

    pub fn image_status(&self, reference: &ImageRef) -> ImageStatus {
        let image = self.images.get(&reference.canonical());
        let image_id = image
            .and_then(|image| image.as_ref().ok())
            .map(|id| id.0.clone());
        ImageStatus {
            conditions: vec![Condition {
                r#type: "Ready".into(),
                ..image_ready(image)
            }],
            image_id,
        }
    }

    /// The status of any declared conversation, also of one that has never been used.
    pub fn status(&self, settings: &Settings) -> ConversationStatus {
        self.active
            .get(&settings.name)
            .map(|active| active.status.clone())
            .unwrap_or_else(|| {
                let (world, conversation) = (&World::default(), &Conversation::default());
                View {
                    report: self,
                    world,
                    conversation,
                    leases: Vec::new(),
                }
                .status(Some(settings))
            })
    }
}

/// Watches keep many versions of a status, so one that listed every lease would take memory by their square.
const MAX_LEASES_SHOWN: usize = 100;

struct View<'a> {
    report: &'a Report,
    world: &'a World,
    conversation: &'a Conversation,
    /// Each with its place in the queue, if it waits.
    leases: Vec<(&'a Lease, Option<usize>)>,
}

impl View<'_> {
    fn status(&self, settings: Option<&Settings>) -> ConversationStatus {
        let image = settings.and_then(|settings| self.report.images.get(&settings.image));
        let blocker = self.blocker(image);
        let phase = self.phase(blocker.is_some());
        let up = self
            .conversation
            .containers
            .iter()
            .filter(|container| container.state.holds_slot());
        let may_idle = self.leases.is_empty()
            && settings.is_some_and(|settings| settings.state != State::Running);
        let summary = |(lease, place): &(&Lease, Option<usize>)| LeaseSummary {
            name: lease.request.name.clone(),
            container: lease.pins().map(ToString::to_string),
            queue_position: *place,
        };
        ConversationStatus {
            phase,
            disk_used: self.conversation.account.bytes(),
            observed_generation: settings.map_or(0, |settings| settings.generation),
            idle_deadline: up
                .filter_map(|container| self.conversation.idle_deadline(container))
                .max()
                .filter(|_| may_idle),
            containers: self
                .conversation
                .containers
                .iter()
                .filter_map(|container| self.container(container))
                .collect(),
            leases: self
                .leases
                .iter()
                .take(MAX_LEASES_SHOWN)
                .map(summary)
                .collect(),
            conditions: [
                self.ready(settings, blocker, phase),
                image_ready(image),
                self.up_to_date(),
            ]
            .into_iter()
            .chain(self.withdrawn_access(settings))
            .chain(self.death())
            .collect(),
        }
    }

    fn blocker<'a>(&'a self, image: Option<&'a Result<ImageId, Refusal>>) -> Option<&'a Refusal> {
        let is_up = self
            .conversation
            .containers
            .iter()
            .any(|container| container.state == ContainerState::Up);
        let trouble = self
            .world
            .current_trouble(self.conversation)
            .filter(|it| it.refuses || (it.count >= CRASH_LOOP && !is_up));
        (self
            .report
            .engine
            .as_ref()
            .and_then(|engine| engine.as_ref().err()))
        .or(image.and_then(|image| image.as_ref().err()))
        .or(self.conversation.blueprints.refusal())
        .or(trouble.map(|trouble| &trouble.refusal))
        .or(self
            .conversation
            .account
            .pause
            .as_ref()
            .map(|pause| &pause.refusal))
    }

    fn phase(&self, blocked: bool) -> Phase {
        let any = |state| {
            self.conversation
                .containers
                .iter()
                .any(|container| container.state == state)
        };
        if blocked {
            Phase::Blocked
        } else if self
            .leases
            .iter()
            .any(|(lease, _)| lease.is_granted() && lease.request.hold != Hold::Warm)
        {
            Phase::Busy
        } else if self.leases.iter().any(|(_, place)| place.is_some()) {
            Phase::Waiting
        } else if any(ContainerState::Starting)
            || self.leases.iter().any(|(lease, _)| !lease.is_granted())
        {
            Phase::Starting
        } else if any(ContainerState::Up) {
            if self.leases.is_empty() {
                Phase::Idle
            } else {
                Phase::Busy
            }
        } else if any(ContainerState::Stopping) {
            Phase::Stopping
        } else if self
            .conversation
            .containers
            .iter()
            .any(|container| container.state.holds_slot())
        {
            Phase::Busy
        } else if self.leases.is_empty()
            && self
                .conversation
                .settings
                .as_ref()
                .is_none_or(|it| it.state != State::Running)
        {
            Phase::Stopped
        } else {
            Phase::Waiting
        }
    }

    fn container(&self, container: &Container) -> Option<ContainerStatus> {
        let state = match container.state {
            ContainerState::Gone => return None,
            ContainerState::Up if self.conversation.is_outdated(container) => {
                ContainerPhase::Draining
            }
            ContainerState::Up => ContainerPhase::Running,
            ContainerState::Stopped => ContainerPhase::Stopped,
            ContainerState::Starting => ContainerPhase::Starting,
            ContainerState::Stopping => ContainerPhase::Stopping,
            ContainerState::Paused => ContainerPhase::Paused,
            ContainerState::Silent(_) | ContainerState::Unknown => ContainerPhase::Unknown,
        };
        Some(ContainerStatus {
            name: container.name.to_string(),
            role: container.role,
            state,
            image_id: container.fingerprint.image.0.clone(),
            fingerprint: container.fingerprint.hash.clone(),
            outdated: self.conversation.is_outdated(container),
            limits: container.fingerprint.limits(),
            leftover_processes: self.world.leftovers(container).processes,
        })
    }

    fn ready(
        &self,
        settings: Option<&Settings>,
        blocker: Option<&Refusal>,
        phase: Phase,
    ) -> Condition {
        let crowded = |container| {
            self.conversation
                .is_crowded(self.world.leftovers(container))
        };
        if let Some(refusal) = blocker {
            Condition::refused("Ready", refusal)
        } else if settings.is_some_and(|settings| settings.state == State::Stopped) {
            Condition::refused("Ready", &stopped())
        } else if self.conversation.containers.iter().any(crowded) {
            let message = "leftover processes hold nearly all of limits.pids; the container restarts once it has no lease";
            Condition::new("Ready", Truth::False, "OutOfProcesses", message)
        } else if phase == Phase::Waiting {
            Condition::new(
                "Ready",
                Truth::False,
                Reason::NoCapacity.as_str(),
                "work is waiting for a slot or a run permit",
            )
        } else {
            Condition::new("Ready", Truth::True, "Ready", "takes work")
        }
    }

    fn death(&self) -> Option<Condition> {
        let Refusal {
            reason, message, ..
        } = &self.conversation.trouble.as_ref()?.refusal;
        (*reason == Reason::CrashLoop)
            .then(|| Condition::new("Interrupted", Truth::True, "Died", message))
    }

    fn up_to_date(&self) -> Condition {
        let differs = |container: &Container| {
            Some((
                container.name.clone(),
                outdated(self.conversation, container)?,
            ))
        };
        match self
            .conversation
            .containers
            .iter()
            .filter(|it| it.state != ContainerState::Gone)
            .find_map(differs)
        {
            Some((name, why)) => Condition::new(
                "UpToDate",
                Truth::False,
                "Outdated",
                format!("{name} takes no new work: {why}"),
            ),
            None if !self.conversation.containers.is_empty() && self.is_unchecked() => {
                Condition::new(
                    "UpToDate",
                    Truth::Unknown,
                    "Unchecked",
                    "the spec has not been compared with the containers",
                )
            }
            None => Condition::new(
                "UpToDate",
                Truth::True,
                "UpToDate",
                "no container differs from the spec",
            ),
        }
    }

    /// Names the work that has the host home, or the host, and would not be given it now.
    fn withdrawn_access(&self, settings: Option<&Settings>) -> Option<Condition> {
        let is_withdrawn = |lease: &&Lease| {
            let claim = lease.request.claim.as_ref();
            let is_admin = claim.is_some_and(|claim| self.world.policy.admin(claim).is_some());
            let has_home = settings.is_some_and(|settings| settings.host_home);
            match lease
                .pins()
                .and_then(|pinned| self.conversation.container(pinned))
                .map(|it| it.role)
            {
                Some(Role::Admin) => !has_home || !is_admin,
                Some(Role::Reader) => !has_home,
                _ => lease.request.hold == Hold::Host && lease.is_granted() && !is_admin,
            }
        };
        let holders = self
            .leases
            .iter()
            .map(|(lease, _)| *lease)
            .filter(is_withdrawn)
            .map(|lease| &lease.request);
        let holders: Vec<&Request> = holders.collect();
        let remedy = Some(format!(
            "To end it, run: berth stop {} --force",
            holders.first()?.conversation
        ));
        let names: Vec<&str> = holders
            .iter()
            .map(|request| request.name.as_str())
            .collect();
        let message = format!(
            "access that has been withdrawn is still held by {}",
            names.join(", ")
        );
        Some(Condition {
            remedy,
            ..Condition::new("AccessCurrent", Truth::False, "AccessWithdrawn", message)
        })
    }

    /// Whether the last blueprints were made from other settings, or could not be made.
    fn is_unchecked(&self) -> bool {
        let blueprint = self.conversation.latest_blueprints().and_then(<[_]>::first);
        blueprint.map(|blueprint| &blueprint.settings) != self.conversation.settings.as_ref()
    }
}

fn image_ready(image: Option<&Result<ImageId, Refusal>>) -> Condition {
    match image {
        Some(Ok(ImageId(id))) => Condition::new("ImageReady", Truth::True, "ImageReady", id),
        Some(Err(refusal)) => Condition::refused("ImageReady", refusal),
        None => Condition::new(
            "ImageReady",
            Truth::Unknown,
            "Unchecked",
            "the engine has not been asked",
        ),
    }
}
