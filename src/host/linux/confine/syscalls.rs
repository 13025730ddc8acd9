//! The seccomp allow list of each role. No role can make a socket or a process.
//!
//! The lists serve glibc and musl alike, since QEMU need not have the C library that sbx has.

use super::{Role, files};
use crate::linux::fs::SYS_FCHMODAT2;
use anyhow::Result;
use libc::*;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule};
use std::collections::BTreeMap;

/// Memory, threads, time, and the descriptors that a process already has.
#[rustfmt::skip]
const EVERY_ROLE: &[c_long] = &[
    SYS_brk, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap, SYS_madvise,
    SYS_futex, SYS_set_robust_list, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity, SYS_exit, SYS_exit_group,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_restart_syscall,
    SYS_getpid, SYS_gettid, SYS_getrandom, SYS_clock_gettime, SYS_clock_nanosleep, SYS_nanosleep, SYS_gettimeofday,
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_lseek, SYS_close, SYS_dup, SYS_fstat,
    SYS_fsync, SYS_fdatasync, SYS_fallocate, SYS_ftruncate,
    SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg, SYS_shutdown,
    SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2,
];

#[rustfmt::skip]
const FILE_SERVER: &[c_long] = &[
    SYS_accept4, SYS_openat, SYS_fstatfs, SYS_getdents64, SYS_readlinkat, SYS_pwritev, SYS_FCHMODAT2,
    SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat, SYS_renameat2, SYS_fchmodat, SYS_utimensat,
    SYS_umask, SYS_fchmod, SYS_preadv, SYS_copy_file_range, SYS_flock, SYS_newfstatat, SYS_syncfs,
];

/// What has no like on macOS. The portable path goes without, which shows that it can.
#[rustfmt::skip]
const FILE_SERVER_ON_LINUX: &[c_long] = &[
    SYS_openat2, SYS_statx, SYS_pwritev2,
    SYS_inotify_add_watch, SYS_inotify_rm_watch, SYS_fanotify_mark, SYS_name_to_handle_at,
];

/// It opens nothing.
const VMM: &[c_long] = &[];

/// It also has to load itself and its firmware.
#[rustfmt::skip]
const QEMU: &[c_long] = &[
    SYS_execve, SYS_chdir, SYS_getcwd, SYS_set_tid_address, SYS_uname, SYS_sysinfo,
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_clock_getres, SYS_membarrier,
    SYS_openat, SYS_faccessat, SYS_faccessat2, SYS_readlinkat, SYS_getdents64,
    SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs,
    SYS_memfd_create, SYS_pipe2, SYS_signalfd4, SYS_rt_sigtimedwait, SYS_rt_sigpending, SYS_preadv, SYS_pwritev,
    SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt,
];

/// The older forms of calls in those lists, which only x86-64 has. musl prefers them, and glibc some of them.
#[cfg(target_arch = "x86_64")]
mod legacy {
    use libc::*;

    pub const EVERY_ROLE: &[c_long] = &[SYS_poll, SYS_epoll_wait];
    pub const FILE_SERVER: &[c_long] = &[SYS_open, SYS_stat, SYS_lstat];
    pub const QEMU: &[c_long] =
        &[SYS_open, SYS_stat, SYS_lstat, SYS_access, SYS_readlink, SYS_pipe, SYS_time, SYS_arch_prctl];
}

#[cfg(not(target_arch = "x86_64"))]
mod legacy {
    use libc::c_long;

    pub const EVERY_ROLE: &[c_long] = &[];
    pub const FILE_SERVER: &[c_long] = &[];
    pub const QEMU: &[c_long] = &[];
}

/// The type byte of KVM's ioctls.
const KVMIO: u64 = 0xae00;

pub(super) fn restrict(role: Role) -> Result<()> {
    let own: &[_] = match role {
        Role::FileServer => &[FILE_SERVER, legacy::FILE_SERVER],
        Role::Vmm => &[VMM],
        Role::Qemu => &[QEMU, legacy::QEMU],
    };
    let lists = [EVERY_ROLE, legacy::EVERY_ROLE].iter().chain(own);
    let mut rules: BTreeMap<_, _> = lists.copied().flatten().map(|&call| (call, Vec::new())).collect();
    let uses_linux_calls = role == Role::FileServer && !crate::is_portable();
    if uses_linux_calls {
        rules.extend(FILE_SERVER_ON_LINUX.iter().map(|&call| (call, Vec::new())));
    }
    let mut only = |call: c_long, argument: u8, test: SeccompCmpOp, values: &[u64]| {
        for &value in values {
            let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test.clone(), value)?;
            rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
        }
        anyhow::Ok(())
    };
    only(SYS_clone, 0, MaskedEq(CLONE_THREAD as u64), &[CLONE_THREAD as u64])?;
    only(SYS_tgkill, 0, Eq, &[std::process::id().into()])?;
    // A QEMU that is built with musl interrupts its vCPUs so. The call names no process, and so could reach any.
    if role == Role::Qemu && files::scopes_signals() {
        only(SYS_tkill, 1, Eq, &[SIGUSR1 as u64])?;
    }
    only(SYS_prlimit64, 0, Eq, &[0])?;
    only(SYS_prctl, 0, Eq, &[PR_SET_NAME, PR_SET_TIMERSLACK].map(|option| option as u64))?;
    let commands = [F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC, F_ADD_SEALS, F_GET_SEALS, F_OFD_GETLK];
    only(SYS_fcntl, 1, Eq, &commands.map(|command| command as u64))?;
    only(SYS_ioctl, 1, Eq, &[FIONBIO as _])?;
    if uses_linux_calls {
        only(SYS_fcntl, 1, Eq, &[F_SETLEASE as u64])?;
    }
    if role == Role::FileServer {
        only(SYS_fcntl, 1, Eq, &[F_OFD_SETLK as u64])?;
    } else {
        only(SYS_ioctl, 1, MaskedEq(0xff00), &[KVMIO])?;
    }
    // C libraries try newer calls first, and fall back on this answer alone.
    let otherwise = SeccompAction::Errno(ENOSYS as u32);
    let filter = SeccompFilter::new(rules, otherwise, SeccompAction::Allow, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?)
}
