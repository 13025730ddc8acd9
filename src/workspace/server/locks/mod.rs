//! Holds the sum of the guest's file locks on the host's files, against the host and other sandboxes.
//!
//! The guest's kernel keeps its own programs apart, and init tells the server of each lock before it is taken.

pub mod databases;
mod host;
mod snapshot;
#[cfg(test)]
mod tests;

pub use snapshot::LocksSnapshot;

use super::Server;
use super::nodes::NodeId;
use host::HostLock;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use sbx_protocol::lock_table::{Family, Kind, Lock, Span, Table};
use sbx_protocol::shares::LockTarget;
use std::collections::BTreeMap;

/// For one sandbox, counting each separate range. Past it, a lock fails with `ENOLCK`.
const MAX_LOCKS: usize = 10_000;

struct LockedFile {
    table: Table,
    host: HostLock,
}

#[derive(Default)]
pub struct Locks(BTreeMap<LockTarget, LockedFile>);

impl Locks {
    pub fn has_writable_file(&self, node: NodeId) -> bool {
        self.0.range((node, Family::Record)..=(node, Family::Flock)).any(|(_, file)| file.host.can_write())
    }

    fn table(&self, target: LockTarget) -> Table {
        self.0.get(&target).map(|file| file.table.clone()).unwrap_or_default()
    }

    fn check_room(&self, old: &Table, new: &Table) -> Result<()> {
        let added = new.0.len().saturating_sub(old.0.len());
        let count = || self.0.values().map(|file| file.table.0.len()).sum::<usize>();
        if added > 0 && count() + added > MAX_LOCKS { Err(Errno::NOLCK) } else { Ok(()) }
    }

    /// Leaves `target` with these of its locks.
    fn reduce(&mut self, target: LockTarget, table: Table) -> Result<()> {
        if table.0.is_empty() {
            self.0.remove(&target);
        } else if let Some(file) = self.0.get_mut(&target) {
            file.host.release(&table)?;
            file.table = table;
        }
        Ok(())
    }
}

fn check_span((_, family): LockTarget, span: Span) -> Result<()> {
    let is_valid = match family {
        Family::Record => span.start < span.end && span.end <= Span::WHOLE.end,
        Family::Flock => span == Span::WHOLE,
    };
    if is_valid { Ok(()) } else { Err(Errno::INVAL) }
}

impl Server {
    /// A record lock from outside the guest that is in the way.
    pub(super) fn test_lock(&mut self, node: NodeId, span: Span, kind: Kind) -> Result<Option<(Span, Kind)>> {
        let target = (node, Family::Record);
        check_span(target, span)?;
        match self.locks.0.get(&target) {
            Some(locked) => host::conflict(locked.host.file(), span, kind),
            None => host::conflict(self.reader(node)?, span, kind),
        }
    }

    /// `AGAIN` if someone else is in the way.
    pub(super) fn lock(&mut self, target: LockTarget, span: Span, kind: Kind) -> Result<()> {
        check_span(target, span)?;
        let (node, family) = target;
        let old = self.locks.table(target);
        let new = old.raised(Lock { owner: Lock::ANY_OWNER, span, kind });
        self.locks.check_room(&old, &new)?;
        // The guest would write to a copy, which no lock of the host's covers.
        if family == Family::Record && kind == Kind::Write && self.overlay.has_other_names(&self.find(node)?.metadata) {
            return Err(Errno::NOLCK);
        }
        match self.hold(target, new) {
            Ok(false) => Ok(()),
            Ok(true) => {
                // A lock may guard other files too.
                self.follow_host(None);
                self.recheck_recent();
                let metadata = self.find(node)?.metadata;
                self.refresh_for_lock(node, &metadata);
                Ok(())
            }
            // As on the host, an `flock` that cannot be made exclusive is lost.
            Err(error) => {
                self.locks.reduce(target, if family == Family::Flock { Table::default() } else { old }).and(Err(error))
            }
        }
    }

    /// Returns whether that is more than it held. After an error, the table of `target` is as it was, and is to be
    /// given to [`Locks::reduce`].
    fn hold(&mut self, target: LockTarget, table: Table) -> Result<bool> {
        let (node, family) = target;
        let found = self.find(node)?;
        if !found.kind().is_file() {
            return Err(Errno::INVAL);
        }
        let open_to_write = |server: &Self| {
            let open = |access| server.open_to_write(node, &found, access).ok();
            if found.read_only { None } else { open(OFlags::RDWR).or_else(|| open(OFlags::WRONLY)) }
        };
        let mut file = match self.locks.0.remove(&target) {
            Some(file) => file,
            None => {
                let opened = found.file.reopen(OFlags::RDONLY).or_else(|error| open_to_write(self).ok_or(error))?;
                LockedFile { table: Table::default(), host: HostLock::new(family, opened, &self.tree.paths(node))? }
            }
        };
        let outcome = file.host.acquire(&table, &|| open_to_write(self));
        if outcome.is_ok() {
            file.table = table;
        }
        self.locks.0.insert(target, file);
        outcome
    }

    pub(super) fn unlock(&mut self, target: LockTarget, span: Span, most: Option<Kind>) -> Result<()> {
        check_span(target, span)?;
        let old = self.locks.table(target);
        let new = old.lowered(Lock::ANY_OWNER, span, most);
        self.locks.check_room(&old, &new)?;
        self.locks.reduce(target, new)
    }
}
