//! Who uses what.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use axum::Json;
use berth_client::api::{Consumer, ContainerHealth, Items, Total};
use berth_controllers::{ContainerName, Report};
use berth_specs::{ContainerStatus, Name, RunPhase, Span};
use berth_supervisor::protocol::Usage;
use futures_util::future::join_all;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::time::sleep;

use super::{Api, Result, State, extract::Query};

/// A rate is what changes between two looks this far apart.
pub const SAMPLE: Duration = Duration::from_millis(250);
const USAGE_TIMEOUT: Duration = Duration::from_secs(2);

async fn usage(api: &Api, container: &str) -> Option<(Usage, Instant)> {
    let link = api.links.link(&ContainerName(container.into()))?;
    Some((
        crate::links::usage(&link, USAGE_TIMEOUT).await?,
        Instant::now(),
    ))
}

/// What each container uses whose supervisor answers.
pub async fn sample_containers(api: &Api, report: &Report) -> Vec<ContainerHealth> {
    let sample = async |(conversation, container): (&Name, &ContainerStatus)| {
        let (before, then) = usage(api, &container.name).await?;
        sleep(SAMPLE).await;
        let (after, now) = usage(api, &container.name).await?;
        let proxy_bytes = after.proxy_bytes.saturating_sub(before.proxy_bytes);
        Some(ContainerHealth {
            conversation: conversation.clone(),
            container: container.name.clone(),
            cpus: after
                .cpu
                .saturating_sub(before.cpu)
                .div_duration_f64(now - then),
            memory: after.memory,
            pids: after.tasks,
            proxy_rate: (proxy_bytes as f64 / (now - then).as_secs_f64()) as u64,
            limits: container.limits,
        })
    };
    let samples = join_all(report.containers().into_iter().map(sample)).await;
    samples.into_iter().flatten().collect()
}

pub async fn live(api: State) -> Json<Items<Consumer>> {
    api.controller.publish().await;
    let report = api.store.statuses.report();
    let running = api
        .runs
        .live_where(|run| run.status.phase == RunPhase::Running);
    let mut consumers = BTreeMap::new();
    for container in sample_containers(&api, &report).await {
        let name = &container.conversation;
        let consumer = consumers.entry(name.clone()).or_insert_with(|| Consumer {
            conversation: name.clone(),
            runs: running
                .iter()
                .filter(|it| it.run().spec.conversation == *name)
                .count(),
            cpus: 0.0,
            memory: 0,
            pids: 0,
            proxy_rate: 0,
            disk: report.active.get(name).and_then(|it| it.status.disk_used),
        });
        consumer.cpus += container.cpus;
        consumer.memory += container.memory;
        consumer.pids += container.pids;
        consumer.proxy_rate += container.proxy_rate;
    }
    let mut items: Vec<Consumer> = consumers.into_values().collect();
    items.sort_by(|a, b| b.cpus.total_cmp(&a.cpus).then(b.memory.cmp(&a.memory)));
    Json(Items { items })
}

#[derive(Deserialize, JsonSchema)]
pub struct TotalsQuery {
    /// How far back to count, such as `7d`.
    since: Span,
}

pub async fn totals(api: State, Query(query): Query<TotalsQuery>) -> Result<Json<Items<Total>>> {
    let mut items = api.store.totals.since(query.since.0).await?;
    for total in &mut items {
        if let Some(kept) = api.store.kept.in_folder(&total.conversation) {
            total.conversation = kept.name.clone();
        }
    }
    Ok(Json(Items { items }))
}
