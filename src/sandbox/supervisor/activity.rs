//! Who is using a sandbox, and when anyone last did.

use sbx_base::sync::lock;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Command,
    Job(u32),
    Port,
}

#[derive(Clone, Copy, PartialEq)]
struct Entry {
    kind: Use,
    started: Instant,
}

struct State {
    entries: Vec<Entry>,
    last_active: Instant,
}

pub struct Activity(Mutex<State>);

/// One use, which counts until this is dropped.
pub struct UseGuard {
    activity: Arc<Activity>,
    entry: Entry,
}

impl Activity {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State { entries: Vec::new(), last_active: Instant::now() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    pub fn touch(&self) {
        self.state().last_active = Instant::now();
    }

    pub fn begin(self: &Arc<Self>, kind: Use) -> UseGuard {
        let entry = Entry { kind, started: Instant::now() };
        self.state().entries.push(entry);
        UseGuard { activity: self.clone(), entry }
    }

    /// The numbers of the jobs that have a client.
    pub fn attached_jobs(&self) -> Vec<u32> {
        let job = |entry: &Entry| match entry.kind {
            Use::Job(number) => Some(number),
            Use::Command | Use::Port => None,
        };
        self.state().entries.iter().filter_map(job).collect()
    }

    /// How many commands have a client.
    pub fn attached(&self) -> usize {
        self.state().entries.iter().filter(|entry| entry.kind != Use::Port).count()
    }

    /// Until every command has ended, or has run for `grace`.
    pub async fn wait_for_new_commands(&self, grace: Duration) {
        let is_new = |entry: &Entry| entry.kind == Use::Command && entry.started.elapsed() < grace;
        while self.state().entries.iter().any(is_new) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    pub fn last_active(&self) -> Instant {
        self.state().last_active
    }

    pub fn idle_for(&self) -> Duration {
        let state = self.state();
        if state.entries.is_empty() { state.last_active.elapsed() } else { Duration::ZERO }
    }
}

impl Drop for UseGuard {
    fn drop(&mut self) {
        let mut state = self.activity.state();
        if let Some(at) = state.entries.iter().position(|entry| *entry == self.entry) {
            state.entries.swap_remove(at);
        }
        state.last_active = Instant::now();
    }
}
