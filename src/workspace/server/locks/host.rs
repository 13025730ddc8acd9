//! Holds, on the host, the sum of the guest's locks on one file. No call here waits.

use super::databases;
use super::table::{Coverage, Kind, Span, Table, differences};
use crate::server::handles::Handle;
use rustix::fs::{FlockOperation, OFlags};
use rustix::io::{Errno, Result};
use sbx_host::fs::{RangeLock, conflicting_range_lock, errno, reopen, set_range_lock};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::path::PathBuf;

/// Locks of one family never conflict with those of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    /// POSIX record locks and open file description locks.
    Record,
    Flock,
}

pub struct HostLock {
    family: Family,
    /// The locks belong to this open file description.
    file: File,
    can_write: bool,
    connection_lock: Option<Span>,
    exclusive: Option<Span>,
    held: Coverage,
}

/// A record lock of the host's, or of another sandbox's, that is in the way.
pub fn conflict(file: &File, span: Span, kind: Kind) -> Result<Option<(Span, Kind)>> {
    let found = conflicting_range_lock(file, RangeLock { bytes: span.start..span.end, kind: kind.into() })?;
    Ok(found.map(|lock| (Span { start: lock.bytes.start, end: lock.bytes.end }, lock.kind.into())))
}

/// Opened for reading and writing, if that is allowed.
fn widest(handle: &Handle) -> Option<File> {
    if rustix::fs::fcntl_getfl(&handle.file).ok()? & OFlags::RWMODE == OFlags::RDWR {
        return handle.file.try_clone().ok();
    }
    if handle.read_only { None } else { reopen(&handle.file, OFlags::RDWR).ok() }
}

impl HostLock {
    pub fn new(family: Family, handle: &Handle, paths: &[PathBuf]) -> Result<Self> {
        let widest = if family == Family::Record && handle.can_write { widest(handle) } else { None };
        let file = widest.map_or_else(|| handle.file.try_clone().map_err(errno), Ok)?;
        let connection_lock = paths.iter().find_map(|path| databases::connection_lock(path));
        Ok(Self { family, file, can_write: handle.can_write, connection_lock, exclusive: None, held: Coverage::new() })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    fn set(&self, span: Span, kind: Option<Kind>) -> Result<()> {
        let outcome = match (self.family, kind) {
            (Family::Record, _) => set_range_lock(&self.file, span.start..span.end, kind.map(Into::into)),
            (Family::Flock, Some(Kind::Read)) => rustix::fs::flock(&self.file, FlockOperation::NonBlockingLockShared),
            (Family::Flock, Some(Kind::Write)) => {
                rustix::fs::flock(&self.file, FlockOperation::NonBlockingLockExclusive)
            }
            (Family::Flock, None) => rustix::fs::flock(&self.file, FlockOperation::Unlock),
        };
        // POSIX allows either error for a lock that is taken.
        outcome.map_err(|error| if error == Errno::ACCESS { Errno::AGAIN } else { error })
    }

    /// All or nothing. Returns whether it holds anything that it did not before.
    fn hold(&mut self, wanted: Coverage) -> Result<bool> {
        let (gains, losses): (Vec<_>, Vec<_>) =
            differences(&self.held, &wanted).into_iter().partition(|(_, old, new)| new > old);
        for (done, (span, _, new)) in gains.iter().enumerate() {
            if let Err(error) = self.set(*span, *new) {
                gains[..done].iter().try_for_each(|(span, old, _)| self.set(*span, *old))?;
                return Err(error);
            }
        }
        losses.iter().try_for_each(|(span, _, new)| self.set(*span, *new))?;
        self.held = wanted;
        Ok(!gains.is_empty())
    }

    /// A write lock needs a file that is open for writing. The read locks are carried over with no gap.
    fn make_writable(&mut self, handle: &Handle) -> Result<()> {
        let own = || handle.file.try_clone().ok().filter(|_| handle.can_write);
        let Some(file) = widest(handle).or_else(own) else { return Ok(()) };
        let mut writable = Self { file, can_write: true, held: Coverage::new(), ..*self };
        writable.hold(self.held.clone())?;
        *self = writable;
        Ok(())
    }

    fn hold_records(&mut self, table: &Table, handle: &Handle) -> Result<bool> {
        let one_sided = self.connection_lock.or_else(|| databases::wal_locks(&self.file));
        let mut exclusive = one_sided.filter(|span| table.touches(*span));
        if !self.can_write && (exclusive.is_some() || table.0.iter().any(|lock| lock.kind == Kind::Write)) {
            self.make_writable(handle)?;
        }
        // A guest that can only read cannot keep the host out, but it can stay out itself.
        if let Some(span) = exclusive.take_if(|_| !self.can_write)
            && conflict(&self.file, span, Kind::Write)?.is_some()
        {
            return Err(Errno::AGAIN);
        }
        let has_gained = self.hold(table.coverage(exclusive))?;
        self.exclusive = exclusive;
        Ok(has_gained)
    }

    /// Takes what `table` needs, and returns whether that is more than it had. After an error, call [`Self::release`].
    pub fn acquire(&mut self, table: &Table, handle: &Handle) -> Result<bool> {
        if self.family == Family::Flock {
            return self.hold(table.coverage(None));
        }
        // Until the lock was ours, the host could still switch the database to WAL mode. So look again.
        if self.hold_records(table, handle)? { self.hold_records(table, handle).map(|_| true) } else { Ok(false) }
    }

    /// Gives up whatever `table` does not need.
    pub fn release(&mut self, table: &Table) -> Result<()> {
        self.hold(table.coverage(self.exclusive)).map(drop)
    }
}

impl Drop for HostLock {
    fn drop(&mut self) {
        // A handle may keep the description open. If this fails, the locks go when that is closed.
        let _ = self.hold(Coverage::new());
    }
}
