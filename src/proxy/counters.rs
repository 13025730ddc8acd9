//! Counts what was allowed and blocked, for `sbx policy log`.

use crate::approval::ApprovalRequest;
use sbx_base::sync::lock;
use sbx_base::time::Timestamp;
use sbx_base::versioned_file::Format;
use sbx_net::Destination;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Mutex;
use tokio::sync::Notify;

/// Rows of each kind. Past it, new hosts are summed in one row, so a flood cannot fill the disk.
const MAX_ROWS: usize = 2000;
/// Past it, the one that was wanted longest ago leaves the queue.
const MAX_WAITING: usize = 200;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub host: String,
    pub port: u16,
    /// The rule that allowed it, or why it was blocked.
    pub reason: String,
    pub count: u64,
    pub first_seen: String,
    pub last_seen: String,
}

/// A refusal that the user has not answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    #[serde(flatten)]
    pub wanted: ApprovalRequest,
    pub count: u64,
    pub last_seen: Timestamp,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    pub waiting: Vec<Waiting>,
    pub allowed: Vec<Tally>,
    pub blocked: Vec<Tally>,
}

impl Format for Summary {
    const VERSION: u32 = 1;
}

type Rows = BTreeMap<(String, u16, String), Tally>;

#[derive(Default)]
pub struct Counters {
    allowed: Mutex<Rows>,
    blocked: Mutex<Rows>,
    waiting: Mutex<Vec<Waiting>>,
    changed: Notify,
}

impl From<Summary> for Counters {
    fn from(earlier: Summary) -> Self {
        let rows = |tallies: Vec<Tally>| {
            Mutex::new(tallies.into_iter().map(|row| ((row.host.clone(), row.port, row.reason.clone()), row)).collect())
        };
        Self {
            allowed: rows(earlier.allowed),
            blocked: rows(earlier.blocked),
            waiting: earlier.waiting.into(),
            changed: Notify::new(),
        }
    }
}

impl Counters {
    pub(crate) fn allow(&self, destination: &Destination, rule: &str) {
        self.count(&self.allowed, (destination.host.bare(), destination.port, rule.into()));
    }

    /// It was allowed, and did not get through.
    pub(crate) fn fail(&self, destination: &Destination, cause: &str) {
        self.allow(destination, &format!("failed: {}", &cause[..cause.floor_char_boundary(200)]));
    }

    /// For something allowed that is not a host.
    pub(crate) fn note(&self, what: &str, reason: &str) {
        self.count(&self.allowed, (what.into(), 0, reason.into()));
    }

    pub(crate) fn block(&self, host: String, port: u16, reason: String) {
        self.count(&self.blocked, (host, port, reason));
    }

    pub(crate) fn queue(&self, wanted: ApprovalRequest) {
        let mut waiting = lock(&self.waiting);
        let count = waiting.extract_if(.., |row| row.wanted == wanted).map(|row| row.count).sum::<u64>() + 1;
        self.changed.notify_one();
        waiting.push(Waiting { wanted, count, last_seen: Timestamp::now() });
        if waiting.len() > MAX_WAITING {
            waiting.remove(0);
        }
    }

    pub(crate) fn is_waiting(&self, wanted: &ApprovalRequest) -> bool {
        lock(&self.waiting).iter().any(|row| row.wanted == *wanted)
    }

    pub fn dismiss(&self, wanted: &ApprovalRequest) {
        lock(&self.waiting).retain(|row| row.wanted != *wanted);
        self.changed.notify_one();
    }

    fn count(&self, rows: &Mutex<Rows>, mut key: (String, u16, String)) {
        let now = Timestamp::now().to_string();
        let mut rows = lock(rows);
        if rows.len() >= MAX_ROWS && !rows.contains_key(&key) {
            key = ("(others)".into(), 0, format!("past the first {MAX_ROWS} rows"));
        }
        let row = rows.entry(key).or_insert_with_key(|(host, port, reason)| Tally {
            host: host.clone(),
            port: *port,
            reason: reason.clone(),
            count: 0,
            first_seen: now.clone(),
            last_seen: String::new(),
        });
        row.count += 1;
        row.last_seen = now;
        self.changed.notify_one();
    }

    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    pub fn summary(&self) -> Summary {
        let list = |rows: &Mutex<Rows>| lock(rows).values().cloned().collect();
        Summary { allowed: list(&self.allowed), blocked: list(&self.blocked), waiting: lock(&self.waiting).clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_hosts_is_counted_in_bounded_space() {
        let log = Counters::default();
        for n in 0..3 * MAX_ROWS {
            log.block(format!("{n}.test"), 1, "no".into());
        }
        let blocked = log.summary().blocked;
        assert_eq!(
            (blocked.len(), blocked.iter().map(|row| row.count).sum::<u64>()),
            (MAX_ROWS + 1, 3 * MAX_ROWS as u64)
        );
    }
}
