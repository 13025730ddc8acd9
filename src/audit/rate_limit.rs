//! Sums up the records that a guest can cause for nothing, once they come in floods.

use crate::{Decision, Event, Kind};
use std::collections::BTreeMap;
use std::time::Instant;

/// Of one host, name or path, until that has been quiet for one summing.
const MAX_REPEATS: u32 = 20;
/// That a sum names. It counts the rest too.
const MAX_SUBJECTS: usize = 10;

struct Bucket {
    example: Event,
    allowance: f64,
    filled: Instant,
    /// How often each came, and whether it was summed lately.
    repeats: BTreeMap<String, (u32, bool)>,
    summed: u64,
    subjects: BTreeMap<String, u64>,
}

/// Each kind and decision has an allowance of its own, so that a flood of one hides nothing of another.
#[derive(Default)]
pub struct RateLimiter(BTreeMap<(Kind, Decision), Bucket>);

/// How many at once, and how many more each second.
fn allowance(event: &Event) -> Option<(f64, f64)> {
    match (event.kind, event.decision) {
        (_, Decision::Deny | Decision::Hold) | (Kind::Lookup | Kind::Alert, _) => Some((500.0, 0.2)),
        _ if event.is_guests_command() => Some((2000.0, 2.0)),
        (Kind::File, _) => Some((20_000.0, 5.0)),
        _ => None,
    }
}

impl Bucket {
    fn count(&mut self, subject: &str, count: u64) {
        self.summed = self.summed.saturating_add(count);
        let subject = &subject[..subject.floor_char_boundary(100)];
        if self.subjects.len() < MAX_SUBJECTS || self.subjects.contains_key(subject) {
            let so_far = self.subjects.entry(subject.into()).or_default();
            *so_far = so_far.saturating_add(count);
        }
    }
}

impl RateLimiter {
    fn bucket(&mut self, event: &Event, now: Instant) -> Option<&mut Bucket> {
        let (most, rate) = allowance(event)?;
        let bucket = self.0.entry((event.kind, event.decision)).or_insert_with(|| Bucket {
            example: event.summed(),
            allowance: most,
            filled: now,
            repeats: BTreeMap::new(),
            summed: 0,
            subjects: BTreeMap::new(),
        });
        bucket.allowance = most.min(bucket.allowance + rate * (now - bucket.filled).as_secs_f64());
        bucket.filled = now;
        Some(bucket)
    }

    /// Whether it gets a record of its own. If not, it has been counted.
    pub fn admits(&mut self, event: &Event, now: Instant) -> bool {
        let Some(bucket) = self.bucket(event, now) else { return true };
        let subject = event.subject();
        if bucket.allowance >= 1.0 {
            // One program's commands differ in their arguments, so they are no repeats.
            let is_repeat = !event.is_guests_command() && {
                let (count, was_summed) = bucket.repeats.entry(subject.into()).or_default();
                (*count, *was_summed) = (count.saturating_add(1), *count >= MAX_REPEATS);
                *was_summed
            };
            if !is_repeat {
                bucket.allowance -= 1.0;
                return true;
            }
        }
        bucket.count(subject, 1);
        false
    }

    /// Adds `count` like `event` to the next sum.
    pub fn count(&mut self, event: &Event, count: u64, now: Instant) {
        if let Some(bucket) = self.bucket(event, now) {
            bucket.count(event.subject(), count);
        }
    }

    pub fn sums(&mut self) -> Vec<Event> {
        let sum = |bucket: &mut Bucket| {
            bucket.repeats.retain(|_, (_, was_summed)| std::mem::take(was_summed));
            let count = std::mem::take(&mut bucket.summed);
            let subjects = std::mem::take(&mut bucket.subjects);
            (count > 0).then(|| bucket.example.clone().with("count", count).with("among", subjects))
        };
        self.0.values_mut().filter_map(sum).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    fn denied(host: &str) -> Event {
        Event::new(Kind::Connection, "connect").denied("no").with("host", host)
    }

    #[test]
    fn a_flood_is_counted_in_full_and_written_in_part() {
        let mut limiter = RateLimiter::default();
        let start = Instant::now();
        let mut written = 0;
        let mut counted = 0;
        for number in 0..100_000 {
            let now = start + Duration::from_millis(number);
            written += u64::from(limiter.admits(&denied(&format!("{number}.test")), now));
            if number % 10_000 == 9_999 {
                counted += serde_json::to_value(&limiter.sums()[0]).unwrap()["count"].as_u64().unwrap();
            }
        }
        assert!((500..=520).contains(&written) && written + counted == 100_000, "{written} {counted}");
        assert!(limiter.admits(&Event::new(Kind::Request, "sent").denied("no"), start + Duration::from_secs(100)));
    }

    #[test]
    fn one_host_that_is_tried_for_ever_hides_no_other() {
        let mut limiter = RateLimiter::default();
        let now = Instant::now();
        let round = |_| (0..1000).filter(|_| limiter.admits(&denied("a.test"), now)).count() + limiter.sums().len() - 1;
        assert_eq!((0..100).map(round).sum::<usize>(), 20);
        assert!(limiter.admits(&denied("b.test"), now));
    }

    #[test]
    fn a_guests_commands_are_bounded_and_the_hosts_are_not() {
        let mut limiter = RateLimiter::default();
        let now = Instant::now();
        let ran = Event::new(Kind::Command, "run").with("program", "cc").by_guest();
        assert_eq!((0..10_000).filter(|_| limiter.admits(&ran, now)).count(), 2000);
        assert!(limiter.admits(&Event::new(Kind::Command, "start"), now));
        limiter.count(&ran, 5, now);
        assert_eq!(serde_json::to_value(&limiter.sums()[0]).unwrap()["among"]["cc"], 8005);
    }

    #[test]
    fn an_allowed_request_is_never_summed() {
        let mut limiter = RateLimiter::default();
        let now = Instant::now();
        assert!((0..1000).all(|_| limiter.admits(&Event::new(Kind::Request, "sent").allowed_by("x"), now)));
    }
}
