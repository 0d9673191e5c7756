//! How the host is doing: for people, for Prometheus, and for whatever restarts the daemon.

use std::fs;

use axum::{Json, http::header, response::IntoResponse};
use berth_client::api::{Health, Waiter};
use berth_host::{blocking, files::storage_failed};
use berth_specs::Reason;
use berth_specs::Timestamp;
use berth_specs::{Kind, RuntimeStatus};
use tokio::time::sleep;

use super::top::{SAMPLE, sample_containers};
use super::{Result, State, error::ApiError};

/// The host's busy and total processor time, in ticks.
fn host_ticks() -> (f64, f64) {
    let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
    let ticks: Vec<f64> = stat
        .split_whitespace()
        .skip(1)
        .take(8)
        .filter_map(|ticks| ticks.parse().ok())
        .collect();
    let (total, idle): (f64, f64) = (ticks.iter().sum(), ticks.iter().skip(3).take(2).sum());
    (total - idle, total)
}

fn host_memory(field: &str) -> u64 {
    let info = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    info.lines()
        .find_map(|line| {
            line.strip_prefix(field)?
                .split_whitespace()
                .next()?
                .parse::<u64>()
                .ok()
        })
        .unwrap_or_default()
        << 10
}

pub async fn health(api: State) -> Json<Health> {
    api.controller.publish().await;
    let (report, catalog) = (api.store.statuses.report(), api.store.catalog());
    let before = host_ticks();
    let (containers, ()) = tokio::join!(sample_containers(&api, &report), sleep(SAMPLE));
    let (after, policy) = (host_ticks(), catalog.policy());
    let (cpus, memory) = (
        std::thread::available_parallelism().map_or(1, usize::from),
        host_memory("MemTotal:"),
    );
    let waiting = report.active.iter().flat_map(|(name, it)| {
        it.status
            .leases
            .iter()
            .filter_map(move |lease| Some((lease.queue_position?, name, lease)))
    });
    let mut queue: Vec<_> = waiting.collect();
    queue.sort_by_key(|(place, ..)| *place);
    Json(Health {
        cpus,
        cpu_busy: (after.0 - before.0) / (after.1 - before.1).max(1.0),
        memory,
        memory_used: memory.saturating_sub(host_memory("MemAvailable:")),
        disks: api.storage.provisioner.all_disks().await,
        min_free_disk: policy.min_free_disk.0,
        running: report.running,
        max_running: policy.max_running,
        runs: report.runs,
        queued: report.queued,
        queue: queue
            .into_iter()
            .map(|(_, conversation, lease)| Waiter {
                conversation: conversation.clone(),
                name: lease.name.clone(),
            })
            .collect(),
        containers,
        images: report
            .images
            .keys()
            .map(|reference| (reference.to_string(), report.image_status(reference)))
            .collect(),
    })
}

pub async fn metrics(api: State) -> impl IntoResponse {
    api.controller.publish().await;
    let (report, catalog) = (api.store.statuses.report(), api.store.catalog());
    let policy = catalog.policy();
    let count = |count: usize| count as u64;
    let mut disks = api.storage.provisioner.all_disks().await;
    disks.retain(|disk| disk.holds != [crate::data::disk::SHARED]);
    let mut gauges = vec![
        (
            "engine_up",
            "Whether the engine answers",
            u64::from(report.listed),
        ),
        (
            "slots_used",
            "Containers that hold a slot",
            count(report.running),
        ),
        (
            "slots",
            "The Runtime's maxRunning",
            count(policy.max_running),
        ),
        ("runs", "Runs that are going", count(report.runs)),
        (
            "queue_length",
            "Work that waits for a slot or a run permit",
            count(report.queued),
        ),
        (
            "conversations",
            "Conversations that are declared",
            count(catalog.count(Kind::Conversation)),
        ),
        (
            "images_not_ready",
            "Images in use that are missing or stale",
            count(report.images.values().filter(|it| it.is_err()).count()),
        ),
        (
            "specs_invalid",
            "Whether the watched folder cannot be applied",
            u64::from(api.store.statuses.is_failing(RuntimeStatus::SPECS_APPLIED)),
        ),
        (
            "disk_free_bytes",
            "Free space on the fullest disk that Berth uses",
            disks.iter().map(|it| it.free).min().unwrap_or_default(),
        ),
        (
            "disk_min_free_bytes",
            "The Runtime's minFreeDisk",
            policy.min_free_disk.0,
        ),
        (
            "backup_failing",
            "Whether the last scheduled backup has failed",
            u64::from(api.store.statuses.is_failing(RuntimeStatus::BACKED_UP)),
        ),
    ];
    if let Some(time) = api.store.statuses.last_backup() {
        gauges.push((
            "backup_age_seconds",
            "The age of the last whole backup to a repository",
            Timestamp::now().since(time).as_secs(),
        ));
    }
    (
        [(header::CONTENT_TYPE, "text/plain; version=0.0.4")],
        api.metrics.render(&gauges, &report.paused),
    )
}

/// The loop answers.
pub async fn live(api: State) -> &'static str {
    api.controller.publish().await;
    "ok\n"
}

/// Work would be taken: the state can be written, the engine answers, and what ran before a restart has been adopted.
pub async fn ready(api: State) -> Result<&'static str> {
    let folder = api.layout.state.clone();
    if let Err(error) = blocking(move || tempfile::tempfile_in(folder)).await {
        return Err(ApiError::new(
            503,
            Reason::StorageFailed.as_str(),
            storage_failed(error),
        ));
    }
    api.controller.publish().await;
    match api.store.statuses.report().engine {
        Some(Err(refusal)) => Err(refusal.into()),
        Some(Ok(())) if *api.recovered.borrow() => Ok("ok\n"),
        _ => Err(ApiError::new(
            503,
            "ServiceUnavailable",
            "the daemon is still starting",
        )),
    }
}
