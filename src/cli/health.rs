//! `berth health` and `berth dashboard`

use anyhow::Result;
use berth_client::api::{ContainerHealth, Health, Link, PageRequest};
use berth_specs::human_size;
use clap::Args;

use super::{
    client::local_client,
    output::{self, columns},
};

#[derive(Args)]
pub struct HealthArgs {
    #[command(flatten)]
    form: output::Form,
}

fn of(used: impl std::fmt::Display, limit: Option<impl std::fmt::Display>) -> String {
    limit.map_or_else(|| used.to_string(), |limit| format!("{used} of {limit}"))
}

impl HealthArgs {
    pub async fn run(self) -> Result<()> {
        let health: Health = local_client()?.get("health").await?;
        self.form.print(&health, || describe(&health))
    }
}

fn describe(health: &Health) -> String {
    let row = |label: &str, value: String| vec![label.to_owned(), value];
    let mut host = vec![
        row(
            "CPU:",
            format!("{:.0}% of {} CPUs", health.cpu_busy * 100.0, health.cpus),
        ),
        row(
            "Memory:",
            of(
                human_size(health.memory_used),
                Some(human_size(health.memory)),
            ),
        ),
    ];
    host.extend(health.disks.iter().map(|disk| {
        let low = if disk.free < health.min_free_disk {
            ", below minFreeDisk"
        } else {
            ""
        };
        row(
            "Disk:",
            format!(
                "{} free of {} ({}){low}",
                human_size(disk.free),
                human_size(disk.size),
                disk.holds.join(", ")
            ),
        )
    }));
    let first: Vec<&str> = health
        .queue
        .iter()
        .take(10)
        .map(|waiter| waiter.name.as_str())
        .collect();
    let queue = if health.queued == 0 {
        "empty".into()
    } else {
        format!("{} waiting: {}", health.queued, first.join(", "))
    };
    host.extend([
        row("Slots:", of(health.running, Some(health.max_running))),
        row("Runs:", health.runs.to_string()),
        row("Queue:", queue),
    ]);

    let container = |ContainerHealth {
                         conversation,
                         container,
                         cpus,
                         memory,
                         pids,
                         limits,
                         ..
                     }: &ContainerHealth| {
        let memory = of(
            human_size(*memory),
            limits.memory.map(|limit| human_size(limit.0.0)),
        );
        vec![
            conversation.to_string(),
            of(format!("{cpus:.2}"), limits.cpus),
            memory,
            of(pids, limits.pids),
            container.clone(),
        ]
    };
    let heading = ["CONVERSATION", "CPUS", "MEMORY", "PIDS", "CONTAINER"]
        .map(String::from)
        .into();
    match &health.containers[..] {
        [] => columns(host),
        all => format!(
            "{}\n\n{}",
            columns(host),
            columns([heading].into_iter().chain(all.iter().map(container)))
        ),
    }
}

#[derive(Args)]
#[command(
    after_help = "The link signs in as the operator for 12 hours, or until the daemon restarts or the operator's tokens are revoked. From another machine, \
                        reach it with: ssh -L PORT:127.0.0.1:PORT HOST"
)]
pub struct Dashboard {
    /// The loopback port to serve the page on [default: a free one]
    #[arg(long)]
    port: Option<u16>,
}

impl Dashboard {
    pub async fn run(self) -> Result<()> {
        output::line(
            local_client()?
                .post::<Link>(
                    "dashboard",
                    &PageRequest {
                        port: self.port.unwrap_or(0),
                    },
                )
                .await?
                .url,
        )
    }
}
