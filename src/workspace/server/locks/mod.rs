//! File locks that hold between the guest, the host and other sandboxes.
//!
//! The guest's programs are kept apart here, and the sum of their locks is held on the host's file.

pub mod databases;
mod host;
mod snapshot;
mod table;
#[cfg(test)]
mod tests;
mod waiting;

pub use snapshot::LocksSnapshot;
pub use waiting::Ticket;

use super::Server;
use super::nodes::NodeId;
use crate::fuse::translate::{lock_kind, lock_kind_to_wire};
use crate::fuse::{self, FileLock, InHeader, LockIn, opcode};
use host::{Family, HostLock};
use rustix::io::{Errno, Result};
use sbx_host::fs::Metadata;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use table::{Holder, Kind, Lock, Span, Table};
use waiting::Waits;

/// For one sandbox, counting each separate range. Past it, a lock fails with `ENOLCK`.
const MAX_LOCKS: usize = 10_000;

/// A file's locks of one family.
type Target = (NodeId, Family);

struct LockedFile {
    table: Table,
    host: HostLock,
}

#[derive(Default)]
pub struct Locks {
    files: BTreeMap<Target, LockedFile>,
    pub(super) waits: Waits,
}

enum Attempt {
    Granted,
    Taken,
    /// The guest's cache of the file is stale, and has yet to expire.
    TooEarly,
}

impl Locks {
    fn count(&self) -> usize {
        self.files.values().map(|file| file.table.0.len()).sum()
    }

    fn table(&self, target: Target) -> Table {
        self.files.get(&target).map(|file| file.table.clone()).unwrap_or_default()
    }

    fn check_room(&self, old: &Table, new: &Table) -> Result<()> {
        let added = new.0.len().saturating_sub(old.0.len());
        if added > 0 && self.count() + added > MAX_LOCKS { Err(Errno::NOLCK) } else { Ok(()) }
    }

    /// Leaves `target` with these of its locks.
    fn reduce(&mut self, target: Target, table: Table) -> Result<()> {
        if table.0.is_empty() {
            self.files.remove(&target);
        } else if let Some(file) = self.files.get_mut(&target) {
            file.host.release(&table)?;
            file.table = table;
        }
        Ok(())
    }
}

impl Server {
    fn parse_lock(&self, request: &LockIn) -> Result<(Target, Holder, Span, Option<Kind>)> {
        let FileLock { first, last, kind, pid } = request.lock;
        let node = self.handles.get(request.handle)?.node;
        let kind = lock_kind(kind)?.map(Kind::from);
        let holder = Holder { owner: request.owner, handle: request.handle, pid };
        if request.flags & fuse::LOCK_IS_FLOCK != 0 {
            return Ok(((node, Family::Flock), Holder { owner: request.handle, ..holder }, Span::WHOLE, kind));
        }
        if first > last || last >= Span::WHOLE.end {
            return Err(Errno::INVAL);
        }
        Ok(((node, Family::Record), holder, Span { start: first, end: last + 1 }, kind))
    }

    /// Describes a lock that is in the way. One from outside the guest has the process id 0.
    pub(super) fn test_lock(&self, request: &LockIn) -> Result<FileLock> {
        let ((node, _), holder, span, kind) = self.parse_lock(request)?;
        let wanted = Lock { holder, span, kind: kind.ok_or(Errno::INVAL)? };
        let locked = self.locks.files.get(&(node, Family::Record));
        let found = match locked.and_then(|file| file.table.conflict(&wanted)) {
            Some(lock) => Some((lock.span, lock.kind, lock.holder.pid)),
            None => {
                let file = locked.map_or(&self.handles.get(holder.handle)?.file, |locked| locked.host.file());
                host::conflict(file, span, wanted.kind)?.map(|(span, kind)| (span, kind, 0))
            }
        };
        Ok(match found {
            Some((span, kind, pid)) => {
                FileLock { first: span.start, last: span.end - 1, kind: lock_kind_to_wire(Some(kind.into())), pid }
            }
            None => FileLock { kind: lock_kind_to_wire(None), ..request.lock },
        })
    }

    /// Takes or drops a lock. If it has to wait, the reply is put off: see [`Self::deferred`].
    pub(super) fn set_lock(&mut self, header: &InHeader, request: &LockIn) -> Result<()> {
        let (target, holder, span, kind) = self.parse_lock(request)?;
        let Some(kind) = kind else {
            let old = self.locks.table(target);
            let new = old.without(holder.owner, span);
            self.locks.check_room(&old, &new)?;
            self.locks.reduce(target, new)?;
            self.retry_waits();
            return Ok(());
        };
        let lock = Lock { holder, span, kind };
        let may_block = header.opcode == opcode::SETLKW;
        let outcome = match self.try_lock(target, lock)? {
            Attempt::Granted => Ok(()),
            Attempt::Taken if !may_block => Err(Errno::AGAIN),
            Attempt::Taken | Attempt::TooEarly => self.locks.wait(header, target, lock),
        };
        // A lock that changes its kind may make room for another.
        self.retry_waits();
        outcome
    }

    fn try_lock(&mut self, target: Target, lock: Lock) -> Result<Attempt> {
        let (node, family) = target;
        let handle = self.handles.get(lock.holder.handle)?;
        if family == Family::Record && lock.kind == Kind::Write {
            if !handle.can_write {
                return Err(Errno::BADF);
            }
            // The guest would write to a copy, which no lock of the host's covers.
            if self.overlay.has_other_names(&Metadata::of(&handle.file)?) {
                return Err(Errno::NOLCK);
            }
        }
        let mut old = self.locks.table(target);
        // `flock` gives up a shared lock before it tries for an exclusive one, as the host's does.
        let is_upgrade = old.0.iter().any(|held| held.holder.owner == lock.holder.owner && held.kind < lock.kind);
        if family == Family::Flock && is_upgrade {
            old = old.without(lock.holder.owner, Span::WHOLE);
            self.locks.reduce(target, old.clone())?;
        }
        if old.conflict(&lock).is_some() {
            return Ok(Attempt::Taken);
        }
        let new = old.with(lock);
        self.locks.check_room(&old, &new)?;

        let file = match self.locks.files.entry(target) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let host = HostLock::new(family, handle, &self.tree.paths(node))?;
                entry.insert(LockedFile { table: Table::default(), host })
            }
        };
        let attempt = file.host.acquire(&new, handle).and_then(|has_gained| {
            let cached = &mut self.tree.nodes.get_mut(node)?.cached;
            cached.stop_caching();
            if has_gained {
                if cached.is_stale(&Metadata::of(&handle.file)?) {
                    return Ok(Attempt::TooEarly);
                }
                cached.note_lock();
            }
            Ok(Attempt::Granted)
        });
        if matches!(attempt, Ok(Attempt::Granted)) {
            file.table = new;
        } else {
            self.locks.reduce(target, old)?;
        }
        attempt.or_else(|error| if error == Errno::AGAIN { Ok(Attempt::Taken) } else { Err(error) })
    }

    fn drop_locks(&mut self, target: Target, is_dropped: impl Fn(&Holder) -> bool) -> Result<()> {
        let Some(file) = self.locks.files.get(&target) else { return Ok(()) };
        let kept = Table(file.table.0.iter().filter(|lock| !is_dropped(&lock.holder)).copied().collect());
        self.locks.reduce(target, kept)?;
        self.retry_waits();
        Ok(())
    }

    /// A process has closed a descriptor, which ends all its POSIX locks on that file.
    pub(super) fn unlock_owner(&mut self, node: NodeId, owner: u64) -> Result<()> {
        self.drop_locks((node, Family::Record), |holder| holder.owner == owner)
    }

    /// The last descriptor of an open file has gone. The guest sends no other word of the locks that end with it.
    pub(super) fn unlock_handle(&mut self, node: NodeId, handle: u64) -> Result<()> {
        self.drop_locks((node, Family::Record), |holder| holder.handle == handle)?;
        self.drop_locks((node, Family::Flock), |holder| holder.handle == handle)
    }

    pub(super) fn unlock_all(&mut self) {
        self.locks.files.clear();
        self.interrupt_waits();
    }
}
