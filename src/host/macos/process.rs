//! Processes, as libproc shows them.
#![allow(unsafe_code)]

use libc::c_int;
use std::ffi::CStr;
use std::time::Duration;

const MAX_LISTED: usize = 2048;

unsafe extern "C" {
    /// Gives the numerator and the denominator of a tick's length in nanoseconds.
    fn mach_timebase_info(ratio: *mut [u32; 2]) -> c_int;
}

/// `ps` lists a process by the file that it was started from, which is already sbx's own.
pub fn set_name(_: &CStr) {}

fn usage(pid: u32) -> Option<libc::rusage_info_v0> {
    let pid = pid.try_into().ok()?;
    // SAFETY: the structure is plain numbers, and is the one that this flavour fills in.
    unsafe {
        let mut usage: libc::rusage_info_v0 = std::mem::zeroed();
        (libc::proc_pid_rusage(pid, libc::RUSAGE_INFO_V0, (&raw mut usage).cast()) == 0).then_some(usage)
    }
}

/// The user and system time of all its threads. `None` once it is gone.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    let ticks = usage(pid).map(|usage| usage.ri_user_time + usage.ri_system_time)?;
    let mut ratio = [0; 2];
    // SAFETY: it writes two 32-bit numbers.
    unsafe { mach_timebase_info(&raw mut ratio) };
    Duration::from_nanos(ticks).checked_mul(ratio[0])?.checked_div(ratio[1])
}

/// Its footprint in bytes, as Activity Monitor shows it. `None` once it is gone.
pub fn memory_used(pid: u32) -> Option<u64> {
    Some(usage(pid)?.ri_phys_footprint)
}

/// A zombie has ended.
pub fn has_ended(pid: u32) -> bool {
    const ZOMBIES_TOO: u64 = 1;
    let Ok(pid) = pid.try_into() else { return true };
    let size = size_of::<libc::proc_bsdshortinfo>() as c_int;
    // SAFETY: the structure is plain numbers, and the call writes at most `size` bytes.
    unsafe {
        let mut info: libc::proc_bsdshortinfo = std::mem::zeroed();
        let written = libc::proc_pidinfo(pid, libc::PROC_PIDT_SHORTBSDINFO, ZOMBIES_TOO, (&raw mut info).cast(), size);
        written != size || info.pbsi_status == libc::SZOMB
    }
}

pub fn children_of(pid: u32) -> Vec<u32> {
    let mut children = [0u32; MAX_LISTED];
    // SAFETY: it writes at most so many bytes of process ids.
    unsafe { libc::proc_listchildpids(pid as c_int, children.as_mut_ptr().cast(), size_of_val(&children) as c_int) };
    children.into_iter().take_while(|&child| child != 0).collect()
}

/// Marks every descriptor above standard error. It is safe to call between `fork` and `exec`.
pub fn close_descriptors_on_exec() {
    let mut open = [libc::proc_fdinfo { proc_fd: 0, proc_fdtype: 0 }; MAX_LISTED];
    let size = size_of_val(&open) as c_int;
    // SAFETY: the list is written to at most `size` bytes, and the rest only sets a flag on descriptors, open or not.
    unsafe {
        let mark = |number| _ = libc::fcntl(number, libc::F_SETFD, libc::FD_CLOEXEC);
        let written = libc::proc_pidinfo(libc::getpid(), libc::PROC_PIDLISTFDS, 0, open.as_mut_ptr().cast(), size);
        if (1..size).contains(&written) {
            open.iter().map(|entry| entry.proc_fd).filter(|&number| number > 2).for_each(mark);
        } else {
            (3..libc::getdtablesize()).for_each(mark);
        }
    }
}
