//! Has the kernel ask init about each rename and symlink, and each call that makes or removes a folder or concerns
//! a lock, in every process that it starts from now on.
#![allow(unsafe_code)]

use crate::locks;
use libc::{
    BPF_ABS, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, c_long, seccomp_notif,
    seccomp_notif_resp, sock_filter,
};
use std::ffi::{CStr, CString, OsStr};
use std::fs::File;
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub enum Call {
    /// With the mode that it is to have.
    Make(PathBuf, u32),
    Remove(PathBuf),
    /// The path of the new link.
    Symlink(PathBuf),
    Rename(PathBuf, PathBuf),
    /// The same, unless something has the new name already.
    RenameNoReplace(PathBuf, PathBuf),
}

/// The result of a call that init has made in the caller's place. `None` leaves the call to the kernel.
pub type Outcome = Option<io::Result<()>>;

type PathFilter = fn(&[PathBuf]) -> bool;
/// It is also told which thread made the call.
type Handler = fn(u32, Call) -> Outcome;

/// As a sixth argument, which none of these calls has, it lets one through.
const PASS: u32 = u32::from_le_bytes(*b"init");
const TRAPPED: [c_long; 4] = [libc::SYS_mkdirat, libc::SYS_renameat, libc::SYS_renameat2, libc::SYS_symlinkat];

#[cfg(target_arch = "x86_64")]
mod arch {
    use libc::c_long;

    pub const AUDIT_ARCH: u32 = 0xc000_003e;
    /// Those that take no folder's descriptor.
    pub const OLDER_CALLS: &[c_long] = &[libc::SYS_mkdir, libc::SYS_rmdir, libc::SYS_rename, libc::SYS_symlink];

    /// The `*at` call that does the same, and its arguments.
    pub fn newer_form(call: c_long, arguments: [u64; 6]) -> (c_long, [u64; 6]) {
        let [a, b, ..] = arguments;
        let here = libc::AT_FDCWD as u64;
        match call {
            libc::SYS_mkdir => (libc::SYS_mkdirat, [here, a, b, 0, 0, 0]),
            libc::SYS_rmdir => (libc::SYS_unlinkat, [here, a, 0, 0, 0, 0]),
            libc::SYS_rename => (libc::SYS_renameat, [here, a, here, b, 0, 0]),
            libc::SYS_symlink => (libc::SYS_symlinkat, [a, here, b, 0, 0, 0]),
            _ => (call, arguments),
        }
    }
}

#[cfg(target_arch = "aarch64")]
mod arch {
    use libc::c_long;

    pub const AUDIT_ARCH: u32 = 0xc000_00b7;
    pub const OLDER_CALLS: &[c_long] = &[];

    pub fn newer_form(call: c_long, arguments: [u64; 6]) -> (c_long, [u64; 6]) {
        (call, arguments)
    }
}

fn program() -> Vec<sock_filter> {
    let step =
        |code: u32, k: u32, jt: usize, jf: usize| sock_filter { code: code as u16, k, jt: jt as u8, jf: jf as u8 };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let equals = BPF_JMP | BPF_JEQ | BPF_K;
    let trapped = [&TRAPPED, arch::OLDER_CALLS].concat();
    let count = trapped.len();
    // The fields are the call's number at 0, the architecture at 4, and the second, third and sixth arguments at 24,
    // 32 and 56.
    let [at_least, above] = [BPF_JGE, BPF_JGT].map(|test| BPF_JMP | test | BPF_K);
    let locks = [
        load(0),
        step(equals, libc::SYS_flock as u32, 6, 0),
        step(equals, libc::SYS_fcntl as u32, 0, 7),
        load(24),
        step(at_least, libc::F_GETLK as u32, 0, 4),
        step(above, libc::F_SETLKW as u32, 0, 2),
        step(at_least, libc::F_OFD_GETLK as u32, 0, 2),
        step(above, libc::F_OFD_SETLKW as u32, 1, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_USER_NOTIF, 0, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0),
    ];
    let mut program = vec![load(4), step(equals, arch::AUDIT_ARCH, 0, locks.len() + count + 6)];
    program.extend(locks);
    program.extend([load(56), step(equals, PASS, count + 4, 0), load(0)]);
    program.extend(trapped.iter().enumerate().map(|(index, call)| step(equals, *call as u32, count - index + 3, 0)));
    program.extend([
        step(equals, libc::SYS_unlinkat as u32, 0, 2),
        load(32),
        step(BPF_JMP | BPF_JSET | BPF_K, libc::AT_REMOVEDIR as u32, 1, 0),
    ]);
    program.extend(
        [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF].map(|verdict| step(BPF_RET | BPF_K, verdict, 0, 0)),
    );
    program
}

/// For init's own folders, about which it need not be asked.
pub fn make_folder(path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let [here, mode, unused, pass] = [libc::AT_FDCWD as u64, 0o777, 0, u64::from(PASS)];
    // SAFETY: the call reads only the string, which outlives it.
    match unsafe { libc::syscall(libc::SYS_mkdirat, here, path.as_ptr(), mode, unused, unused, pass) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// `handle` gets the calls for whose paths `is_wanted` holds.
pub fn install(is_wanted: PathFilter, handle: Handler) -> io::Result<()> {
    // It starts first, so that its own calls are not trapped.
    let (send, listener) = std::sync::mpsc::channel();
    std::thread::spawn(move || listener.recv().map(|listener| serve(listener, is_wanted, handle)));
    let mut program = program();
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER
        | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
        | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
    // SAFETY: `filter` points to `program`, which outlives the call.
    match unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const filter) } {
        ..0 => Err(io::Error::last_os_error()),
        listener => send.send(listener as RawFd).map_err(io::Error::other),
    }
}

fn serve(listener: RawFd, is_wanted: PathFilter, handle: Handler) {
    const SET_FLAGS: libc::Ioctl = 0x4008_2104;
    const SYNC_WAKE_UP: libc::c_ulong = 1;
    // The caller and this thread then take turns on one CPU, which is quicker than to wake another.
    // SAFETY: the call takes a number. If it fails, all is only slower.
    unsafe { libc::ioctl(listener, SET_FLAGS, SYNC_WAKE_UP) };
    loop {
        // SAFETY: it is plain numbers, which the kernel wants zeroed; the call writes only to it.
        let (received, notice) = unsafe {
            let mut notice: seccomp_notif = std::mem::zeroed();
            (libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice), notice)
        };
        if received != 0 {
            continue;
        }
        let trapped = Trapped { listener, id: notice.id };
        match c_long::from(notice.data.nr) {
            call @ (libc::SYS_fcntl | libc::SYS_flock) => {
                let [descriptor, command, address, ..] = notice.data.args;
                let (descriptor, command) = (descriptor as RawFd, command as i32);
                let is_flock = call == libc::SYS_flock;
                locks::intercept(locks::Call { thread: notice.pid, is_flock, descriptor, command, address }, trapped);
            }
            _ => trapped.respond(decode(&notice, is_wanted).and_then(|call| handle(notice.pid, call))),
        }
    }
}

/// A call whose thread waits for init.
pub struct Trapped {
    listener: RawFd,
    id: u64,
}

impl Trapped {
    pub fn respond(self, outcome: Outcome) {
        let flags = if outcome.is_none() { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
        let error = -outcome.and_then(Result::err).map_or(0, |error| error.raw_os_error().unwrap_or(libc::EIO));
        let response = seccomp_notif_resp { id: self.id, val: 0, error, flags };
        // SAFETY: the call only reads the response. It fails if the caller has died, which does not matter.
        unsafe { libc::ioctl(self.listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const response) };
    }
}

fn decode(notice: &seccomp_notif, is_wanted: PathFilter) -> Option<Call> {
    let process = PathBuf::from(format!("/proc/{}", notice.pid));
    let (call, [a, b, c, d, e, _]) = arch::newer_form(notice.data.nr.into(), notice.data.args);
    // Each name is a folder's descriptor and the address of a path.
    let (names, mode) = match call {
        libc::SYS_mkdirat => (vec![(a, b)], Some(c)),
        libc::SYS_unlinkat => (vec![(a, b)], None),
        libc::SYS_symlinkat => (vec![(b, c)], None),
        libc::SYS_renameat2 if e as u32 & libc::RENAME_EXCHANGE != 0 => return None,
        _ => (vec![(a, b), (c, d)], None),
    };
    let memory = File::open(process.join("mem")).ok()?;
    let path = |(folder, address): (u64, u64)| {
        let mut bytes = [0; libc::PATH_MAX as usize];
        let count = memory.read_at(&mut bytes, address).ok()?;
        let name = Path::new(OsStr::from_bytes(CStr::from_bytes_until_nul(&bytes[..count]).ok()?.to_bytes()));
        let start = match (name.has_root(), folder as RawFd) {
            (true, _) => "root".into(),
            (_, libc::AT_FDCWD) => "cwd".into(),
            (_, folder) => format!("fd/{folder}"),
        };
        Some(process.join(start).join(name.strip_prefix("/").unwrap_or(name).components().as_path()))
    };
    let mut paths = names.into_iter().map(path).collect::<Option<Vec<_>>>().filter(|paths| is_wanted(paths))?;
    // Init's own calls are left to the kernel.
    if Path::new(&format!("/proc/self/task/{}", notice.pid)).exists() {
        return None;
    }
    let keeps_target = call == libc::SYS_renameat2 && e as u32 & libc::RENAME_NOREPLACE != 0;
    Some(match (paths.pop()?, paths.pop(), mode) {
        (to, Some(from), _) if keeps_target => Call::RenameNoReplace(from, to),
        (to, Some(from), _) => Call::Rename(from, to),
        (path, _, None) if call == libc::SYS_symlinkat => Call::Symlink(path),
        (path, _, None) => Call::Remove(path),
        (path, _, Some(mode)) => {
            let status = std::fs::read_to_string(process.join("status")).ok()?;
            let umask =
                status.lines().find_map(|line| u32::from_str_radix(line.strip_prefix("Umask:")?.trim(), 8).ok())?;
            Call::Make(path, mode as u32 & !umask)
        }
    })
}
