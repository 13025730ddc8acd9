//! The queue of approval requests, and the requests that are held until their answer.

use super::askers::Askers;
use super::{ApprovalRequest, Attempt, Extent, Waiting};
use sbx_base::sync::lock;
use sbx_base::time::Timestamp;
use sbx_policy::Policy;
use serde::{Deserialize, Serialize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

const MAX_QUEUED: usize = 200;
/// A full queue drops an entry only once nothing has wanted it for this long. Till then it takes no more.
const STALE: Duration = Duration::from_secs(600);
const MAX_HELD_QUESTIONS: usize = 16;
const MAX_HELD_REQUESTS: usize = 256;

pub struct Queue {
    state: Mutex<State>,
    /// A hold has ended, or its deadline has moved.
    holds_changed: watch::Sender<()>,
    announcements: watch::Sender<()>,
    pub(crate) entries_changed: Arc<Notify>,
}

#[derive(Default)]
struct State {
    /// In the order in which they were first wanted, so that no entry moves under the user's cursor.
    entries: Vec<Entry>,
    answered: Vec<Answered>,
    askers: Askers,
    is_closed: bool,
}

struct Entry {
    row: Waiting,
    /// The present askers have heard of it.
    is_announced: bool,
    hold: Option<Arc<Hold>>,
}

/// What the requests that wait for one answer share. Each has a reference to it, and so has their entry.
struct Hold {
    began: Instant,
    at_least: Duration,
    /// What the user is shown.
    attempt: Attempt,
    outcome: OnceLock<Outcome>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    /// The user has had their say, and the rules tell what it was.
    Answered,
    AllowedOnce(Extent),
    Unanswered,
}

/// When an approval request was last answered, or settled by a rule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Answered {
    /// See [`ApprovalRequest::subject`].
    pub subject: String,
    pub at: Timestamp,
}

pub(crate) struct Asked {
    /// The user has not heard of it yet.
    pub is_new: bool,
    pub wait: Option<Wait>,
}

impl Queue {
    pub(crate) fn restore(rows: Vec<Waiting>, answered: Vec<Answered>) -> Self {
        let entry = |row| Entry { row, is_announced: false, hold: None };
        Self {
            state: Mutex::new(State { entries: rows.into_iter().map(entry).collect(), answered, ..State::default() }),
            holds_changed: watch::Sender::new(()),
            announcements: watch::Sender::new(()),
            entries_changed: Arc::default(),
        }
    }

    /// Changes whenever there is something new to ask the user.
    pub fn subscribe(&self) -> watch::Receiver<()> {
        self.announcements.subscribe()
    }

    /// Whether any request is being held for an answer now.
    pub fn is_any_held(&self) -> bool {
        lock(&self.state).entries.iter().any(|entry| entry.hold.is_some())
    }

    /// Requests wait for up to `wait` while the result lives.
    pub fn attach(self: &Arc<Self>, wait: Duration) -> Asker {
        let id = self.change(|state| {
            state.forget_announcements();
            state.askers.add(wait)
        });
        Asker { queue: self.clone(), id }
    }

    /// Requests wait for up to `wait` with no client attached.
    pub fn set_detached_wait(&self, wait: Duration) {
        self.change(|state| {
            state.forget_announcements();
            state.askers.set_detached_wait(wait);
        });
    }

    /// Refuses what is held, and holds nothing more.
    pub fn close(&self) {
        self.change(|state| {
            state.is_closed = true;
            state.entries.iter_mut().for_each(|entry| entry.end_hold(Outcome::Unanswered));
        });
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut lock(&self.state));
        self.holds_changed.send_replace(());
        self.entries_changed.notify_one();
        result
    }

    /// Queues it, unless the queue is full. With no `at_least` it cannot wait; with more than zero it waits in any case.
    pub(crate) fn ask(
        self: &Arc<Self>,
        wanted: &ApprovalRequest,
        attempt: Attempt,
        at_least: Option<Duration>,
    ) -> Asked {
        let mut state = lock(&self.state);
        let Some(index) = state.position(wanted).or_else(|| state.push(wanted, &attempt)) else {
            return Asked { is_new: false, wait: None };
        };
        let at_least = at_least.filter(|at_least| state.may_hold(index, *at_least));
        let is_being_read = state.askers.is_holding();
        let entry = &mut state.entries[index];
        let begins_hold = at_least.is_some() && entry.hold.is_none();
        let says_more = entry.row.attempt == Attempt::Unknown && entry.hold.is_none();
        if !is_being_read && (begins_hold || says_more) {
            entry.row.attempt = attempt;
        }
        entry.row.count += 1;
        entry.row.last_seen = Timestamp::now();
        let wait = at_least.map(|at_least| {
            let attempt = entry.row.attempt.clone();
            let new = || Arc::new(Hold { began: Instant::now(), at_least, attempt, outcome: OnceLock::new() });
            Wait { queue: self.clone(), hold: entry.hold.get_or_insert_with(new).clone() }
        });
        let is_new = begins_hold || !entry.is_announced;
        entry.is_announced = true;
        if is_new {
            self.announcements.send_replace(());
        }
        self.entries_changed.notify_one();
        Asked { is_new, wait }
    }

    /// Takes it out of the queue. Returns whether a request was held for it.
    pub(crate) fn answer(&self, wanted: &ApprovalRequest, outcome: Outcome, is_allowed_once: bool) -> bool {
        self.change(|state| {
            state.askers.mark_attended();
            let was_held = state.position(wanted).is_some_and(|index| state.entries[index].hold.is_some());
            if was_held && !is_allowed_once {
                state.askers.mark_waited(wanted);
            }
            state.remove(|row| row.wanted == *wanted, outcome);
            was_held
        })
    }

    /// Takes it out of the queue, since it needs no answer any more.
    pub(crate) fn withdraw(&self, wanted: &ApprovalRequest) {
        self.change(|state| state.remove(|row| row.wanted == *wanted, Outcome::Answered));
    }

    /// Takes out what a rule now decides.
    pub(crate) fn settle(&self, policy: &Policy) {
        self.change(|state| state.remove(|row| !row.is_open(policy), Outcome::Answered));
    }

    /// `None` if it is not in the queue.
    pub(crate) fn attempt(&self, wanted: &ApprovalRequest) -> Option<Attempt> {
        let state = lock(&self.state);
        state.position(wanted).map(|index| state.entries[index].row.attempt.clone())
    }

    pub(crate) fn records(&self) -> (Vec<Waiting>, Vec<Answered>) {
        let state = lock(&self.state);
        let row = |entry: &Entry| Waiting { is_held: entry.hold.is_some(), ..entry.row.clone() };
        (state.entries.iter().map(row).collect(), state.answered.clone())
    }
}

impl State {
    fn position(&self, wanted: &ApprovalRequest) -> Option<usize> {
        self.entries.iter().position(|entry| entry.row.wanted == *wanted)
    }

    fn push(&mut self, wanted: &ApprovalRequest, attempt: &Attempt) -> Option<usize> {
        let now = Timestamp::now();
        if self.entries.len() >= MAX_QUEUED {
            let is_stale = |entry: &Entry| entry.hold.is_none() && now.since(entry.row.last_seen) > STALE;
            let stale = self.entries.iter().position(is_stale).filter(|_| !self.askers.is_holding())?;
            self.entries.remove(stale);
        }
        let row =
            Waiting { wanted: wanted.clone(), attempt: attempt.clone(), is_held: false, count: 0, last_seen: now };
        self.entries.push(Entry { row, is_announced: false, hold: None });
        Some(self.entries.len() - 1)
    }

    fn may_hold(&self, index: usize, at_least: Duration) -> bool {
        let holds = || self.entries.iter().filter_map(|entry| entry.hold.as_ref());
        let entry = &self.entries[index];
        let may_begin = || holds().count() < MAX_HELD_QUESTIONS && self.askers.let_wait(&entry.row.wanted);
        !self.is_closed
            && holds().map(|hold| Arc::strong_count(hold) - 1).sum::<usize>() < MAX_HELD_REQUESTS
            && (entry.hold.is_some() || !at_least.is_zero() || may_begin())
    }

    fn remove(&mut self, is_meant: impl Fn(&Waiting) -> bool, outcome: Outcome) {
        for mut entry in self.entries.extract_if(.., |entry| is_meant(&entry.row)) {
            entry.end_hold(outcome.clone());
            let subject = entry.row.wanted.subject();
            self.answered.retain(|earlier| earlier.subject != subject);
            self.answered.push(Answered { subject, at: Timestamp::now() });
        }
        self.answered.drain(..self.answered.len().saturating_sub(MAX_QUEUED));
    }

    fn end_unanswered(&mut self, hold: &Arc<Hold>) {
        let has_it = |entry: &&mut Entry| entry.hold.as_ref().is_some_and(|own| Arc::ptr_eq(own, hold));
        if let Some(entry) = self.entries.iter_mut().find(has_it) {
            entry.end_hold(Outcome::Unanswered);
            self.askers.mark_unanswered(&entry.row.wanted);
        }
    }

    fn forget_announcements(&mut self) {
        self.entries.iter_mut().for_each(|entry| entry.is_announced = false);
    }
}

impl Entry {
    fn end_hold(&mut self, outcome: Outcome) {
        if let Some(hold) = self.hold.take() {
            hold.outcome.get_or_init(|| outcome);
        }
    }
}

/// A client of the supervisor's that can put questions to the user.
pub struct Asker {
    queue: Arc<Queue>,
    id: u64,
}

impl Asker {
    pub fn key_pressed(&self) {
        lock(&self.queue.state).askers.mark_attended();
    }

    /// While this is set, the user is reading the queue: no wait runs out, and no entry changes or is dropped.
    pub fn hold(&self, is_holding: bool) {
        self.queue.change(|state| state.askers.set_holding(self.id, is_holding));
    }
}

impl Drop for Asker {
    fn drop(&mut self) {
        self.queue.change(|state| state.askers.remove(self.id));
    }
}

/// One request's wait for an answer.
pub(crate) struct Wait {
    queue: Arc<Queue>,
    hold: Arc<Hold>,
}

impl Wait {
    /// What the user is shown, which may be another request's.
    pub fn shown(&self) -> &Attempt {
        &self.hold.attempt
    }

    fn deadline(&self) -> Instant {
        lock(&self.queue.state).askers.deadline(self.hold.began).max(self.hold.began + self.hold.at_least)
    }

    /// `None` while it lasts.
    pub fn outcome(&self) -> Option<Outcome> {
        if self.hold.outcome.get().is_none() && Instant::now() >= self.deadline() {
            self.queue.change(|state| state.end_unanswered(&self.hold));
        }
        self.hold.outcome.get().cloned()
    }

    pub async fn end(&self) -> Outcome {
        let mut changes = self.queue.holds_changed.subscribe();
        loop {
            if let Some(outcome) = self.outcome() {
                return outcome;
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = tokio::time::sleep_until(self.deadline()) => {}
            }
        }
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        let is_last = Arc::strong_count(&self.hold) <= 2;
        if is_last && self.hold.outcome.get().is_none() {
            self.queue.change(|state| state.end_unanswered(&self.hold));
        }
    }
}
