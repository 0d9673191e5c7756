//! Where the loop gets its records from, and where its status, events and measures go.

use std::sync::Arc;

use berth_controllers::{Measure, Report};
use berth_specs::{Catalog, Event, Name, Timestamp};

use super::Store;
use crate::metrics::Metrics;

pub struct Reporter {
    pub store: Arc<Store>,
    pub metrics: Arc<Metrics>,
}

impl berth_controllers::Store for Reporter {
    fn catalog(&self) -> Catalog {
        self.store.catalog()
    }

    fn last_active(&self, conversation: &Name) -> Option<Timestamp> {
        self.store.history.last_active(conversation)
    }

    fn publish(&self, report: Report) {
        self.store.history.note_activity(&report);
        self.store.statuses.show_report(report);
    }

    fn record(&self, event: Event) {
        self.store.history.record(event);
    }

    fn measure(&self, measure: Measure) {
        self.metrics.take(measure);
    }
}
