//! What the host holds for the guest: all that is locked, and all that is about to be.

use super::{Call, procfs};
use crate::shares;
use rustix::fs::{self, AtFlags, StatxFlags};
use sbx_protocol::lock_table::{Family, Kind, Lock, Span, Table, differences};
use sbx_protocol::shares::{Call as ServerCall, NodeId};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;
use std::os::fd::OwnedFd;

pub struct Held(BTreeMap<NodeId, LockedFile>);

pub struct LockedFile {
    pub node: NodeId,
    /// It keeps the kernel from forgetting the node.
    file: OwnedFd,
    /// By family.
    tables: [Table; 2],
    attempts: Vec<Attempt>,
}

/// A call that was left to the kernel, which may not have made it yet, or may have it wait for another program.
struct Attempt {
    call: Call,
    lock: Lock,
    /// How much time its thread had spent outside the kernel at the first review.
    user_time: Option<u64>,
}

impl Held {
    pub const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn file_of(&mut self, call: Call) -> io::Result<&mut LockedFile> {
        let file = procfs::refer_to(call)?;
        let node = shares::node_of(&file)?;
        Ok(match self.0.entry(node) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                // Without that, a review still comes in the end.
                let _ = shares::watch_closes_of(&file, true);
                entry.insert(LockedFile { node, file, tables: Default::default(), attempts: Vec::new() })
            }
        })
    }

    /// A thread that makes a call has come to the end of its last.
    pub fn end_attempt(&mut self, thread: u32) {
        self.0.values_mut().for_each(|file| file.attempts.retain(|attempt| attempt.call.thread != thread));
    }

    pub fn review(&mut self) {
        if self.is_empty() {
            return;
        }
        // In this order, or a lock could be taken after the one look and its call end before the other.
        self.0.values_mut().for_each(|file| file.attempts.retain_mut(Attempt::may_be_under_way));
        let reviewed = procfs::all_locks().and_then(|all| self.0.values_mut().try_for_each(|file| file.review(&all)));
        if let Err(error) = reviewed {
            tracing::warn!("cannot have the host drop the locks that have ended: {error}");
        }
        self.0.retain(|_, file| {
            let is_locked = file.tables.iter().any(|table| !table.0.is_empty());
            if !is_locked {
                // A mark that stays only causes needless events.
                let _ = shares::watch_closes_of(&file.file, false);
            }
            is_locked
        });
    }
}

impl Attempt {
    fn may_be_under_way(&mut self) -> bool {
        // Of a thread that is running, the kernel does not say where.
        procfs::is_in_fcntl(self.call.thread).unwrap_or_else(|| {
            procfs::user_time(self.call.thread).is_some_and(|now| now < *self.user_time.get_or_insert(now) + 2)
        })
    }
}

impl LockedFile {
    pub fn covers(&self, owner: u32, span: Span) -> bool {
        self.tables[Family::Record as usize].covers(owner, span)
    }

    /// Has the host take a lock. Afterwards the guest's cache has nothing from before that.
    pub fn raise(&mut self, family: Family, lock: Lock) -> io::Result<()> {
        let answer = shares::call(&ServerCall::Lock((self.node, family), lock.span, lock.kind))?;
        let table = &mut self.tables[family as usize];
        *table = table.raised(lock);
        shares::sync_if(answer.has_more);
        Ok(())
    }

    /// The same for a record lock that the kernel is about to be asked for.
    pub fn attempt(&mut self, call: Call, lock: Lock) -> io::Result<()> {
        self.raise(Family::Record, lock)?;
        self.attempts.push(Attempt { call, lock, user_time: None });
        Ok(())
    }

    pub fn lower(&mut self, owner: u32, span: Span, most: Option<Kind>) -> io::Result<()> {
        let lowered = self.tables[Family::Record as usize].lowered(owner, span, most);
        // Another thread of that process may be about to lock some of it.
        self.reduce(Family::Record, self.with_attempts(lowered))
    }

    fn with_attempts(&self, table: Table) -> Table {
        self.attempts.iter().fold(table, |table, attempt| table.raised(attempt.lock))
    }

    /// `all` is what the kernel has, on every file.
    pub fn review(&mut self, all: &[procfs::FileLock]) -> io::Result<()> {
        let found = fs::statx(&self.file, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::INO)?;
        let file = (found.stx_dev_major, found.stx_dev_minor, found.stx_ino);
        let of =
            |family| Table(all.iter().filter(|it| (it.file, it.family) == (file, family)).map(|it| it.lock).collect());
        self.reduce(Family::Flock, of(Family::Flock))?;
        self.reduce(Family::Record, self.with_attempts(of(Family::Record)))
    }

    fn reduce(&mut self, family: Family, table: Table) -> io::Result<()> {
        let old = &mut self.tables[family as usize];
        for (span, was, now) in differences(&old.coverage(None), &table.coverage(None)) {
            if now < was {
                shares::call(&ServerCall::Unlock((self.node, family), span, now))?;
            }
        }
        *old = table;
        Ok(())
    }
}
