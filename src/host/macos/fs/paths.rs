//! Searches a folder, changes a mode by name, and finds a file's path and spelling.

use crate::fs::Metadata;
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::Result;
use std::ffi::{CStr, OsString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

pub const SEARCH: OFlags = OFlags::from_bits_retain(libc::O_SEARCH as u32);

/// Where a root is now, after any rename. `None` if it was deleted.
pub fn current_path(root: impl AsFd) -> Option<PathBuf> {
    // A deleted file still has the path that it had last.
    let path = fs::getpath(&root).ok()?;
    let is_there = Metadata::at(CWD, &*path).ok()?.is_same_file(&Metadata::of(root).ok()?);
    is_there.then(|| OsString::from_vec(path.into_bytes()).into())
}

pub fn set_mode_at(folder: BorrowedFd<'_>, name: &CStr, mode: Mode) -> Result<()> {
    fs::chmodat(folder, name, mode, AtFlags::SYMLINK_NOFOLLOW)
}

/// The name that `folder` lists for the entry that `name` leads to. Only Apple's own file systems are asked, since
/// another may answer with the alias that it was given.
#[allow(unsafe_code)]
pub fn stored_name(folder: BorrowedFd<'_>, name: &CStr) -> Option<Vec<u8>> {
    if super::has_stable_inodes(folder) != Ok(true) {
        return None;
    }
    let mut wanted = libc::attrlist {
        bitmapcount: libc::ATTR_BIT_MAP_COUNT,
        reserved: 0,
        commonattr: libc::ATTR_CMN_NAME,
        volattr: 0,
        dirattr: 0,
        fileattr: 0,
        forkattr: 0,
    };
    // A length, an `attrreference_t`, and 255 characters of three bytes each.
    let mut reply = [0_u8; 1024];
    // SAFETY: the call reads `name` and `wanted`, and writes no more than the size of `reply`.
    let outcome = unsafe {
        let (wanted, room) = ((&raw mut wanted).cast(), reply.as_mut_ptr().cast());
        libc::getattrlistat(folder.as_raw_fd(), name.as_ptr(), wanted, room, reply.len(), libc::FSOPT_NOFOLLOW.into())
    };
    // The reference begins with the name's distance from itself.
    let reference = reply.get(4..).filter(|_| outcome == 0)?;
    let distance = usize::try_from(i32::from_ne_bytes(*reference.first_chunk()?)).ok()?;
    Some(CStr::from_bytes_until_nul(reference.get(distance..)?).ok()?.to_bytes().into())
}
