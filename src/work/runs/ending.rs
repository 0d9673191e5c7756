//! The ways in which a run ends.

use berth_specs::RunUsage;
use berth_specs::{Refusal, Run, RunPhase, RunStatus, Timestamp};
use berth_supervisor::protocol::{Cause, Exit};

/// How a run ended.
pub struct Ending {
    phase: RunPhase,
    code: u8,
    why: Option<(String, String)>,
    remedy: Option<String>,
    usage: Option<RunUsage>,
}

impl Ending {
    pub fn new(phase: RunPhase, code: u8, reason: &str, message: impl Into<String>) -> Self {
        Self {
            phase,
            code,
            why: Some((reason.into(), message.into())),
            remedy: None,
            usage: None,
        }
    }

    pub fn refused(
        Refusal {
            reason,
            message,
            remedy,
        }: Refusal,
    ) -> Self {
        Self {
            remedy,
            ..Self::new(
                RunPhase::Refused,
                RunStatus::FAILED,
                reason.as_str(),
                message,
            )
        }
    }

    pub fn lost(why: impl Into<String>) -> Self {
        Self::new(RunPhase::Lost, RunStatus::FAILED, "Lost", why)
    }

    pub fn killed(signal: i32, why: &str) -> Self {
        Self::new(RunPhase::Killed, 128 + signal as u8, "Killed", why)
    }

    pub fn timed_out() -> Self {
        Self::new(
            RunPhase::TimedOut,
            RunStatus::TIMED_OUT,
            "TimedOut",
            "the run reached its timeout",
        )
    }

    pub fn of(Exit { code, cause, used }: Exit, run: &Run) -> Self {
        let usage = RunUsage {
            cpu_seconds: used.cpu.as_secs_f64(),
            peak_memory: used.peak_memory,
            proxy_bytes: used.proxy_bytes,
        };
        Self {
            usage: Some(usage),
            ..Self::of_cause(cause, code, run)
        }
    }

    fn of_cause(cause: Cause, code: u8, run: &Run) -> Self {
        let limits = run.status.access.as_ref().map(|access| &access.limits);
        match cause {
            Cause::Itself => Self {
                phase: RunPhase::Exited,
                code,
                why: None,
                remedy: None,
                usage: None,
            },
            Cause::Ended => Self {
                phase: RunPhase::Killed,
                code,
                why: None,
                remedy: None,
                usage: None,
            },
            Cause::TimedOut => Self::timed_out(),
            Cause::OutOfMemory => {
                let why = match limits.and_then(|limits| limits.memory) {
                    Some(_) => "the container has reached limits.memory",
                    None => {
                        "the host ran short of memory, and the kernel killed one of the run's processes"
                    }
                };
                Self::new(RunPhase::Exited, code, "OutOfMemory", why)
            }
            Cause::OutOfProcesses => {
                let why = match limits.and_then(|limits| limits.pids) {
                    Some(_) => "the container has reached limits.pids",
                    None => "the host allows no more processes",
                };
                Self::new(RunPhase::Exited, code, "OutOfProcesses", why)
            }
        }
    }

    /// `run`, as it stands after this.
    pub fn close(self, run: &Run, output_bytes: Option<u64>) -> std::sync::Arc<Run> {
        let (reason, message) = self.why.unzip();
        let status = RunStatus {
            phase: self.phase,
            exit_code: Some(self.code),
            finished_at: Some(Timestamp::now()),
            reason,
            message,
            remedy: self.remedy,
            usage: self.usage,
            output_bytes,
            queue_position: None,
            parked: None,
            paused: None,
            ..run.status.clone()
        };
        Run {
            status,
            ..run.clone()
        }
        .into()
    }
}
