//! `berth top`

use anyhow::Result;
use berth_client::{
    api::{Consumer, Items, Total},
    path,
};
use berth_specs::{Span, human_size};
use clap::Args;

use super::{
    client::local_client,
    output::{self, columns},
};

#[derive(Args)]
pub struct Top {
    /// Show the totals of the runs that ended in this time, such as 7d. It counts in whole hours, up to 90 days
    #[arg(long, value_name = "DURATION")]
    since: Option<Span>,
    #[command(flatten)]
    form: output::Form,
}

impl Top {
    pub async fn run(self) -> Result<()> {
        let client = local_client()?;
        let Some(since) = self.since else {
            let live: Items<Consumer> = client.get("top").await?;
            return self.form.print(&live, || live_table(&live.items));
        };
        let route = path("top/totals", &[("since", Some(since.to_string()))]);
        let totals: Items<Total> = client.get(&route).await?;
        self.form.print(&totals, || totals_table(&totals.items))
    }
}

fn live_table(all: &[Consumer]) -> String {
    let heading = [
        "CONVERSATION",
        "RUNS",
        "CPUS",
        "MEMORY",
        "PIDS",
        "PROXY",
        "DISK",
    ];
    let mut rows = vec![heading.map(String::from).into()];
    for it in all {
        rows.push(vec![
            it.conversation.to_string(),
            it.runs.to_string(),
            format!("{:.2}", it.cpus),
            human_size(it.memory),
            it.pids.to_string(),
            format!("{}/s", human_size(it.proxy_rate)),
            it.disk.map_or("-".into(), human_size),
        ]);
    }
    columns(rows)
}

fn totals_table(all: &[Total]) -> String {
    let heading = ["CONVERSATION", "RUNS", "CPU TIME", "PEAK MEMORY", "PROXY"];
    let mut rows = vec![heading.map(String::from).into()];
    for it in all {
        rows.push(vec![
            it.conversation.to_string(),
            it.runs.to_string(),
            format!("{:.2}s", it.usage.cpu_seconds),
            human_size(it.usage.peak_memory),
            human_size(it.usage.proxy_bytes),
        ]);
    }
    columns(rows)
}
