//! Keeps the guest's sparse disk from taking the reserve of the host's.
//!
//! The guest is told how much it may still write, and fails its programs' writes past that, so nothing is lost.
//! Root in the guest can ignore it. So the disk is also watched, and a guest that goes on writing is stopped.

use super::Supervisor;
use super::shutdown::Ending;
use crate::model::limits::Limit;
use crate::model::sandbox::Sandbox;
use crate::model::{disk, usage};
use crate::removal;
use anyhow::{Context as _, Result};
use sbx_base::disk_reserve::Space;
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

pub struct Room {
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

/// How much of the reserve the disk has taken, since there was last room above it.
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

impl Room {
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
    /// The two are apart, since a guest need not answer.
    pub(super) async fn keep_reserve(self: &Arc<Self>) {
        tokio::join!(self.tell_allowance(), self.watch_disk());
    }

    async fn tell_allowance(self: &Arc<Self>) {
        let disk_size = disk::size(&self.sandbox).0;
        let (mut is_limited, mut told) = (self.room.has_resumed, None::<(Instant, u64)>);
        loop {
            let space = Space::of(&self.room.disk);
            let is_stale = |(when, free): (Instant, u64)| {
                when.elapsed() >= LONGEST_INTERVAL || free.abs_diff(space.free) >= NOTABLE_CHANGE
            };
            if (is_limited || space.headroom() < disk_size) && told.is_none_or(is_stale) {
                let server = self.clone();
                let obtainable = tokio::task::spawn_blocking(move || server.reclaim_trash()).await;
                // The trash only adds to the room.
                let obtainable = obtainable.ok().and_then(Result::ok).unwrap_or(space.headroom());
                let grown = self.room.allocated().saturating_sub(self.room.allocated_at_start);
                // A guest that does not take it is still watched.
                let _ = self.guest.ask(&Request::LimitDisk(allowance(space, obtainable, grown))).await;
                (is_limited, told) = (obtainable < disk_size, Some((Instant::now(), space.free)));
            }
            sleep(interval(space).max(4 * SHORTEST_INTERVAL)).await;
        }
    }

    /// Drops trashed disks if space is short. Returns the room that there would be with none left.
    fn reclaim_trash(&self) -> Result<u64> {
        removal::make_room(&self.store, removal::obtainable_room(&self.store)?.min(WANTED_HEADROOM), &Silent)?;
        removal::obtainable_room(&self.store)
    }

    async fn watch_disk(&self) {
        let mut overdraft = Overdraft { allocated: self.room.allocated_at_start, bytes: 0 };
        loop {
            let space = Space::of(&self.room.disk);
            match overdraft.judge(space, self.room.allocated()) {
                Verdict::Continue => {}
                Verdict::PowerOff => self.stop_for_reserve(),
                Verdict::Kill => {
                    if let Err(error) = self.room.vm.kill() {
                        tracing::warn!("cannot kill the VM, which is filling the disk: {error}");
                    }
                    return self.stop_for_reserve();
                }
            }
            sleep(interval(space)).await;
        }
    }

    fn stop_for_reserve(&self) {
        if !self.room.is_overrun.swap(true, Relaxed) {
            let mut usage = usage::load(&self.sandbox).unwrap_or_default();
            usage.reached.push(Limit::DiskReserveOverrun);
            // The guest must be stopped even if this finds no room.
            let _ = usage.save(&self.sandbox.usage_path());
        }
        self.end(Ending::Graceful);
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
    fn an_overdraft_is_forgiven_once_there_is_room_again() {
        assert_eq!(verdicts([(1100, 900), (5000, 900), (500, 910)]), [Verdict::Continue; 3]);
    }
}
