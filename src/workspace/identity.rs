//! Which file a name leads to.

use rustix::fs::{FileType, Statx};
use serde::{Deserialize, Serialize};

/// Tells a file from any other, even one that later gets its inode number, where files have a birth time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    pub device: (u32, u32),
    inode: u64,
    born: (i64, u32),
    format: u16,
}

impl Identity {
    pub fn of(status: &Statx) -> Self {
        Self {
            device: (status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            born: (status.stx_btime.tv_sec, status.stx_btime.tv_nsec),
            format: status.stx_mode & 0o170000,
        }
    }

    /// Whether it is the same file after a reboot, which may number the devices anew.
    pub fn outlasts(self, earlier: Self) -> bool {
        self == Self { device: self.device, ..earlier }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.format.into())
    }
}
