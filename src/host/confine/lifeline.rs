//! Kills a confined child when its parent ends, where the kernel has no signal for that.
//!
//! Before it is confined, the child forks a watcher, which it can then neither signal nor trace. The watcher waits for
//! the end of two pipes, one held open by the parent and one by the child. It reads nothing.
#![allow(unsafe_code)]

use super::{Launch, Passed};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, FdFlags};
use rustix::process::{Pid, Signal, getpid, getppid, kill_process};
use serde::{Deserialize, Serialize};
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::OnceLock;

#[derive(Serialize, Deserialize)]
pub struct Lifeline {
    parent: Passed,
    /// The child's other descriptors. The watcher closes them, or it would hold their locks and hide their closing.
    others: Vec<RawFd>,
}

impl Lifeline {
    /// The parent's side. Nothing is passed to the child after this.
    pub fn attach(launch: &mut Launch) -> io::Result<Self> {
        static UNTIL_EXIT: OnceLock<(PipeReader, PipeWriter)> = OnceLock::new();
        let pipe = io::pipe()?;
        let (reader, _) = UNTIL_EXIT.get_or_init(|| pipe);
        let others = launch.descriptors.iter().map(AsRawFd::as_raw_fd).chain(0..=2).collect();
        Ok(Self { parent: launch.pass(reader.try_clone()?), others })
    }

    /// The child's side. It must have only one thread.
    pub fn watch(self) -> io::Result<()> {
        let parent: OwnedFd = self.parent.take();
        let (child, held) = io::pipe()?;
        // It must outlast an `exec` of QEMU.
        rustix::io::fcntl_setfd(&held, FdFlags::empty())?;
        let watched = getpid();
        // SAFETY: there is no other thread, and the copy only makes system calls until it exits.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()),
            0 => {
                drop(held);
                for &number in &self.others {
                    // SAFETY: this process never returns to the code that would use them.
                    unsafe { libc::close(number) };
                }
                kill_at_hang_up(watched, &parent, &child);
                // SAFETY: it ends the process, without running the child's exit handlers.
                unsafe { libc::_exit(0) }
            }
            _ => {
                let _open_until_exit = held.into_raw_fd();
                Ok(())
            }
        }
    }
}

/// A child that closes its pipe to be rid of the watcher is killed too. So is one that cannot be watched.
fn kill_at_hang_up(watched: Pid, parent: &OwnedFd, child: &PipeReader) {
    let mut pipes = [PollFd::new(parent, PollFlags::IN), PollFd::new(child, PollFlags::IN)];
    while poll(&mut pipes, None) == Err(Errno::INTR) {}
    // Once it has ended, the watcher has another parent, and the id may be a stranger's.
    if getppid() == Some(watched) {
        // It fails only if the child has just ended.
        let _ = kill_process(watched, Signal::KILL);
    }
}
