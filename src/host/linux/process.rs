//! This process and others, which need not be its children: what they use, and when they have ended.

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

pub const POLL: Duration = Duration::from_millis(2);
/// Linux reports CPU time in hundredths of a second, whatever its own tick.
const MILLIS_PER_TICK: u64 = 10;

/// A path to the file that `descriptor` has open, for the process that has it under this number.
///
/// It takes a reference to a file, or the bare number that a child will inherit.
pub fn descriptor_path(descriptor: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd())
}

/// The executable that this process runs, even if an upgrade has since replaced it on disk.
pub fn own_executable_file() -> io::Result<File> {
    File::open("/proc/self/exe")
}

/// Sets the name that `ps` lists. Call it on the main thread.
pub fn set_name(name: &CStr) {
    // It fails only for a bad pointer, or under a filter of system calls, and the name is only for show.
    let _ = rustix::thread::set_name(name);
}

/// Whether this process ignores `signal`, as it does SIGHUP under `nohup`.
pub fn ignores_signal(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    (1..=64).contains(&signal) && mask.unwrap_or(0) & (1 << (signal - 1)) != 0
}

/// The user and system time of all its threads. `None` once it is gone.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    // The name before it may hold spaces and brackets.
    let (_, fields) = stat.rsplit_once(") ")?;
    let user_and_system = fields.split(' ').skip(11).take(2);
    let ticks: u64 = user_and_system.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<_>>()?;
    Some(Duration::from_millis(ticks * MILLIS_PER_TICK))
}

/// Its share of what it has mapped, in bytes, apart from shared memory such as a guest's RAM. `None` once it is gone.
pub fn memory_used(pid: u32) -> Option<u64> {
    let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let kib = |name: &str| {
        rollup.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse::<u64>().ok())
    };
    Some(kib("Pss:")?.saturating_sub(kib("Pss_Shmem:")?) << 10)
}

/// Stands for exactly one process, and never for a later one that is given its id.
pub struct Handle(OwnedFd);

impl Handle {
    /// `pid` must still be that process's: it is, for a child that has not been waited for.
    pub fn open(pid: u32) -> io::Result<Self> {
        let pid = i32::try_from(pid).ok().and_then(Pid::from_raw).ok_or(io::ErrorKind::InvalidInput)?;
        Ok(Self(pidfd_open(pid, PidfdFlags::empty())?))
    }

    /// A process that has already ended is no error.
    pub fn kill(&self) -> io::Result<()> {
        match pidfd_send_signal(&self.0, Signal::KILL) {
            Ok(()) | Err(rustix::io::Errno::SRCH) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
}

/// A zombie has ended, once its last thread has: until then it still holds its memory and its files.
pub fn has_ended(pid: u32) -> bool {
    let Ok(status) = std::fs::read_to_string(format!("/proc/{pid}/status")) else { return true };
    status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n")
}

/// Those that the main thread of `pid` has started. None, on a kernel that does not list them.
pub fn children_of(pid: u32) -> Vec<u32> {
    let listed = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    listed.split_whitespace().filter_map(|child| child.parse().ok()).collect()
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
