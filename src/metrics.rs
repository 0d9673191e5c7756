//! Prometheus metrics. Only `disk_paused` names conversations, and only a few, so the number of series is bounded.

use std::sync::atomic::AtomicU64;

use berth_controllers::Measure;
use berth_specs::{Name, RunUsage};
use berth_specs::{Priority, Reason};
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::ConstGauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

type Label = [(&'static str, &'static str); 1];

pub struct Metrics {
    reconciles: Counter,
    evictions: Counter,
    refusals: Family<Label, Counter>,
    queue_waits: Family<Label, Histogram, fn() -> Histogram>,
    wakes: Histogram,
    run_cpu: Counter<f64, AtomicU64>,
    proxy_bytes: Counter,
}

/// How many paused conversations are named.
const MOST_NAMED: usize = 20;

/// From a millisecond to a quarter of an hour.
fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.5, 16))
}

impl Default for Metrics {
    fn default() -> Self {
        let (reconciles, evictions, refusals) = Default::default();
        let metrics = Self {
            reconciles,
            evictions,
            refusals,
            queue_waits: Family::new_with_constructor(seconds),
            wakes: seconds(),
            run_cpu: Counter::default(),
            proxy_bytes: Counter::default(),
        };
        // A series that starts at zero lets an alert see its first increase.
        for reason in Reason::ALL.iter() {
            let _ = metrics
                .refusals
                .get_or_create(&[("reason", reason.as_str())]);
        }
        for it in Priority::ALL.iter() {
            let _ = metrics
                .queue_waits
                .get_or_create(&[("priority", it.as_str())]);
        }
        metrics
    }
}

impl Metrics {
    pub fn count_run(&self, usage: RunUsage) {
        self.run_cpu.inc_by(usage.cpu_seconds);
        self.proxy_bytes.inc_by(usage.proxy_bytes);
    }

    pub fn take(&self, measure: Measure) {
        match measure {
            Measure::Reconciled => _ = self.reconciles.inc(),
            Measure::Evicted => _ = self.evictions.inc(),
            Measure::Refused(reason) => {
                _ = self
                    .refusals
                    .get_or_create(&[("reason", reason.as_str())])
                    .inc()
            }
            Measure::Waited(priority, time) => self
                .queue_waits
                .get_or_create(&[("priority", priority.as_str())])
                .observe(time.as_secs_f64()),
            Measure::Woke(time) => self.wakes.observe(time.as_secs_f64()),
        }
    }

    /// These and the `gauges`, each a name, its help and its value, in Prometheus' text format.
    pub fn render(&self, gauges: &[(&str, &str, u64)], paused: &[Name]) -> String {
        let mut registry = Registry::with_prefix("berth");
        registry.register(
            "reconciles",
            "Passes of the planner",
            self.reconciles.clone(),
        );
        registry.register(
            "evictions",
            "Idle containers that were stopped to free a slot",
            self.evictions.clone(),
        );
        registry.register("refusals", "Work that was refused", self.refusals.clone());
        registry.register(
            "queue_wait_seconds",
            "Time from asking for work to its admission",
            self.queue_waits.clone(),
        );
        registry.register(
            "wake_seconds",
            "Time to create and start a container",
            self.wakes.clone(),
        );
        registry.register(
            "run_cpu_seconds",
            "Processor time of the runs that have ended",
            self.run_cpu.clone(),
        );
        registry.register(
            "run_proxy_bytes",
            "What those runs have sent and received through the proxy",
            self.proxy_bytes.clone(),
        );
        let disk_paused = Family::<[(&str, String); 1], Gauge>::default();
        for name in paused.iter().take(MOST_NAMED) {
            disk_paused
                .get_or_create(&[("conversation", name.to_string())])
                .set(1);
        }
        registry.register(
            "disk_paused",
            "Conversations that are paused for taking too much disk",
            disk_paused,
        );
        for (name, help, value) in gauges.iter() {
            registry.register(*name, *help, ConstGauge::new(*value as i64));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry).ok();
        // The older format, which every scraper reads, names a counter in full in its header too.
        let in_full = |text: String, name| {
            text.replace(&format!(" berth_{name} "), &format!(" berth_{name}_total "))
        };
        [
            "reconciles",
            "evictions",
            "refusals",
            "run_cpu_seconds",
            "run_proxy_bytes",
        ]
        .into_iter()
        .fold(text, in_full)
        .replace("# EOF\n", "")
    }
}
