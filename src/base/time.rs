//! Points in time, and lengths of time as people type them.

use crate::error::hinted;
use anyhow::Result;
use std::fmt;
use std::str::FromStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

const DAY: u64 = 24 * 3600;
const CENTURY: Duration = Duration::from_secs(100 * 365 * DAY);

/// To the second, and written in RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(u64);

/// Such as `90s`, `1h30m` or `7d`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HumanDuration(pub Duration);

impl Timestamp {
    pub fn now() -> Self {
        Self(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs())
    }

    pub fn from_unix_seconds(seconds: u64) -> Self {
        Self(seconds)
    }

    /// Reads one from a file. TOML has a type for them, which serde sees as a table of one.
    pub fn setting<'de, D: serde::Deserializer<'de>>(input: D) -> Result<Option<Self>, D::Error> {
        let value: serde_json::Value = serde::Deserialize::deserialize(input)?;
        let text = value.as_object().and_then(|table| table.values().next()).unwrap_or(&value);
        serde::Deserialize::deserialize(text).map_err(serde::de::Error::custom)
    }

    /// At least that long from now.
    pub fn after(span: HumanDuration) -> Self {
        Self(Self::now().0 + span.0.min(CENTURY).as_secs() + 1)
    }

    /// Nothing, if it has passed.
    pub fn remaining(self) -> Duration {
        (UNIX_EPOCH + Duration::from_secs(self.0)).duration_since(SystemTime::now()).unwrap_or_default()
    }

    /// Nothing, if `earlier` is not.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_secs(self.0.saturating_sub(earlier.0))
    }

    pub fn before(span: HumanDuration) -> Self {
        Self(Self::now().0.saturating_sub(span.0.as_secs()))
    }

    pub fn has_passed(self) -> bool {
        self <= Self::now()
    }
}

impl FromStr for Timestamp {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let time = OffsetDateTime::parse(text.trim(), &Rfc3339)
            .map_err(|_| hinted(format!("`{}` is not a time", text.escape_debug()), "one like 2030-01-31T17:00:00Z"))?;
        // The upper bound is the last second that has a year of four digits in UTC.
        Ok(Self(time.unix_timestamp().clamp(0, 253_402_300_799) as u64))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(self.0)).fmt(f)
    }
}

impl FromStr for HumanDuration {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        // The parser takes `M` for months, which nobody means here.
        humantime::parse_duration(&text.trim().to_ascii_lowercase()).map(|length| Self(length.min(CENTURY))).map_err(
            |_| {
                hinted(
                    format!("`{}` is not a length of time", text.escape_debug()),
                    "a number and a unit, such as 90s, 10m or 1h30m",
                )
            },
        )
    }
}

impl fmt::Display for HumanDuration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // `humantime` would spell days out, and make months and years of them.
        let days = self.0.as_secs() / DAY;
        let rest = self.0 - Duration::from_secs(days * DAY);
        match days {
            0 => humantime::format_duration(rest).fmt(f),
            _ if rest.is_zero() => write!(f, "{days}d"),
            _ => write!(f, "{days}d {}", humantime::format_duration(rest)),
        }
    }
}

crate::serde_as_text!(Timestamp);
crate::serde_as_text!(HumanDuration);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_write_them() {
        assert_eq!(["1h30m", " 90M "].map(|text| text.parse::<HumanDuration>().unwrap().0.as_secs()), [5400; 2]);
        assert!(["", "10", "-1s", "soon"].iter().all(|text| text.parse::<HumanDuration>().is_err()));
        assert_eq!("2030-01-01T01:00:00.5+01:00".parse::<Timestamp>().unwrap().to_string(), "2030-01-01T00:00:00Z");
        assert!(!Timestamp::after(HumanDuration(Duration::MAX)).has_passed() && Timestamp::now().has_passed());
    }

    #[test]
    fn a_span_is_shown_in_days_at_most_and_parses_back() {
        for (typed, shown) in [
            ("0s", "0s"),
            ("90m", "1h 30m"),
            ("7days", "7d"),
            ("36h", "1d 12h"),
            ("30d", "30d"),
            ("2months 29days 2h 52m 48s", "90d"),
            ("400d 5ms", "400d 5ms"),
        ] {
            let span = typed.parse::<HumanDuration>().unwrap();
            assert_eq!((span.to_string().as_str(), shown.parse::<HumanDuration>().unwrap()), (shown, span));
        }
    }
}
