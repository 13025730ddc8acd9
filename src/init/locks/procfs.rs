//! What `/proc` says of locks, and of the threads that ask for them.

use super::Call;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, StatxFlags};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sbx_protocol::lock_table::{Family, Kind, Lock, Span};
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

/// `struct flock` has a type, what its start counts from, that start, a length and a process, at these offsets.
const FLOCK_SIZE: usize = 32;
const WHENCE: usize = 2;
const START: usize = 8;
const LENGTH: usize = 16;
const MAX_READINGS: usize = 8;

#[derive(Debug, PartialEq)]
pub struct FileLock {
    /// The device's two numbers, and the inode's.
    pub file: (u32, u32, u64),
    pub family: Family,
    pub lock: Lock,
}

fn read(thread: u32, name: &str) -> io::Result<String> {
    std::fs::read_to_string(format!("/proc/{thread}/{name}"))
}

fn path(call: Call) -> String {
    format!("/proc/{}/fd/{}", call.thread, call.descriptor)
}

/// It makes no request to the file server.
pub fn is_file_on_share(call: Call) -> bool {
    fs::statx(CWD, path(call), AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).is_ok_and(|found| {
        FileType::from_raw_mode(found.stx_mode.into()).is_file()
            && crate::shares::device_number() == Some(fs::makedev(found.stx_dev_major, found.stx_dev_minor))
    })
}

pub fn refer_to(call: Call) -> io::Result<OwnedFd> {
    Ok(fs::open(path(call), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
}

/// The very open file that the caller has.
pub fn borrow(call: Call) -> io::Result<OwnedFd> {
    const THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);
    let thread = pidfd_open(Pid::from_raw(call.thread as i32).ok_or(Errno::SRCH)?, THREAD)?;
    Ok(pidfd_getfd(thread, call.descriptor, PidfdGetfdFlags::empty())?)
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()))
}

pub fn process_of(thread: u32) -> io::Result<u32> {
    Ok(field(&read(thread, "status")?, "Tgid:").and_then(|number| number.parse().ok()).ok_or(Errno::SRCH)?)
}

/// Of a thread that waits for init. At a signal or a freeze, it goes from one kind of sleep to the other.
pub fn has_signal(thread: u32) -> bool {
    read(thread, "status").is_ok_and(|status| field(&status, "State:").is_some_and(|state| state.starts_with('D')))
}

/// `None` if it is running.
pub fn is_in_fcntl(thread: u32) -> Option<bool> {
    let doing = read(thread, "syscall").unwrap_or_default();
    let call = doing.split_whitespace().next().unwrap_or_default();
    (call != "running").then(|| call.parse() == Ok(libc::SYS_fcntl))
}

/// In hundredths of a second.
pub fn user_time(thread: u32) -> Option<u64> {
    read(thread, &format!("task/{thread}/stat")).ok()?.rsplit(')').next()?.split_whitespace().nth(11)?.parse().ok()
}

fn span(base: i64, start: i64, length: i64) -> Result<Span, Errno> {
    let start = base.checked_add(start).ok_or(Errno::OVERFLOW)?;
    let [start, end] = match i128::from(length) {
        0 => [start.into(), Span::WHOLE.end.into()],
        length @ ..0 => [i128::from(start) + length, start.into()],
        length => [start.into(), i128::from(start) + length],
    };
    let start = u64::try_from(start).map_err(|_| Errno::INVAL)?;
    if end > Span::WHOLE.end.into() { Err(Errno::OVERFLOW) } else { Ok(Span { start, end: end as u64 }) }
}

/// What an `fcntl` asks for. `None` is for unlocking.
pub fn read_request(call: Call) -> io::Result<(Option<Kind>, Span)> {
    let mut bytes = [0; FLOCK_SIZE];
    File::open(format!("/proc/{}/mem", call.thread))?
        .read_exact_at(&mut bytes, call.address)
        .map_err(|_| Errno::FAULT)?;
    let short = |at: usize| i32::from(i16::from_ne_bytes([bytes[at], bytes[at + 1]]));
    let long = |at: usize| i64::from_ne_bytes(std::array::from_fn(|index| bytes[at + index]));
    let kind = match short(0) {
        libc::F_RDLCK => Some(Kind::Read),
        libc::F_WRLCK => Some(Kind::Write),
        libc::F_UNLCK => None,
        _ => return Err(Errno::INVAL.into()),
    };
    let base = match short(WHENCE) {
        libc::SEEK_SET => 0,
        libc::SEEK_CUR => fs::tell(borrow(call)?)? as i64,
        libc::SEEK_END => fs::statx(CWD, path(call), AtFlags::STATX_DONT_SYNC, StatxFlags::SIZE)?.stx_size as i64,
        _ => return Err(Errno::INVAL.into()),
    };
    Ok((kind, span(base, long(START), long(LENGTH))?))
}

/// Tells the caller of a lock that is in its way. It is from outside the guest, so its process is 0.
pub fn write_conflict(call: Call, span: Span, kind: Kind) -> io::Result<()> {
    let mut bytes = [0; FLOCK_SIZE];
    let kind = if kind == Kind::Read { libc::F_RDLCK } else { libc::F_WRLCK };
    let length = if span.end == Span::WHOLE.end { 0 } else { span.end - span.start };
    bytes[..WHENCE].copy_from_slice(&(kind as i16).to_ne_bytes());
    bytes[START..][..8].copy_from_slice(&span.start.to_ne_bytes());
    bytes[LENGTH..][..8].copy_from_slice(&length.to_ne_bytes());
    File::options().write(true).open(format!("/proc/{}/mem", call.thread))?.write_all_at(&bytes, call.address)
}

/// `None` for a lease, and for a call that is still waiting.
fn parse_lock(line: &str) -> Option<FileLock> {
    let [_, family, _, kind, process, file, start, last] = Vec::from_iter(line.split_whitespace())[..] else {
        return None;
    };
    let (family, owner) = match family {
        "POSIX" => (Family::Record, process.parse().ok()?),
        "OFDLCK" => (Family::Record, Lock::ANY_OWNER),
        "FLOCK" => (Family::Flock, Lock::ANY_OWNER),
        _ => return None,
    };
    let [major, minor, inode] = Vec::from_iter(file.split(':'))[..] else { return None };
    let file = (u32::from_str_radix(major, 16).ok()?, u32::from_str_radix(minor, 16).ok()?, inode.parse().ok()?);
    let end = if last == "EOF" { Span::WHOLE.end } else { last.parse::<u64>().ok()? + 1 };
    let kind = if kind == "WRITE" { Kind::Write } else { Kind::Read };
    Some(FileLock { file, family, lock: Lock { owner, span: Span { start: start.parse().ok()?, end }, kind } })
}

/// The kernel holds the list still only during one read, which gets at most a page. Between two reads it skips a line
/// if one before it has gone, so `read_to_string`, which begins with a few bytes, could miss a lock that is held.
/// Also returns how many reads it took.
fn read_locks() -> io::Result<(Vec<u8>, usize)> {
    let mut file = File::open("/proc/locks")?;
    let (mut text, mut reads, mut page) = (Vec::new(), 0, [0; 4096]);
    while let count @ 1.. = file.read(&mut page)? {
        text.extend(&page[..count]);
        reads += 1;
    }
    Ok((text, reads))
}

/// If a long list keeps changing, it is the sum of several readings, and may have locks that have just ended.
pub fn all_locks() -> io::Result<Vec<FileLock>> {
    let mut readings: Vec<Vec<u8>> = Vec::new();
    while readings.len() < MAX_READINGS {
        let (text, reads) = read_locks()?;
        if (reads <= 1 && text.len() <= 2048) || readings.last() == Some(&text) {
            readings = vec![text];
            break;
        }
        readings.push(text);
    }
    Ok(String::from_utf8_lossy(&readings.concat()).lines().filter_map(parse_lock).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_counts_forwards_backwards_or_to_the_end() {
        let spans =
            [(10, 5, 3), (10, 5, -3), (0, 5, 0)].map(|(base, start, length)| span(base, start, length).unwrap());
        assert_eq!(spans.map(|span| (span.start, span.end)), [(15, 18), (12, 15), (5, Span::WHOLE.end)]);
    }

    #[test]
    fn a_range_outside_any_file_is_refused() {
        let spans = [(0, -1, 1), (0, 1, -2), (1, i64::MAX, 1), (0, i64::MAX, 2), (0, 0, i64::MIN)];
        let errors = spans.map(|(base, start, length)| span(base, start, length).unwrap_err());
        assert_eq!(errors, [Errno::INVAL, Errno::INVAL, Errno::OVERFLOW, Errno::OVERFLOW, Errno::INVAL]);
    }

    #[test]
    fn the_kernel_lists_a_lock_of_this_process() {
        let file = tempfile::tempfile().unwrap();
        fs::fcntl_lock(&file, fs::FlockOperation::LockExclusive).unwrap();
        let inode = fs::fstat(&file).unwrap().st_ino;
        let found = all_locks().unwrap().into_iter().find(|found| found.file.2 == inode).unwrap();
        let lock = Lock { owner: std::process::id(), span: Span::WHOLE, kind: Kind::Write };
        assert_eq!((found.family, found.lock), (Family::Record, lock));
    }

    #[test]
    fn a_held_lock_is_listed_while_others_come_and_go() {
        let [held, other] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let inode = fs::fstat(&held).unwrap().st_ino;
        let has_locked = std::sync::Barrier::new(2);
        let is_looking = std::sync::atomic::AtomicBool::new(true);
        let missed = std::thread::scope(|scope| {
            scope.spawn(|| {
                // The kernel lists each CPU's locks in turn, the newest first.
                held.lock().unwrap();
                has_locked.wait();
                while is_looking.load(std::sync::atomic::Ordering::Relaxed) {
                    other.lock().and_then(|()| other.unlock()).unwrap();
                }
            });
            has_locked.wait();
            let is_missed = |_: &u32| all_locks().is_ok_and(|all| all.iter().all(|found| found.file.2 != inode));
            let missed = (0..200).filter(is_missed).count();
            is_looking.store(false, std::sync::atomic::Ordering::Relaxed);
            missed
        });
        assert_eq!(missed, 0);
    }

    #[test]
    fn a_waiting_call_holds_no_lock() {
        assert!(parse_lock("1: OFDLCK ADVISORY  READ -1 00:2a:77 4 9").is_some());
        assert_eq!(parse_lock("1: -> POSIX  ADVISORY  WRITE 12 00:2a:77 0 EOF"), None);
    }
}
