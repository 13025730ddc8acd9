//! The host's errors, as a Linux guest numbers them.

use super::wire::OutHeader;
use rustix::io::{Errno, Result};

const EIO: i32 = 5;

/// Each row has the host's error, Linux's name for it, and its number in `asm-generic/errno.h`.
macro_rules! errors {
    ($($(#[$only:meta])? $host:ident => $name:ident = $number:literal,)*) => {
        const ERRORS: &[(Errno, i32)] = &[$($(#[$only])? (Errno::$host, $number),)*];
        #[cfg(all(test, target_os = "linux"))]
        const FROM_LIBC: &[(Errno, i32)] = &[$($(#[$only])? (Errno::$host, libc::$name),)*];
    };
}

// Those that a local or a network file system gives.
errors! {
    PERM => EPERM = 1,
    NOENT => ENOENT = 2,
    SRCH => ESRCH = 3,
    INTR => EINTR = 4,
    IO => EIO = 5,
    NXIO => ENXIO = 6,
    TOOBIG => E2BIG = 7,
    BADF => EBADF = 9,
    AGAIN => EAGAIN = 11,
    NOMEM => ENOMEM = 12,
    ACCESS => EACCES = 13,
    FAULT => EFAULT = 14,
    BUSY => EBUSY = 16,
    EXIST => EEXIST = 17,
    XDEV => EXDEV = 18,
    NODEV => ENODEV = 19,
    NOTDIR => ENOTDIR = 20,
    ISDIR => EISDIR = 21,
    INVAL => EINVAL = 22,
    NFILE => ENFILE = 23,
    MFILE => EMFILE = 24,
    NOTTY => ENOTTY = 25,
    TXTBSY => ETXTBSY = 26,
    FBIG => EFBIG = 27,
    NOSPC => ENOSPC = 28,
    SPIPE => ESPIPE = 29,
    ROFS => EROFS = 30,
    MLINK => EMLINK = 31,
    PIPE => EPIPE = 32,
    RANGE => ERANGE = 34,
    DEADLK => EDEADLK = 35,
    NAMETOOLONG => ENAMETOOLONG = 36,
    NOLCK => ENOLCK = 37,
    NOSYS => ENOSYS = 38,
    NOTEMPTY => ENOTEMPTY = 39,
    LOOP => ELOOP = 40,
    NODATA => ENODATA = 61,
    NOLINK => ENOLINK = 67,
    PROTO => EPROTO = 71,
    BADMSG => EBADMSG = 74,
    OVERFLOW => EOVERFLOW = 75,
    ILSEQ => EILSEQ = 84,
    OPNOTSUPP => EOPNOTSUPP = 95,
    NETDOWN => ENETDOWN = 100,
    NETUNREACH => ENETUNREACH = 101,
    CONNABORTED => ECONNABORTED = 103,
    CONNRESET => ECONNRESET = 104,
    NOBUFS => ENOBUFS = 105,
    NOTCONN => ENOTCONN = 107,
    TIMEDOUT => ETIMEDOUT = 110,
    CONNREFUSED => ECONNREFUSED = 111,
    HOSTDOWN => EHOSTDOWN = 112,
    HOSTUNREACH => EHOSTUNREACH = 113,
    STALE => ESTALE = 116,
    DQUOT => EDQUOT = 122,
    CANCELED => ECANCELED = 125,
    // Some hosts number this apart from `OPNOTSUPP`.
    NOTSUP => ENOTSUP = 95,
    // For the sticky bit on a file.
    #[cfg(target_os = "macos")]
    FTYPE => EPERM = 1,
    #[cfg(target_os = "linux")]
    UCLEAN => EUCLEAN = 117,
    #[cfg(target_os = "linux")]
    REMOTEIO => EREMOTEIO = 121,
    #[cfg(target_os = "linux")]
    NOMEDIUM => ENOMEDIUM = 123,
    #[cfg(target_os = "linux")]
    NOKEY => ENOKEY = 126,
    #[cfg(target_os = "linux")]
    KEYEXPIRED => EKEYEXPIRED = 127,
    #[cfg(target_os = "linux")]
    KEYREVOKED => EKEYREVOKED = 128,
    #[cfg(target_os = "linux")]
    KEYREJECTED => EKEYREJECTED = 129,
}

/// `EIO` for one that is not in the table.
pub fn to_wire(error: Errno) -> i32 {
    ERRORS.iter().find(|(host, _)| *host == error).map_or(EIO, |(_, number)| *number)
}

/// For the clients of the self-check and of tests. `IO` for one that is not in the table.
pub fn from_wire(number: i32) -> Errno {
    ERRORS.iter().find(|(_, listed)| *listed == number).map_or(Errno::IO, |(host, _)| *host)
}

impl OutHeader {
    /// For a reply with this many more bytes, or for an error.
    pub fn new(unique: u64, outcome: Result<usize>) -> Self {
        let (length, error) = match outcome {
            Ok(length) => (length, 0),
            // It is the server that has run out, not the program in the guest.
            Err(Errno::MFILE) => (0, -to_wire(Errno::NFILE)),
            Err(error) => (0, -to_wire(error)),
        };
        Self { length: (size_of::<Self>() + length) as u32, error, unique }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(target_os = "linux")]
    #[test]
    fn the_table_agrees_with_libc() {
        assert_eq!(ERRORS, FROM_LIBC);
        for (error, _) in ERRORS {
            assert_eq!(to_wire(*error), error.raw_os_error());
        }
    }

    #[test]
    fn an_unknown_error_becomes_eio() {
        for error in [Errno::NOTSOCK, Errno::from_raw_os_error(524)] {
            assert_eq!(OutHeader::new(1, Err(error)).error, -5);
        }
    }

    #[test]
    fn the_servers_own_lack_of_descriptors_is_reported_as_the_systems() {
        assert_eq!(from_wire(-OutHeader::new(1, Err(Errno::MFILE)).error), Errno::NFILE);
    }
}
