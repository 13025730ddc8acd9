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

#[cfg(test)]
#[allow(clippy::disallowed_methods, reason = "the test runs itself again, as the parent and as the child")]
mod tests {
    use super::*;
    use crate::confine::{Role, child};
    use crate::process::{children_of, has_ended, wait_for_all, wait_until};
    use std::io::{BufRead, BufReader, Read};
    use std::os::unix::process::CommandExt;
    use std::process::{Child, Command, Stdio};
    use std::time::Duration;

    const STAGE: &str = "SBX_TEST_STAGE";
    const TIMEOUT: Duration = Duration::from_secs(120);

    fn again(test: &str, stage: &str) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args([test, "--nocapture"]).env(STAGE, stage).env(crate::portable::VARIABLE, "1");
        command
    }

    /// Starts a parent, whose child becomes another program as QEMU's does. Returns it with the child's and the watcher's ids.
    fn family(test: &str) -> (Child, u32, u32) {
        match std::env::var(STAGE).as_deref() {
            Ok("parent") => {
                let mut launch = Launch::new(Role::Qemu);
                let lifeline = Lifeline::attach(&mut launch).unwrap();
                let mut command = again(test, &serde_json::to_string(&lifeline).unwrap());
                child::tie(&mut command, &launch.descriptors);
                command.status().unwrap();
                // Only the test ends it.
                io::stdin().read_to_end(&mut Vec::new()).unwrap();
                std::process::exit(0);
            }
            Ok(lifeline) => {
                serde_json::from_str::<Lifeline>(lifeline).unwrap().watch().unwrap();
                panic!("{}", Command::new("sh").args(["-c", "echo; echo child $$; exec sleep 999"]).exec());
            }
            Err(_) => {}
        }
        let mut parent = again(test, "parent").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(parent.stdout.as_mut().unwrap()).lines();
        let child = lines.find_map(|line| line.unwrap().strip_prefix("child ")?.parse().ok()).unwrap();
        assert!(wait_until(TIMEOUT, || children_of(child).len() == 1));
        (parent, child, children_of(child)[0])
    }

    #[test]
    fn a_child_ends_when_its_parent_is_killed() {
        let (mut parent, child, watcher) = family("a_child_ends_when_its_parent_is_killed");
        assert!(!wait_for_all(&[child], Duration::from_millis(200)));
        parent.kill().and(parent.wait()).unwrap();
        assert!(wait_for_all(&[child, watcher], TIMEOUT));
    }

    #[test]
    fn the_watcher_ends_with_the_child() {
        let (mut parent, child, watcher) = family("the_watcher_ends_with_the_child");
        kill_process(Pid::from_raw(child as i32).unwrap(), Signal::KILL).unwrap();
        assert!(wait_for_all(&[watcher], TIMEOUT) && !has_ended(parent.id()));
        parent.kill().and(parent.wait()).unwrap();
    }
}
