//! Compares a container, as its supervisor found it before any run, with what was asked for.

use berth_engines::unenforceable;
use berth_specs::{Reason, Refusal};
use berth_supervisor::protocol::Hello;

pub fn container(hello: &Hello, is_pod: bool) -> Result<(), Refusal> {
    let Hello {
        wanted,
        limits,
        wrong_mounts,
        landlock_failure,
        ..
    } = hello;
    if let Some(target) = wrong_mounts.first() {
        let message = format!(
            "what is mounted at {} is not the folder that was checked",
            target.display()
        );
        return Err(Refusal::new(Reason::UnsafeMount, message)
            .remedy("See that nothing replaces the folder, and try again"));
    }
    if let Some(why) = landlock_failure {
        let message =
            format!("a reader container could write to FIFOs in its read-only mounts: {why}");
        return Err(Refusal::new(Reason::Unsupported, message).remedy(
            "Use Linux 5.19 or later with Landlock enabled, and a seccomp profile that allows the landlock_* calls; or remove `admin: true` from the conversation",
        ));
    }
    let holds = |wanted: Option<u64>, found: Option<u64>| {
        wanted.is_none_or(|most| found.is_some_and(|found| found <= most))
    };
    let processes = holds(wanted.pids, limits.pids)
        || (wanted.nproc.is_some() && holds(wanted.nproc, limits.nproc));
    // systemd rounds a CPU quota up to a whole percent.
    let checks = [
        ("memory", holds(wanted.memory, limits.memory)),
        (
            "cpus",
            holds(
                wanted.milli_cpus.map(|it| it.next_multiple_of(10)),
                limits.milli_cpus,
            ),
        ),
        ("pids", processes),
    ];
    let Some(&(limit, _)) = checks.iter().find(|(_, holds)| !holds) else {
        return Ok(());
    };
    let refusal = unenforceable(
        limit,
        "the engine accepted it, but the kernel does not apply it",
    );
    Err(match (is_pod, limit) {
        (false, _) => refusal,
        (true, "pids") => refusal
            .remedy("Give the kubelets the podPidsLimit that cluster.podPidsLimit states, or lift the limit"),
        (true, _) => refusal.remedy(format!(
            "Set limits.{limit} to unlimited, or have the kubelets enforce it with that cgroup controller"
        )),
    })
}

#[cfg(test)]
mod tests {
    use berth_supervisor::protocol::KernelLimits;

    use super::*;

    #[test]
    fn a_cpu_quota_may_be_rounded_up_to_a_percent_and_no_further() {
        let with = |milli_cpus| KernelLimits {
            milli_cpus: Some(milli_cpus),
            ..Default::default()
        };
        let holds = |found| {
            container(
                &Hello {
                    wanted: with(125),
                    limits: with(found),
                    ..Default::default()
                },
                false,
            )
            .is_ok()
        };
        assert_eq!([125, 130, 140].map(holds), [true, true, false]);
    }

    #[test]
    fn nproc_stands_in_for_the_pids_controller_only_where_it_was_asked_for() {
        let limits = KernelLimits {
            nproc: Some(64),
            ..Default::default()
        };
        let hello = |nproc| Hello {
            wanted: KernelLimits {
                pids: Some(64),
                nproc,
                ..Default::default()
            },
            limits,
            ..Default::default()
        };
        assert_eq!(container(&hello(Some(64)), false), Ok(()));
        assert_eq!(
            container(&hello(None), false).unwrap_err().reason,
            Reason::LimitUnenforceable
        );
    }

    #[test]
    fn a_pods_remedy_is_for_the_limit_that_does_not_hold() {
        let remedy = |wanted| {
            container(
                &Hello {
                    wanted,
                    ..Default::default()
                },
                true,
            )
            .unwrap_err()
            .remedy
            .unwrap()
        };
        assert!(
            remedy(KernelLimits {
                pids: Some(64),
                ..Default::default()
            })
            .contains("podPidsLimit")
        );
        assert!(
            remedy(KernelLimits {
                memory: Some(64),
                ..Default::default()
            })
            .contains("limits.memory")
        );
    }
}
