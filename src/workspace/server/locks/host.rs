//! Holds, on the host, the sum of the guest's locks on one file. No call here waits.

use super::databases;
use rustix::fs::{FlockOperation, OFlags};
use rustix::io::{Errno, Result};
use sbx_host::fs::{LockKind, RangeLock, conflicting_range_lock, set_range_lock};
use sbx_protocol::lock_table::{Coverage, Family, Kind, Span, Table, differences};
use std::fs::File;
use std::path::PathBuf;

/// Opens the file anew for writing, if that is allowed.
type OpenToWrite<'a> = &'a dyn Fn() -> Option<File>;

pub struct HostLock {
    family: Family,
    /// The locks belong to this open file description.
    file: File,
    can_write: bool,
    connection_lock: Option<Span>,
    exclusive: Option<Span>,
    held: Coverage,
}

fn on_host(kind: Kind) -> LockKind {
    match kind {
        Kind::Read => LockKind::Read,
        Kind::Write => LockKind::Write,
    }
}

/// A record lock of the host's, or of another sandbox's, that is in the way.
pub fn conflict(file: &File, span: Span, kind: Kind) -> Result<Option<(Span, Kind)>> {
    let found = conflicting_range_lock(file, RangeLock { bytes: span.start..span.end, kind: on_host(kind) })?;
    let kind = |lock: &RangeLock| if lock.kind == LockKind::Read { Kind::Read } else { Kind::Write };
    Ok(found.map(|lock| (Span { start: lock.bytes.start, end: lock.bytes.end }, kind(&lock))))
}

impl HostLock {
    pub fn new(family: Family, file: File, paths: &[PathBuf]) -> Result<Self> {
        let can_write = rustix::fs::fcntl_getfl(&file)? & OFlags::RWMODE != OFlags::RDONLY;
        let connection_lock = paths.iter().find_map(|path| databases::connection_lock(path));
        Ok(Self { family, file, can_write, connection_lock, exclusive: None, held: Coverage::new() })
    }

    pub fn can_write(&self) -> bool {
        self.can_write
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    fn set(&self, span: Span, kind: Option<Kind>) -> Result<()> {
        let outcome = match (self.family, kind) {
            (Family::Record, _) => set_range_lock(&self.file, span.start..span.end, kind.map(on_host)),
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
    fn make_writable(&mut self, open: OpenToWrite<'_>) -> Result<()> {
        let Some(file) = open() else { return Ok(()) };
        let mut writable = Self { file, can_write: true, held: Coverage::new(), ..*self };
        writable.hold(self.held.clone())?;
        *self = writable;
        Ok(())
    }

    fn hold_records(&mut self, table: &Table, open: OpenToWrite<'_>) -> Result<bool> {
        let one_sided = self.connection_lock.or_else(|| databases::wal_locks(&self.file));
        let mut exclusive = one_sided.filter(|span| table.touches(*span));
        if !self.can_write && (exclusive.is_some() || table.0.iter().any(|lock| lock.kind == Kind::Write)) {
            self.make_writable(open)?;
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
    pub fn acquire(&mut self, table: &Table, open: OpenToWrite<'_>) -> Result<bool> {
        if self.family == Family::Flock {
            return match self.hold(table.coverage(None)) {
                // NFS makes a record lock of it.
                Err(Errno::BADF) if !self.can_write => {
                    self.hold(Coverage::new())?;
                    self.make_writable(open).and_then(|()| self.hold(table.coverage(None)))
                }
                outcome => outcome,
            };
        }
        // Until the lock was ours, the host could still switch the database to WAL mode. So look again.
        if self.hold_records(table, open)? { self.hold_records(table, open).map(|_| true) } else { Ok(false) }
    }

    /// Gives up whatever `table` does not need.
    pub fn release(&mut self, table: &Table) -> Result<()> {
        self.hold(table.coverage(self.exclusive)).map(drop)
    }
}

impl Drop for HostLock {
    /// To close the file is not enough where it is a duplicate of a pin or of a share's root.
    fn drop(&mut self) {
        if let Err(error) = self.hold(Coverage::new()) {
            tracing::warn!(%error, "cannot give up a lock");
        }
    }
}
