//! This process and others, which need not be its children: what they use, and when they have ended.

pub use crate::os::process::{children_of, cpu_time, has_ended, memory_used};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

pub const POLL: Duration = Duration::from_millis(2);

/// A path to the file that `descriptor` has open, for the process that has it under this number.
///
/// It takes a reference to a file, or the bare number that a child will inherit. The portable path has no such thing.
pub fn descriptor_path(descriptor: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd())
}

/// Call it first thing in `main`. It notes which file is running, and sets the name that `ps` lists.
pub fn init(name: &CStr) {
    crate::executable::remember();
    crate::os::process::set_name(name);
}

/// The executable that this process runs, and never one that an upgrade has put in its place.
pub fn own_executable_file() -> io::Result<File> {
    File::open(crate::executable::path()?)
}

/// Whether this process ignores `signal`, as it does SIGHUP under `nohup`.
#[allow(unsafe_code)]
pub fn ignores_signal(signal: i32) -> bool {
    // SAFETY: the structure is plain numbers, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Stands for a child of this process, and never for a stranger that is later given its id.
pub struct Handle(Pid);

impl Handle {
    pub fn open(pid: u32) -> io::Result<Self> {
        Ok(Self(i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?))
    }

    /// A process that has already ended is no error. Call it on the thread that waits for the child, which keeps its
    /// id until then.
    pub fn kill(&self) -> io::Result<()> {
        match waitid(WaitId::Pid(self.0), WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT) {
            Ok(None) => Ok(kill_process(self.0, Signal::KILL)?),
            Ok(Some(_)) | Err(Errno::CHILD) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// False if `timeout` passes first.
pub fn wait_until(timeout: Duration, is_done: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !is_done() {
        if start.elapsed() > timeout {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

pub fn wait_for_all(pids: &[u32], timeout: Duration) -> bool {
    wait_until(timeout, || pids.iter().all(|&pid| has_ended(pid)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::process::ExitStatusExt;

    #[test]
    fn a_handle_kills_its_process_and_then_nothing() {
        let mut child = std::process::Command::new("sleep").arg("999").spawn().unwrap();
        let handle = Handle::open(child.id()).unwrap();
        handle.kill().unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
        handle.kill().unwrap();
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn a_descriptors_path_opens_its_file() {
        let file = crate::memory::file("test", b"content").unwrap();
        assert_eq!(std::fs::read(descriptor_path(&file)).unwrap(), b"content");
    }

    #[test]
    fn a_running_process_uses_cpu_time_and_memory() {
        let pid = std::process::id();
        while cpu_time(pid).unwrap().is_zero() {}
        assert!(memory_used(pid).unwrap() > 0);
    }

    #[test]
    fn ignored_signals_are_told_from_others() {
        // Rust's runtime ignores SIGPIPE, and no process can ignore SIGKILL.
        assert!(ignores_signal(libc::SIGPIPE) && !ignores_signal(libc::SIGKILL));
    }

    #[test]
    fn a_process_has_ended_once_it_is_a_zombie_and_not_before() {
        let mut child = std::process::Command::new("sleep").arg("999").spawn().unwrap();
        assert!(!has_ended(child.id()));
        child.kill().unwrap();
        assert!(wait_for_all(&[child.id()], Duration::from_secs(300)));
        child.wait().unwrap();
    }
}
