//! Something that is found out by asking, and goes out of date.

use berth_specs::{Refusal, Timestamp};

#[derive(Clone, Debug, PartialEq)]
pub struct Seen<T> {
    pub asked: Timestamp,
    pub answered: Timestamp,
    pub result: Result<T, Refusal>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Probe<T> {
    latest: Option<Seen<T>>,
    /// Whether nothing is known to have changed since `latest` was asked for.
    valid: bool,
    /// When the open question was asked, and whether its answer will still be valid.
    asking: Option<(Timestamp, bool)>,
}

impl<T> Default for Probe<T> {
    fn default() -> Self {
        Self {
            latest: None,
            valid: false,
            asking: None,
        }
    }
}

impl<T> Probe<T> {
    pub fn answered(at: Timestamp, result: Result<T, Refusal>) -> Self {
        Self {
            latest: Some(Seen {
                asked: at,
                answered: at,
                result,
            }),
            valid: true,
            asking: None,
        }
    }

    /// The last answer, even if it is out of date.
    pub fn latest(&self) -> Option<&Seen<T>> {
        self.latest.as_ref()
    }

    pub fn refusal(&self) -> Option<&Refusal> {
        self.latest()?.result.as_ref().err()
    }

    /// The last answer, unless something has changed since.
    pub fn valid(&self) -> Option<&Seen<T>> {
        self.latest.as_ref().filter(|_| self.valid)
    }

    pub fn is_asking(&self) -> bool {
        self.asking.is_some()
    }

    pub fn invalidate(&mut self) {
        self.valid = false;
        self.asking = self.asking.map(|(asked, _)| (asked, false));
    }

    pub fn ask(&mut self, now: Timestamp) {
        self.asking = Some((now, true));
    }

    pub fn answer(&mut self, now: Timestamp, result: Result<T, Refusal>) {
        let (asked, valid) = self.asking.take().unwrap_or((now, false));
        (self.latest, self.valid) = (
            Some(Seen {
                asked,
                answered: now,
                result,
            }),
            valid,
        );
    }
}
