//! Makes each git commit on the guest's own disk durable before git reports it.
//!
//! Git moves a ref by renaming a lock file over it. No setting has it sync that rename, which ext4 keeps in memory for
//! up to five seconds. So init makes the rename itself, and flushes the disk before git goes on. The disk is mounted
//! with `nodelalloc`, so a rename never reaches it before the objects and files that were written earlier.

use crate::shares::is_on_share;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

/// The processes that have moved a ref, until the disk has been flushed after their exit.
static UNFLUSHED: Mutex<BTreeSet<u32>> = Mutex::new(BTreeSet::new());

fn unflushed() -> MutexGuard<'static, BTreeSet<u32>> {
    crate::lock(&UNFLUSHED)
}

/// Flushes the guest's own disk, and touches no share.
pub fn flush_disk() {
    if let Err(error) = File::open("/").and_then(|root| Ok(rustix::fs::syncfs(root)?)) {
        tracing::warn!("cannot flush the disk: {error}");
    }
}

/// Whether renaming `lock` moves a ref that may hold a new commit. A fetch moves tags and remote branches by the thousand.
pub fn is_ref_lock(lock: &Path) -> bool {
    if lock.extension().is_none_or(|extension| extension != "lock") {
        return false;
    }
    let names = Vec::from_iter(lock.iter());
    let is_loose_ref = names.windows(2).any(|pair| pair[0] == "refs" && pair[1] != "remotes" && pair[1] != "tags");
    is_loose_ref || lock.ends_with("HEAD.lock") || lock.ends_with("reftable/tables.list.lock")
}

/// Carries out a rename that process `pid` has asked for, if it moves a ref. `None` leaves the call to the kernel.
pub fn move_ref(pid: u32, lock: &Path, target: &Path) -> Option<()> {
    if !is_ref_lock(lock) || lock.with_extension("") != target || is_on_share(lock.parent()?) {
        return None;
    }
    // Init is root. Whoever made the lock file may also rename it.
    if lock.symlink_metadata().ok()?.uid() != fs::metadata(format!("/proc/{pid}")).ok()?.uid() {
        return None;
    }
    fs::rename(lock, target).ok()?;
    flush_disk();
    if let Err(error) = flush_after_exit(pid) {
        tracing::warn!("cannot watch process {pid}: {error}");
    }
    Some(())
}

/// Git has yet to write its index and drop its other locks. Were that lost, the next commit would find them in its way.
fn flush_after_exit(pid: u32) -> io::Result<()> {
    if unflushed().contains(&pid) {
        return Ok(());
    }
    // One of a program's later threads has no pidfd. The journal's own commit follows within five seconds.
    let Some(process) = Pid::from_raw(pid as i32).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok()) else {
        return Ok(());
    };
    // The thread cannot remove the entry before it is made.
    let mut waiting = unflushed();
    std::thread::Builder::new().spawn(move || {
        while poll(&mut [PollFd::new(&process, PollFlags::IN)], None) == Err(rustix::io::Errno::INTR) {}
        flush_disk();
        unflushed().remove(&pid);
    })?;
    waiting.insert(pid);
    Ok(())
}

/// Before the host hears that a command has ended: leaves no commit of that command half written.
pub async fn settle() {
    let is_pending = !unflushed().is_empty();
    if is_pending && let Err(error) = tokio::task::spawn_blocking(flush_disk).await {
        tracing::warn!("cannot flush the disk: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_lock_of_a_ref_that_holds_work_costs_a_flush() {
        let flushed = [
            "/a/.git/refs/heads/main.lock",
            "/a/.git/refs/heads/v1.2/refs/tags/x.lock",
            "/a/bare/refs/stash.lock",
            "/a/.git/worktrees/b/HEAD.lock",
            "/a/.git/reftable/tables.list.lock",
        ];
        for path in flushed {
            assert!(is_ref_lock(Path::new(path)), "{path}");
        }
        let others = [
            "/a/.git/index.lock",
            "/a/.git/refs/remotes/origin/b.lock",
            "/a/.git/refs/tags/v1.lock",
            "/a/refs/b",
            "/a/Cargo.lock",
        ];
        for path in others {
            assert!(!is_ref_lock(Path::new(path)), "{path}");
        }
    }
}
