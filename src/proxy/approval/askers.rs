//! Who is there to answer, and so whether a request waits, and until when.

use super::ApprovalRequest;
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;
use tokio::time::Instant;

/// How long an open menu can keep a request waiting, unless the asking time is longer.
const MAX_HOLD: Duration = Duration::from_secs(300);
/// After the menu has closed, its answer may still be on the way.
const AFTER_HOLD: Duration = Duration::from_secs(3);
const MAX_WAIT: Duration = Duration::from_secs(24 * 3600);
const MAX_REMEMBERED: usize = 400;

#[derive(Default)]
pub(super) struct Askers {
    attached: BTreeMap<u64, Attached>,
    next_id: u64,
    /// The asking time of a detached run.
    detached_wait: Duration,
    hold_ended: Option<Instant>,
    /// A wait went unanswered, and nobody has pressed a key since.
    is_unattended: bool,
    /// Each of these has had its one wait.
    waited: VecDeque<ApprovalRequest>,
}

struct Attached {
    wait: Duration,
    is_holding: bool,
}

impl Askers {
    pub fn add(&mut self, wait: Duration) -> u64 {
        self.start_afresh();
        self.next_id += 1;
        self.attached.insert(self.next_id, Attached { wait, is_holding: false });
        self.next_id
    }

    pub fn remove(&mut self, id: u64) {
        self.attached.remove(&id);
    }

    pub fn set_detached_wait(&mut self, wait: Duration) {
        self.start_afresh();
        self.detached_wait = wait;
    }

    fn start_afresh(&mut self) {
        self.is_unattended = false;
        self.waited.clear();
    }

    pub fn set_holding(&mut self, id: u64, is_holding: bool) {
        if let Some(asker) = self.attached.get_mut(&id) {
            if asker.is_holding && !is_holding {
                self.hold_ended = Some(Instant::now());
            }
            asker.is_holding = is_holding;
        }
    }

    pub fn is_holding(&self) -> bool {
        self.attached.values().any(|asker| asker.is_holding)
    }

    pub fn mark_attended(&mut self) {
        self.is_unattended = false;
    }

    pub fn mark_waited(&mut self, wanted: &ApprovalRequest) {
        self.waited.push_back(wanted.clone());
        if self.waited.len() > MAX_REMEMBERED {
            self.waited.pop_front();
        }
    }

    /// Its wait ran out, or its clients gave up. With the menu open the user is there, so a retry may wait too.
    pub fn mark_unanswered(&mut self, wanted: &ApprovalRequest) {
        if !self.is_holding() {
            self.is_unattended = true;
            self.mark_waited(wanted);
        }
    }

    fn wait(&self) -> Duration {
        self.attached.values().map(|asker| asker.wait).fold(self.detached_wait, Duration::max).min(MAX_WAIT)
    }

    pub fn let_wait(&self, wanted: &ApprovalRequest) -> bool {
        !self.wait().is_zero() && !self.is_unattended && !self.waited.contains(wanted)
    }

    pub fn deadline(&self, began: Instant) -> Instant {
        let latest = began + MAX_HOLD;
        let held_until = match self.hold_ended {
            _ if self.is_holding() => latest,
            Some(ended) if ended >= began && !self.attached.is_empty() => latest.min(ended + AFTER_HOLD),
            _ => began,
        };
        held_until.max(began + self.wait())
    }
}
