//! Counts what was allowed and blocked, for `sbx policy log`.

use crate::approval::{Answered, Queue, Waiting};
use sbx_base::sync::lock;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use sbx_net::Destination;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use tokio::sync::Notify;

/// Rows of each kind. Past it, new hosts are summed in one row, so a flood cannot fill the disk.
const MAX_ROWS: usize = 2000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub host: String,
    pub port: u16,
    /// The rule that allowed it, or why it was blocked.
    pub reason: String,
    #[serde(default, skip_serializing_if = "Cause::is_other")]
    pub cause: Cause,
    pub count: u64,
    pub first_seen: String,
    pub last_seen: String,
}

/// Why something was blocked, as far as that decides whether the user is told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    /// A rule, or the lack of one, which the user may have changed since.
    Rules,
    /// The same, for a request that a kit knows to be of no use.
    Noise,
    #[default]
    Other,
}

impl Cause {
    fn is_other(&self) -> bool {
        *self == Self::Other
    }
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub waiting: Vec<Waiting>,
    pub allowed: Vec<Tally>,
    pub blocked: Vec<Tally>,
    #[serde(default)]
    pub answered: Vec<Answered>,
    /// The services that responded to their key with 401, and have not taken it since.
    #[serde(default)]
    pub rejected_keys: BTreeSet<String>,
}

impl Format for Summary {
    const VERSION: u32 = 1;
}

type Rows = BTreeMap<(String, u16, String), Tally>;

pub struct Counters {
    allowed: Mutex<Rows>,
    blocked: Mutex<Rows>,
    rejected_keys: Mutex<BTreeSet<String>>,
    pub(crate) queue: Arc<Queue>,
    changed: Arc<Notify>,
}

impl Default for Counters {
    fn default() -> Self {
        Summary::default().into()
    }
}

impl From<Summary> for Counters {
    fn from(earlier: Summary) -> Self {
        let rows = |tallies: Vec<Tally>| {
            Mutex::new(tallies.into_iter().map(|row| ((row.host.clone(), row.port, row.reason.clone()), row)).collect())
        };
        let queue = Queue::restore(earlier.waiting, earlier.answered);
        Self {
            allowed: rows(earlier.allowed),
            blocked: rows(earlier.blocked),
            rejected_keys: earlier.rejected_keys.into(),
            changed: queue.entries_changed.clone(),
            queue: queue.into(),
        }
    }
}

impl Counters {
    pub(crate) fn allow(&self, destination: &Destination, rule: &str) {
        self.count(&self.allowed, (destination.host.bare(), destination.port, rule.into()), Cause::Other);
    }

    /// It was allowed, and did not get through.
    pub(crate) fn fail(&self, destination: &Destination, cause: &str) {
        self.allow(destination, &format!("failed: {}", &cause[..cause.floor_char_boundary(200)]));
    }

    /// For something allowed that is not a host.
    pub(crate) fn note(&self, what: &str, reason: &str) {
        self.count(&self.allowed, (what.into(), 0, reason.into()), Cause::Other);
    }

    pub(crate) fn block(&self, host: String, port: u16, reason: String, cause: Cause) {
        self.count(&self.blocked, (host, port, reason), cause);
    }

    /// Whether the service has taken its key, going by the last response that tells.
    pub(crate) fn note_key(&self, service: &str, is_rejected: bool) {
        let mut rejected = lock(&self.rejected_keys);
        let has_changed = if is_rejected { rejected.insert(service.into()) } else { rejected.remove(service) };
        if has_changed {
            self.changed.notify_one();
        }
    }

    /// A new run may bring new keys.
    pub fn forget_rejected_keys(&self) {
        lock(&self.rejected_keys).clear();
        self.changed.notify_one();
    }

    fn count(&self, rows: &Mutex<Rows>, mut key: (String, u16, String), cause: Cause) {
        let now = Timestamp::now().to_string();
        let mut rows = lock(rows);
        if rows.len() >= MAX_ROWS && !rows.contains_key(&key) {
            key = ("(others)".into(), 0, format!("past the first {MAX_ROWS} rows"));
        }
        let row = rows.entry(key).or_insert_with_key(|(host, port, reason)| Tally {
            host: host.clone(),
            port: *port,
            reason: reason.clone(),
            cause,
            count: 0,
            first_seen: now.clone(),
            last_seen: String::new(),
        });
        row.cause = cause;
        row.count += 1;
        row.last_seen = now;
        self.changed.notify_one();
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub fn summary(&self) -> Summary {
        let list = |rows: &Mutex<Rows>| lock(rows).values().cloned().collect();
        let (waiting, answered) = self.queue.records();
        let rejected_keys = lock(&self.rejected_keys).clone();
        Summary { allowed: list(&self.allowed), blocked: list(&self.blocked), waiting, answered, rejected_keys }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_hosts_is_counted_in_bounded_space() {
        let log = Counters::default();
        for n in 0..3 * MAX_ROWS {
            log.block(format!("{n}.test"), 1, "no".into(), Cause::Rules);
        }
        let blocked = log.summary().blocked;
        assert_eq!(
            (blocked.len(), blocked.iter().map(|row| row.count).sum::<u64>()),
            (MAX_ROWS + 1, 3 * MAX_ROWS as u64)
        );
    }
}
