//! The part of each of the host's file systems that sbx keeps free, whatever a guest writes or has it copy.

use crate::error::hinted;
use crate::size::Size;
use crate::sync::lock;
use anyhow::Result;
use std::os::fd::AsFd;
use std::sync::Mutex;

/// By default the reserve is a twentieth of the file system, up to this.
const LARGEST_DEFAULT: Size = Size::mib(2048);
pub const ADVICE: &str =
    "free some space (`sbx df` shows what sbx takes, and `sbx prune` frees it), or lower disk_reserve in config.toml";

/// `disk_reserve`. It is about the host, so it is the same for all that a process does.
static SETTING: Mutex<Option<Size>> = Mutex::new(None);

/// A command, a supervisor and a file server each call this as they start.
pub fn configure(setting: Option<Size>) {
    *lock(&SETTING) = setting;
}

/// To be passed on to a child process.
pub fn setting() -> Option<Size> {
    *lock(&SETTING)
}

/// Of one file system, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    pub free: u64,
    pub reserve: u64,
}

impl Space {
    /// For a file system that does not tell its size, as some FUSE ones and the one behind `memfd` do not.
    const UNLIMITED: Self = Self { free: u64::MAX, reserve: 0 };

    /// Of the file system that `place` is on. An `O_PATH` descriptor will do.
    pub fn of(place: impl AsFd) -> Self {
        #[cfg(not(target_os = "macos"))]
        let found = rustix::fs::fstatvfs(place).map(|found| (found.f_frsize, found.f_blocks, found.f_bavail));
        // There `statvfs` counts blocks in 32 bits.
        #[cfg(target_os = "macos")]
        let found = rustix::fs::fstatfs(place).map(|found| (u64::from(found.f_bsize), found.f_blocks, found.f_bavail));
        match found {
            Ok((block_size, total @ 1.., free)) => {
                Self::new(total.saturating_mul(block_size), free.saturating_mul(block_size), setting())
            }
            _ => Self::UNLIMITED,
        }
    }

    fn new(total: u64, free: u64, setting: Option<Size>) -> Self {
        let reserve = setting.unwrap_or(Size(total / 20).min(LARGEST_DEFAULT));
        Self { free, reserve: reserve.0 }
    }

    /// What may still be written.
    pub fn headroom(self) -> u64 {
        self.free.saturating_sub(self.reserve)
    }
}

/// Whether `bytes` more fit above the reserve, on the file system that `place` is on.
///
/// It makes one `fstatfs` call, which the confined file server may make. The file server replies `ENOSPC` if they do not.
pub fn fits(place: impl AsFd, bytes: u64) -> bool {
    bytes <= Space::of(place).headroom()
}

/// The same, as an error for the user.
pub fn check(place: impl AsFd, bytes: u64) -> Result<()> {
    let space = Space::of(place);
    if bytes <= space.headroom() {
        return Ok(());
    }
    let [needed, free, reserve] = [bytes, space.free, space.reserve].map(|bytes| Size(bytes).rounded());
    let message = format!("it needs {needed}, but the host's disk has {free} free, and {reserve} is kept in reserve");
    Err(hinted(message, ADVICE))
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn the_default_is_a_twentieth_of_a_small_disk_and_2_gib_of_a_large_one() {
        assert_eq!([20 * GIB, 4000 * GIB].map(|total| Space::new(total, 0, None).reserve), [GIB, 2 * GIB]);
    }

    #[test]
    fn a_setting_takes_the_place_of_the_default() {
        let headroom = |setting| Space::new(100 * GIB, 5 * GIB, Some(Size(setting))).headroom();
        assert_eq!([0, GIB, 50 * GIB].map(headroom), [5 * GIB, 4 * GIB, 0]);
    }

    #[test]
    fn what_does_not_fit_is_refused_with_the_way_out() {
        let file = tempfile::tempfile().unwrap();
        assert!(fits(&file, 1) && check(&file, 1).is_ok());
        assert!(!fits(&file, u64::MAX));
        assert!(crate::error::with_hint(&check(&file, u64::MAX).unwrap_err()).contains("disk_reserve"));
    }
}
