//! Durations and instants, as records spell them.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime},
};

use crate::{
    Lifted, Limit,
    scalar::{any_case, scalar},
};

/// A length of time, such as `90s` or `1 hour 30 minutes`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl Span {
    const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 3600);
    const UNITS: &str = "nanos|nsec|ns|usec|us|µs|millis|msec|ms|seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h|days?|d|weeks?|wks?|w|months?|years?|yrs?|y";
}

impl FromStr for Span {
    type Err = String;

    /// Letter case does not matter, so `M` is a minute and never humantime's month.
    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.parse::<f64>().is_ok_and(f64::is_finite) {
            return Err(format!(
                "`{text}` has no unit; did you mean `{text}m` or `{text}s`?"
            ));
        }
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(duration) if duration <= Self::LONGEST => Ok(Self(duration)),
            Ok(_) => Err(format!("`{text}` is more than ten years")),
            Err(_) => Err(format!(
                "`{text}` is not a duration, such as `90s`, `10m` or `1h 30m`"
            )),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

scalar!(Span, {
    "type": "string",
    "pattern": format!(r"^ *([0-9]+(\.[0-9]+)? *({}) *)+$", any_case(Span::UNITS)),
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Never {}

impl Lifted for Never {
    const WORD: &str = "never";
}

/// A duration, or `never`.
pub type Timeout = Limit<Span, Never>;

/// An instant, written in RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub SystemTime);

impl Timestamp {
    pub const EPOCH: Self = Self(SystemTime::UNIX_EPOCH);

    pub fn now() -> Self {
        Self(SystemTime::now())
    }

    /// How long after `earlier` this is; zero if it is not after it.
    pub fn since(self, earlier: Self) -> Duration {
        self.0.duration_since(earlier.0).unwrap_or_default()
    }
}

impl std::ops::Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration)
    }
}

impl FromStr for Timestamp {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        humantime::parse_rfc3339(text)
            .map(Self)
            .map_err(|error| format!("`{text}`: {error}"))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_rfc3339_millis(self.0).fmt(f)
    }
}

scalar!(Timestamp, { "type": "string", "format": "date-time" });
