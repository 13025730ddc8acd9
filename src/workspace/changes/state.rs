//! What is at a path: in brief, to notice a change, and in full, to put it back.

use super::Object;
use crate::workspace::folders::kind;
use rustix::fs::{FileType, Statx};
use serde::{Deserialize, Serialize};

/// Mode, size and modification time. Those of a folder change with what is in it, so it has only the first.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp(u16, u64, i64, u32);

impl Stamp {
    pub fn of(status: &Statx) -> Self {
        match kind(status) {
            FileType::Directory => Self(status.stx_mode, 0, 0, 0),
            _ => Self(status.stx_mode, status.stx_size, status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Absent,
    Folder {
        mode: u16,
    },
    /// A file, a link or a pipe, of which the vault has a copy.
    Kept {
        object: Object,
        mode: u16,
        size: u64,
    },
}
