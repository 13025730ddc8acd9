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

/// Each use with its start, and the time of the last sign of life.
type State = (Vec<(Use, Instant)>, Instant);

pub struct Activity(Mutex<State>);

/// It counts until it is dropped.
pub struct Using(Arc<Activity>, (Use, Instant));

impl Activity {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new((Vec::new(), Instant::now()))))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    pub fn touch(&self) {
        self.state().1 = Instant::now();
    }

    pub fn begin(self: &Arc<Self>, kind: Use) -> Using {
        let entry = (kind, Instant::now());
        self.state().0.push(entry);
        Using(self.clone(), entry)
    }

    pub fn uses(&self) -> Vec<Use> {
        self.state().0.iter().map(|(kind, _)| *kind).collect()
    }

    /// How many commands have a client.
    pub fn attached(&self) -> usize {
        self.uses().into_iter().filter(|kind| *kind != Use::Port).count()
    }

    /// Until every command has ended, or has run for `grace`.
    pub async fn wait_for_new_commands(&self, grace: Duration) {
        let is_new = |(kind, start): &(Use, Instant)| *kind == Use::Command && start.elapsed() < grace;
        while self.state().0.iter().any(is_new) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    pub fn idle_for(&self) -> Duration {
        let (uses, last) = &*self.state();
        if uses.is_empty() { last.elapsed() } else { Duration::ZERO }
    }
}

impl Drop for Using {
    fn drop(&mut self) {
        let (uses, last) = &mut *self.0.state();
        uses.iter().position(|entry| *entry == self.1).map(|at| uses.swap_remove(at));
        *last = Instant::now();
    }
}
