//! Requests that wait for a lock. They are set aside and tried again, so the file server itself never waits.

use super::host::Family;
use super::table::Lock;
use super::{Attempt, Locks, Target};
use crate::fuse::{InHeader, OutHeader, opcode};
use crate::server::Server;
use rustix::io::{Errno, Result};

/// Each waiting request keeps a place in the guest's queue of 1024.
const MAX_WAITS: usize = 256;

/// Names a request whose reply comes later.
pub type Ticket = u64;

struct Wait {
    ticket: Ticket,
    header: InHeader,
    target: Target,
    lock: Lock,
    /// Whether init has said once already that its thread has a signal.
    is_reported: bool,
}

#[derive(Default)]
pub struct Waits {
    pending: Vec<Wait>,
    replies: Vec<(Ticket, OutHeader)>,
    issued: Ticket,
    /// Set if the request in hand has been set aside.
    pub(in crate::server) deferred: Option<Ticket>,
}

impl Waits {
    fn end(&mut self, wait: &Wait, outcome: Result<()>) {
        self.replies.push((wait.ticket, OutHeader::new(wait.header.unique, outcome.map(|()| 0))));
    }
}

impl Locks {
    /// Whether the holder of the lock in the way is waiting, perhaps through others, for the one who asks.
    fn would_deadlock(&self, mut target: Target, asked: Lock) -> bool {
        let mut wanted = asked;
        for _ in 0..=self.waits.pending.len() {
            let Some(blocker) = self.files.get(&target).and_then(|file| file.table.conflict(&wanted)) else { break };
            if blocker.holder.owner == asked.holder.owner {
                return true;
            }
            let is_blockers =
                |wait: &&Wait| wait.target.1 == Family::Record && wait.lock.holder.owner == blocker.holder.owner;
            let Some(next) = self.waits.pending.iter().find(is_blockers) else { break };
            (target, wanted) = (next.target, next.lock);
        }
        false
    }

    pub(super) fn wait(&mut self, header: &InHeader, target: Target, lock: Lock) -> Result<()> {
        if target.1 == Family::Record && self.would_deadlock(target, lock) {
            return Err(Errno::DEADLK);
        }
        if self.waits.pending.len() >= MAX_WAITS {
            return Err(Errno::NOLCK);
        }
        self.waits.issued += 1;
        let ticket = self.waits.issued;
        self.waits.pending.push(Wait { ticket, header: *header, target, lock, is_reported: false });
        self.waits.deferred = Some(ticket);
        Ok(())
    }
}

impl Server {
    /// If the last request got no reply because it waits, the ticket that its reply will have.
    pub fn deferred(&self) -> Option<Ticket> {
        self.locks.waits.deferred
    }

    /// The replies to requests that have stopped waiting.
    pub fn take_late_replies(&mut self) -> Vec<(Ticket, OutHeader)> {
        std::mem::take(&mut self.locks.waits.replies)
    }

    /// To be called now and then while any request waits, since the host does not say when it drops a lock.
    pub fn retry_waits(&mut self) {
        for wait in std::mem::take(&mut self.locks.waits.pending) {
            match self.try_lock(wait.target, wait.lock) {
                Ok(Attempt::Granted) => self.locks.waits.end(&wait, Ok(())),
                Ok(Attempt::Taken) if wait.header.opcode == opcode::SETLK => {
                    self.locks.waits.end(&wait, Err(Errno::AGAIN));
                }
                Ok(Attempt::Taken | Attempt::TooEarly) => self.locks.waits.pending.push(wait),
                Err(error) => self.locks.waits.end(&wait, Err(error)),
            }
        }
    }

    /// For a guest whose programs are frozen. Each asks again when it is thawed.
    pub fn interrupt_waits(&mut self) {
        for wait in std::mem::take(&mut self.locks.waits.pending) {
            self.locks.waits.end(&wait, Err(Errno::INTR));
        }
    }

    /// Init says that this thread seems to have a signal. A wait that is ended with no signal pending gives its
    /// program a wrong error, and the first report may be from before the wait began. So only the second ends it.
    pub(in crate::server) fn report_signal(&mut self, thread: u32) {
        let waits = &mut self.locks.waits;
        let Some(index) = waits.pending.iter().position(|wait| wait.header.thread == thread) else { return };
        if std::mem::replace(&mut waits.pending[index].is_reported, true) {
            let wait = waits.pending.remove(index);
            waits.end(&wait, Err(Errno::INTR));
        }
    }
}
