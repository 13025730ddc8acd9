//! Has the file server hold on the host whatever the guest's programs lock on a share.
//!
//! The kernel keeps those locks itself, since it alone knows of each close. Init is asked before each call, and has the
//! host's lock taken first. So the host's may outlast the guest's by a moment, but never begins later.

mod held;
mod procfs;

use crate::seccomp_notify::{Outcome, Trapped};
use crate::{lock, shares};
use held::{Held, LockedFile};
use rustix::fs::{self, FlockOperation};
use rustix::io::Errno;
use sbx_protocol::lock_table::{Family, Kind, Lock, Span};
use sbx_protocol::shares::Call as ServerCall;
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread::Thread;
use std::time::Duration;

/// The host does not say when it drops a lock.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);
/// After a call or a close, locks are reviewed this soon, and then ever less often.
const FIRST_REVIEW: Duration = Duration::from_millis(4);
const LAST_REVIEW: Duration = Duration::from_secs(2);
/// The kernel's own error for a call that a signal has cut short. It makes `EINTR` of it, or starts the call again.
const ERESTARTSYS: i32 = 512;

/// An `flock`, or an `fcntl` that is about a lock.
#[derive(Clone, Copy)]
pub struct Call {
    pub thread: u32,
    pub is_flock: bool,
    pub descriptor: RawFd,
    pub command: i32,
    pub address: u64,
}

impl Call {
    fn may_wait(&self) -> bool {
        if self.is_flock {
            self.command & libc::LOCK_NB == 0
        } else {
            [libc::F_SETLKW, libc::F_OFD_SETLKW].contains(&self.command)
        }
    }
}

struct State {
    held: Held,
    waiting: Vec<(Call, Trapped)>,
}

static STATE: Mutex<State> = Mutex::new(State { held: Held::new(), waiting: Vec::new() });
static HAS_ANY: AtomicBool = AtomicBool::new(false);
static HAS_NEWS: AtomicBool = AtomicBool::new(false);
static REVIEWER: OnceLock<Thread> = OnceLock::new();

/// For the thread that answers trapped calls. Its own are not trapped, and nor are those of a thread that it starts.
pub fn intercept(call: Call, trapped: Trapped) {
    if !procfs::is_file_on_share(call) {
        return trapped.respond(None);
    }
    REVIEWER.get_or_init(|| std::thread::spawn(review_forever).thread().clone());
    let mut state = lock(&STATE);
    HAS_ANY.store(true, Ordering::SeqCst);
    state.attempt(call, trapped);
    review_soon();
}

pub fn has_any() -> bool {
    HAS_ANY.load(Ordering::SeqCst)
}

pub fn review_soon() {
    if has_any() && !HAS_NEWS.swap(true, Ordering::SeqCst) {
        REVIEWER.get().into_iter().for_each(Thread::unpark);
    }
}

/// Has the host drop the locks that have ended with a close, or that were never granted.
pub fn review() {
    lock(&STATE).held.review();
}

fn review_forever() {
    let mut interval = FIRST_REVIEW;
    loop {
        if HAS_NEWS.load(Ordering::SeqCst) {
            std::thread::sleep(FIRST_REVIEW);
            HAS_NEWS.store(false, Ordering::SeqCst);
            interval = 2 * FIRST_REVIEW;
        }
        let mut state = lock(&STATE);
        state.held.review();
        for (call, trapped) in std::mem::take(&mut state.waiting) {
            if procfs::has_signal(call.thread) {
                trapped.respond(Some(Err(io::Error::from_raw_os_error(ERESTARTSYS))));
            } else {
                state.attempt(call, trapped);
            }
        }
        interval = (2 * interval).min(if state.waiting.is_empty() { LAST_REVIEW } else { RETRY_INTERVAL });
        HAS_ANY.store(!state.held.is_empty() || !state.waiting.is_empty(), Ordering::SeqCst);
        drop(state);
        if has_any() { std::thread::park_timeout(interval) } else { std::thread::park() }
    }
}

impl State {
    fn attempt(&mut self, call: Call, trapped: Trapped) {
        self.held.end_attempt(call.thread);
        let outcome =
            self.held.file_of(call).and_then(|file| if call.is_flock { flock(file, call) } else { fcntl(file, call) });
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && call.may_wait() => {
                self.waiting.push((call, trapped))
            }
            outcome => trapped.respond(outcome.unwrap_or_else(|error| Some(Err(error)))),
        }
    }
}

/// The lock belongs to an open file, so init can take it in the caller's place. The kernel goes first here, since to
/// try on the host for an exclusive lock gives up a shared one.
fn flock(file: &mut LockedFile, call: Call) -> io::Result<Outcome> {
    let (operation, kind) = match call.command & !libc::LOCK_NB {
        libc::LOCK_SH => (FlockOperation::NonBlockingLockShared, Some(Kind::Read)),
        libc::LOCK_EX => (FlockOperation::NonBlockingLockExclusive, Some(Kind::Write)),
        libc::LOCK_UN => (FlockOperation::Unlock, None),
        _ => return Ok(None),
    };
    let opened = procfs::borrow(call)?;
    fs::flock(&opened, operation)?;
    if let Some(kind) = kind
        && let Err(error) = file.raise(Family::Flock, Lock { owner: Lock::ANY_OWNER, span: Span::WHOLE, kind })
    {
        fs::flock(&opened, FlockOperation::Unlock)?;
        return Err(error);
    }
    if kind != Some(Kind::Write) {
        file.review(&procfs::all_locks()?)?;
    }
    Ok(Some(Ok(())))
}

fn fcntl(file: &mut LockedFile, call: Call) -> io::Result<Outcome> {
    let (kind, span) = procfs::read_request(call)?;
    let is_posix = [libc::F_SETLK, libc::F_SETLKW].contains(&call.command);
    if !is_posix && ![libc::F_OFD_SETLK, libc::F_OFD_SETLKW].contains(&call.command) {
        let asked = ServerCall::TestLock(file.node, span, kind.ok_or(Errno::INVAL)?);
        return Ok(shares::call(&asked)?.conflict.map(|(span, kind)| procfs::write_conflict(call, span, kind)));
    }
    let owner = if is_posix { procfs::process_of(call.thread)? } else { Lock::ANY_OWNER };
    // Neither an unlock nor this read lock can fail. An open file's locks have no owner here, and wait for a review.
    if is_posix && (kind.is_none() || (kind == Some(Kind::Read) && file.covers(owner, span))) {
        file.lower(owner, span, kind)?;
    }
    if let Some(kind) = kind {
        file.attempt(call, Lock { owner, span, kind })?;
    }
    Ok(None)
}
