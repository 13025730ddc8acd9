//! Notices what looks like an attempt to get data out, or at the cloud's own keys. It stops nothing.

use crate::{Event, Kind};
use sbx_base::size::Size;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

const MANY_NAMES: usize = 100;
const WINDOW: Duration = Duration::from_secs(60);
/// Of each action in one run.
const MAX_ALERTS: usize = 20;
const MAX_HOSTS: usize = 4096;

#[derive(Default)]
pub struct Alerts {
    names: HashSet<String>,
    names_since: Option<Instant>,
    uploads: HashMap<String, u64>,
    /// In this run.
    raised: Vec<Alert>,
}

struct Alert {
    action: &'static str,
    host: String,
    message: String,
}

/// In bits for each character.
fn entropy(text: &str) -> f64 {
    let mut counts = [0u32; 256];
    for byte in text.bytes() {
        counts[usize::from(byte)] += 1;
    }
    let shares = counts.into_iter().filter(|count| *count > 0).map(|count| f64::from(count) / text.len() as f64);
    shares.map(|share| -share * share.log2()).sum()
}

/// Words that are run together have as much entropy as a short code, but no digits among their letters.
fn may_carry_data(name: &str) -> bool {
    let is_code = |part: &str| {
        let has_digits = part.contains(|c: char| c.is_ascii_digit());
        let entropy = entropy(part);
        (part.len() >= 20 && has_digits && entropy >= 2.8) || (part.len() >= 28 && entropy >= 3.9)
    };
    name.len() > 120 || name.split(['.', '-', '_']).any(is_code)
}

impl Alerts {
    /// Each is raised once in a run.
    pub fn raise(&mut self, action: &'static str, host: &str, message: String) -> Option<Event> {
        let alike = Vec::from_iter(self.raised.iter().filter(|alert| alert.action == action));
        if alike.len() >= MAX_ALERTS || alike.iter().any(|alert| alert.host == host) {
            return None;
        }
        let event = Event::new(Kind::Alert, action).with("host", Some(host).filter(|host| !host.is_empty()));
        let event = event.with("message", message);
        self.raised.push(Alert {
            action,
            host: host.into(),
            message: event.text("message").unwrap_or_default().into(),
        });
        Some(event)
    }

    /// For a name that no rule spells out.
    pub fn named(&mut self, name: &str, now: Instant) -> Vec<Event> {
        if self.names_since.is_none_or(|since| now - since > WINDOW) {
            (self.names, self.names_since) = (HashSet::new(), Some(now));
        }
        if self.names.len() < MANY_NAMES {
            self.names.insert(name.into());
        }
        let mut events = Vec::new();
        if self.names.len() >= MANY_NAMES {
            let message = format!("many look-ups: {MANY_NAMES} names that no rule names, within a minute");
            events.extend(self.raise("many_lookups", "", message));
        }
        if may_carry_data(name) {
            let message = format!("a high-entropy look-up, which may carry data: {name}");
            events.extend(self.raise("high_entropy_lookup", name, message));
        }
        events
    }

    pub fn uploaded(&mut self, host: &str, bytes: u64, large: Size) -> Option<Event> {
        let host = if self.uploads.len() < MAX_HOSTS || self.uploads.contains_key(host) { host } else { "other hosts" };
        let total = self.uploads.entry(host.into()).or_default();
        *total += bytes;
        if *total <= large.0 {
            return None;
        }
        self.raise("large_upload", host, format!("a large upload: over {large} to {host}"))
    }

    /// The first of each action, and how many more there are.
    pub fn messages(&self) -> Vec<String> {
        let mut actions = Vec::from_iter(self.raised.iter().map(|alert| alert.action));
        actions.sort_unstable();
        actions.dedup();
        let of =
            |action| self.raised.iter().filter(move |alert| alert.action == action).map(|alert| alert.message.clone());
        actions.into_iter().filter_map(|action| sbx_base::text::some_of(of(action), 1)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn encoded_data_stands_out_from_ordinary_names() {
        for name in [
            "nvxxezjaorugc3rameqhgzldojsxi.x.test",
            "736b2d616e742d6170693033.x.test",
            "9f86d081884c7d659a2feaa0c55ad015.a.x.test",
            "qwhzkxvbnrtplmjdsfgycuieoaqwzx.test",
            &"ab.".repeat(50),
        ] {
            assert!(may_carry_data(name), "{name}");
        }
        for name in [
            "release-assets.githubusercontent.com",
            "generativelanguage.googleapis.com",
            "ec2-203-0-113-25.eu-west-1.compute.amazonaws.com",
            "d1q6f0aelx0por.cloudfront.net",
            "internationalizationservices.test",
        ] {
            assert!(!may_carry_data(name), "{name}");
        }
    }

    #[test]
    fn many_names_count_only_within_a_minute_and_are_raised_once() {
        let mut alerts = Alerts::default();
        let start = Instant::now();
        let mut raised = |step: u64, from: u64| {
            let at = |number| start + Duration::from_millis(from + step * number);
            (0..500).map(|number| alerts.named(&format!("n{number}.test"), at(number)).len()).sum::<usize>()
        };
        assert_eq!([raised(1000, 0), raised(10, 1_000_000)], [0, 1]);
    }

    #[test]
    fn uploads_add_up_for_each_host() {
        let mut alerts = Alerts::default();
        let raised = ["a", "b", "a", "b", "a", "a"].map(|host| alerts.uploaded(host, 4, Size(10)).is_some());
        assert_eq!(raised, [false, false, false, false, true, false]);
        assert_eq!(alerts.messages(), ["a large upload: over 10B to a"]);
    }
}
