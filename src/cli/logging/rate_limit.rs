//! Limits how often each place in the source logs, so that a flood of one message cannot push the others out.

use sbx_base::sync::lock;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tracing::callsite::Identifier;

const LINES_PER_WINDOW: usize = 20;
/// So that a client that retries one host leaves room for the lines about others.
const COPIES_PER_WINDOW: usize = 3;
const WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct RateLimit(Mutex<HashMap<Identifier, Window>>);

struct Window {
    start: Instant,
    logged: Vec<String>,
    skipped: u64,
}

impl RateLimit {
    /// `None` if the line is to be skipped. Otherwise, how many were skipped before it.
    pub fn admit(&self, callsite: Identifier, line: &str, now: Instant) -> Option<u64> {
        let mut windows = lock(&self.0);
        windows.entry(callsite).or_insert(Window { start: now, logged: Vec::new(), skipped: 0 }).admit(line, now)
    }

    pub fn unreported(&self) -> u64 {
        lock(&self.0).values().map(|window| window.skipped).sum()
    }
}

impl Window {
    fn admit(&mut self, line: &str, now: Instant) -> Option<u64> {
        if now.duration_since(self.start) >= WINDOW {
            self.start = now;
            self.logged.clear();
        }
        let copies = self.logged.iter().filter(|logged| *logged == line).count();
        if self.logged.len() == LINES_PER_WINDOW || copies == COPIES_PER_WINDOW {
            self.skipped += 1;
            return None;
        }
        self.logged.push(line.into());
        Some(std::mem::take(&mut self.skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short_and_counted_in_the_next_window() {
        let start = Instant::now();
        let mut window = Window { start, logged: Vec::new(), skipped: 0 };
        assert_eq!((0..100).filter_map(|number| window.admit(&number.to_string(), start)).count(), 20);
        assert_eq!(window.admit("0", start + WINDOW), Some(80));
    }

    #[test]
    fn a_repeated_line_leaves_room_for_another() {
        let start = Instant::now();
        let mut window = Window { start, logged: Vec::new(), skipped: 0 };
        assert_eq!((0..100).filter_map(|_| window.admit("refused a.test", start)).count(), 3);
        assert_eq!(window.admit("refused b.test", start), Some(97));
    }
}
