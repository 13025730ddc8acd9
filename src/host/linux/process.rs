//! Processes, as `/proc` shows them.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::time::Duration;

/// Linux reports CPU time in hundredths of a second, whatever its own tick.
const MILLIS_PER_TICK: u64 = 10;

/// Sets the name that `ps` lists. Call it on the main thread.
pub fn set_name(name: &CStr) {
    // It fails only for a bad pointer, or under a filter of system calls, and the name is only for show.
    let _ = rustix::thread::set_name(name);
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

/// Marks every descriptor above standard error. It is safe to call between `fork` and `exec`.
pub fn close_descriptors_on_exec() {
    // SAFETY: these only set a flag on descriptors, open or not. Linux before 5.11 needs the loop.
    unsafe {
        if libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) != 0 {
            (3..4096).for_each(|number| _ = libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC));
        }
    }
}
