//! Keeps the guest's sparse disk from taking the reserve of the host's.
//!
//! The guest is told how much it may still write, and fails its programs' writes past that, so nothing is lost.
//! Root in the guest can ignore it. So the disk is also watched, and a guest that goes on writing is stopped.

use super::Supervisor;
use super::shutdown::ShutdownKind;
use crate::model::limits::Limit;
use crate::model::sandbox::Sandbox;
use crate::model::{disk, usage};
use crate::removal;
use anyhow::{Context as _, Result};
use sbx_base::disk_reserve::Space;
use sbx_base::error::causes;
use sbx_base::progress::Silent;
use sbx_base::versioned_file::Format;
use sbx_host::process;
use sbx_host::sparse;
use sbx_protocol::Request;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use tokio::process::Child;
use tokio::time::sleep;

/// What each start may take of the reserve, so that a user can still get in to save their work or to clear up.
const GRACE: u64 = 64 << 20;
/// Bytes a second. The disk is looked at before a writer this fast could have used up the headroom.
const FASTEST_WRITER: f64 = (4u64 << 30) as f64;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(25);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);
/// The guest hears of a change of this size at once, and of a smaller one after [`LONGEST_INTERVAL`].
const NOTABLE_CHANGE: u64 = 8 << 20;
/// The disks in the trash go, to keep this much free above the reserve.
const WANTED_HEADROOM: u64 = 256 << 20;

pub struct ReserveGuard {
    disk: File,
    vm: process::Handle,
    allocated_at_start: u64,
    /// A resumed guest may still have the limit that it was saved with.
    has_resumed: bool,
    is_overrun: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    Continue,
    /// The guest gets to flush its disk.
    PowerOff,
    Kill,
}

/// How much of the reserve the disk has taken, since there was last free space above it.
struct Overdraft {
    allocated: u64,
    bytes: u64,
}

fn grace(space: Space) -> u64 {
    GRACE.min(space.reserve / 4)
}

/// What a disk that has `grown` since its start may still write.
fn allowance(space: Space, obtainable: u64, grown: u64) -> u64 {
    obtainable.max(grace(space).saturating_sub(grown).min(space.free / 2))
}

fn interval(space: Space) -> Duration {
    Duration::from_secs_f64(space.headroom() as f64 / FASTEST_WRITER).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
}

impl Overdraft {
    /// A guest that obeys may overdraw too, with its journal or with what it had yet to flush. Half of the reserve is for that.
    fn judge(&mut self, space: Space, allocated: u64) -> Verdict {
        let growth = allocated.saturating_sub(std::mem::replace(&mut self.allocated, allocated));
        self.bytes = (self.bytes + growth).min(space.reserve.saturating_sub(space.free));
        if growth == 0 || self.bytes <= 2 * grace(space) || space.free >= space.reserve / 2 {
            Verdict::Continue
        } else if space.free >= grace(space) {
            Verdict::PowerOff
        } else {
            Verdict::Kill
        }
    }
}

impl ReserveGuard {
    pub fn new(sandbox: &Sandbox, vm: &Child, has_resumed: bool) -> Result<Self> {
        let disk = File::open(sandbox.disk())?;
        let vm = process::Handle::open(vm.id().context("the VM has ended")?)?;
        Ok(Self { allocated_at_start: sparse::allocated(&disk)?, disk, vm, has_resumed, is_overrun: false.into() })
    }

    pub fn is_overrun(&self) -> bool {
        self.is_overrun.load(Relaxed)
    }

    fn allocated(&self) -> u64 {
        sparse::allocated(&self.disk).unwrap_or(self.allocated_at_start)
    }
}

impl Supervisor {
    /// The two loops are independent, since a guest need not respond.
    pub(super) async fn guard_disk_reserve(self: &Arc<Self>) {
        tokio::join!(self.send_allowance(), self.watch_disk());
    }

    async fn send_allowance(self: &Arc<Self>) {
        let disk_size = disk::size(&self.sandbox).0;
        let mut is_limited = self.reserve_guard.has_resumed;
        let mut told: Option<(Instant, u64)> = None;
        loop {
            let space = Space::of(&self.reserve_guard.disk);
            let is_stale = |(when, free): (Instant, u64)| {
                when.elapsed() >= LONGEST_INTERVAL || free.abs_diff(space.free) >= NOTABLE_CHANGE
            };
            if (is_limited || space.headroom() < disk_size) && told.is_none_or(is_stale) {
                let supervisor = self.clone();
                let obtainable = tokio::task::spawn_blocking(move || supervisor.reclaim_trash()).await;
                let obtainable = obtainable.unwrap_or_else(|panic| Err(panic.into())).unwrap_or_else(|error| {
                    tracing::warn!("cannot reclaim disk space from the trash: {}", causes(&error));
                    space.headroom()
                });
                let grown = self.reserve_guard.allocated().saturating_sub(self.reserve_guard.allocated_at_start);
                // A guest that does not take it is still watched.
                if let Err(error) = self.guest.ask(&Request::LimitDisk(allowance(space, obtainable, grown))).await {
                    tracing::warn!("cannot limit the guest's writes to its disk: {}", causes(&error));
                }
                is_limited = obtainable < disk_size;
                told = Some((Instant::now(), space.free));
            }
            sleep(interval(space).max(4 * SHORTEST_INTERVAL)).await;
        }
    }

    /// Drops trashed disks if space is short. Returns the headroom that there would be with none left.
    fn reclaim_trash(&self) -> Result<u64> {
        removal::ensure_free_space(&self.store, removal::obtainable_space(&self.store)?.min(WANTED_HEADROOM), &Silent)?;
        removal::obtainable_space(&self.store)
    }

    async fn watch_disk(&self) {
        let mut overdraft = Overdraft { allocated: self.reserve_guard.allocated_at_start, bytes: 0 };
        loop {
            let space = Space::of(&self.reserve_guard.disk);
            match overdraft.judge(space, self.reserve_guard.allocated()) {
                Verdict::Continue => {}
                Verdict::PowerOff => self.stop_for_reserve(),
                Verdict::Kill => {
                    if let Err(error) = self.reserve_guard.vm.kill() {
                        tracing::warn!("cannot kill the VM, which is filling the disk: {error}");
                    }
                    return self.stop_for_reserve();
                }
            }
            sleep(interval(space)).await;
        }
    }

    fn stop_for_reserve(&self) {
        if !self.reserve_guard.is_overrun.swap(true, Relaxed) {
            let mut usage = usage::load(&self.sandbox).unwrap_or_default();
            usage.reached.push(Limit::DiskReserveOverrun);
            tracing::warn!("stopping, since the guest goes on writing into the reserve of the host's disk");
            if let Err(error) = usage.save(&self.sandbox.usage_path()) {
                tracing::warn!("cannot record the overrun: {}", causes(&error));
            }
        }
        self.end(ShutdownKind::Graceful);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn space(free_mib: u64) -> Space {
        Space { free: free_mib * MIB, reserve: 2048 * MIB }
    }

    /// Each step is the host's free space and the size of the disk, in MiB.
    fn verdicts<const N: usize>(steps: [(u64, u64); N]) -> [Verdict; N] {
        let mut overdraft = Overdraft { allocated: 0, bytes: 0 };
        steps.map(|(free, allocated)| overdraft.judge(space(free), allocated * MIB))
    }

    #[test]
    fn a_guest_may_write_what_is_above_the_reserve() {
        assert_eq!(allowance(space(3000), 952 * MIB, 0), 952 * MIB);
        assert_eq!(allowance(space(2048), 0, 952 * MIB), 0);
    }

    #[test]
    fn a_guest_that_starts_below_the_reserve_may_write_a_little() {
        assert_eq!([0, 60, 70].map(|grown| allowance(space(500), 0, grown * MIB) / MIB), [64, 4, 0]);
        assert_eq!(allowance(space(20), 0, 0), 10 * MIB);
    }

    #[test]
    fn a_guest_that_writes_on_is_powered_off_and_then_killed() {
        let steps = [(2048, 1000), (1100, 1948), (1000, 2048), (50, 2998)];
        assert_eq!(verdicts(steps), [Verdict::Continue, Verdict::Continue, Verdict::PowerOff, Verdict::Kill]);
    }

    #[test]
    fn a_guest_is_not_stopped_when_something_else_fills_the_disk() {
        assert_eq!(verdicts([(9000, 5000), (100, 5000), (40, 5060), (0, 5060)]), [Verdict::Continue; 4]);
    }

    #[test]
    fn an_overdraft_is_forgiven_once_there_is_space_again() {
        assert_eq!(verdicts([(1100, 900), (5000, 900), (500, 910)]), [Verdict::Continue; 3]);
    }
}
