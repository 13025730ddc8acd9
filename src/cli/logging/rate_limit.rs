//! Limits how often each place in the source logs, so that a flood of one message cannot push the others out.

use sbx_base::sync::lock;
use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use tracing::callsite::Identifier;

const LINES_PER_WINDOW: u32 = 20;
const WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct RateLimit(Mutex<HashMap<Identifier, Window>>);

struct Window {
    start: Instant,
    logged: u32,
    skipped: u64,
}

impl RateLimit {
    /// `None` if the line is to be skipped. Otherwise, how many were skipped before it.
    pub fn admit(&self, callsite: Identifier, now: Instant) -> Option<u64> {
        let mut windows = lock(&self.0);
        windows.entry(callsite).or_insert(Window { start: now, logged: 0, skipped: 0 }).admit(now)
    }
}

impl Window {
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if now.duration_since(self.start) >= WINDOW {
            self.start = now;
            self.logged = 0;
        }
        if self.logged == LINES_PER_WINDOW {
            self.skipped += 1;
            return None;
        }
        self.logged += 1;
        Some(std::mem::take(&mut self.skipped))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short_and_counted_in_the_next_window() {
        let start = Instant::now();
        let mut window = Window { start, logged: 0, skipped: 0 };
        assert_eq!((0..100).filter_map(|_| window.admit(start)).count(), 20);
        assert_eq!(window.admit(start + WINDOW), Some(80));
    }
}
