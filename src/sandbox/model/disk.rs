//! A sandbox's own disk: its size, and what the next start must do to it.

use super::sandbox::Sandbox;
use crate::file_ops::delete_or_warn;
use crate::file_ops::open_required;
use crate::file_ops::sync_parent;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::size::Size;
use sbx_base::versioned_file;
use sbx_protocol::DiskWork;
use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const MIN_FREE_BYTES: u64 = 16 << 20;

const DISK_SIZES: std::ops::RangeInclusive<Size> = Size::mib(128)..=Size::mib(4 << 20);

/// Returns the size in whole mebibytes.
pub fn check_disk_size(size: Size) -> Result<Size> {
    let refuse = || {
        hinted(
            format!("a sandbox cannot have a disk of {size}"),
            format!("--disk from {} to {}", DISK_SIZES.start(), DISK_SIZES.end()),
        )
    };
    Some(Size::mib(size.as_mib())).filter(|size| DISK_SIZES.contains(size)).ok_or_else(refuse)
}

pub(crate) fn allocated_size(path: &Path, seen: &mut HashSet<(u64, u64)>) -> u64 {
    let Ok(found) = path.symlink_metadata() else { return 0 };
    let inside = path
        .read_dir()
        .into_iter()
        .filter(|_| found.is_dir())
        .flatten()
        .flatten()
        .map(|entry| allocated_size(&entry.path(), seen))
        .sum::<u64>();
    inside + if found.nlink() == 1 || seen.insert((found.dev(), found.ino())) { found.blocks() * 512 } else { 0 }
}

pub(crate) fn size_of_tree(path: &Path) -> u64 {
    allocated_size(path, &mut HashSet::new())
}

/// Gives an unused disk its empty file system, for good.
pub(crate) fn initialize(sandbox: &Sandbox) -> Result<()> {
    if sandbox.unused_mark().exists() {
        let disk = open_required(&sandbox.disk(), true)?;
        sbx_host::sparse::overwrite(&File::open(sandbox.image().blank())?, &disk)?;
        disk.sync_all().and_then(|()| fs::remove_file(sandbox.unused_mark()))?;
    }
    Ok(())
}

pub fn size(sandbox: &Sandbox) -> Size {
    Size(sandbox.disk().metadata().map_or(0, |found| found.len()))
}

fn mark(sandbox: &Sandbox, work: &DiskWork) -> PathBuf {
    sandbox.folder.join(if *work == DiskWork::Format { "format-disk" } else { "grow-disk" })
}

/// What the next start must do.
pub(crate) fn pending_work(sandbox: &Sandbox) -> Option<DiskWork> {
    [DiskWork::Format, DiskWork::Grow].into_iter().find(|work| mark(sandbox, work).exists())
}

pub(crate) fn set_pending_work(sandbox: &Sandbox, work: Option<DiskWork>) -> Result<()> {
    if let Some(work) = work {
        return versioned_file::write(&mark(sandbox, &work), b"");
    }
    for work in [DiskWork::Format, DiskWork::Grow] {
        delete_or_warn(&mark(sandbox, &work));
    }
    sync_parent(&sandbox.disk())
}

/// The sandbox must be stopped.
pub(crate) fn grow(sandbox: &Sandbox, size: Size) -> Result<()> {
    if size < self::size(sandbox) {
        return Err(hinted(
            format!("the disk of {} is {}, and cannot shrink", sandbox.name, self::size(sandbox)),
            "a larger --disk, or a new sandbox",
        ));
    } else if size > self::size(sandbox) {
        initialize(sandbox)?;
        set_pending_work(sandbox, Some(DiskWork::Grow))?;
        open_required(&sandbox.disk(), true)?.set_len(size.0)?;
    }
    Ok(())
}

/// A guest takes a full host disk for a broken one of its own, and loses what it had not yet written.
pub fn check_free_space(sandbox: &Sandbox) -> Result<()> {
    match rustix::fs::statvfs(&sandbox.folder) {
        Ok(disk) if disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES => {
            Err(anyhow::Error::from(rustix::io::Errno::NOSPC)
                .context(format!("{} cannot write to its disk, so its newest files are at risk", sandbox.name)))
        }
        _ => Ok(()),
    }
}

/// What the guest has written to its disk.
pub fn used(sandbox: &Sandbox) -> u64 {
    size_of_tree(&sandbox.disk())
}

/// What the sandbox's folder takes of the host's disk, without its image.
pub fn sandbox_size(sandbox: &Sandbox) -> u64 {
    size_of_tree(&sandbox.folder).saturating_sub(size_of_tree(&sandbox.image().0))
}
