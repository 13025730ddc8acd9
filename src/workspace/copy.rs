//! Copies files, and puts a new file in a share in one step.

use crate::rooted_dirs::RootedDirs;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::io::{Errno, Result};
use sbx_base::progress::Step;
use sbx_host::fs::{FileRef, Metadata, RenameMode, SeekTo, errno};
use std::fs::File;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::Path;

/// sbx's own files on their way into a share. No guest sees them.
pub const TEMPORARY: &str = ".sbx-landing-";

/// Progress is reported this often.
const COPY_CHUNK: u64 = 64 << 20;

/// Whether a new file's content is on the disk before it takes the old one's place.
#[derive(Clone, Copy, PartialEq)]
pub enum Durability {
    Synced,
    Buffered,
}

/// For a caller who has an error to return already.
fn remove_unfinished(folder: impl AsFd, name: &str) {
    if let Err(error) = fs::unlinkat(folder, name, AtFlags::empty()) {
        tracing::warn!(%error, name, "cannot delete an unfinished copy");
    }
}

/// Tries names until `make` finds one free.
pub fn with_new_name<T>(mut make: impl FnMut(u64) -> Result<T>) -> Result<(u64, T)> {
    let mut number = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    loop {
        match make(number) {
            Err(Errno::EXIST) => number += 1,
            other => return other.map(|made| (number, made)),
        }
    }
}

/// What a new file is made from.
pub enum Source<'a> {
    /// These bytes of a regular file, or the whole of a link or a pipe.
    Part {
        file: &'a FileRef,
        range: Range<u64>,
        progress: Option<&'a dyn Step>,
    },
    Bytes(&'a [u8]),
    Link(&'a [u8]),
}

impl<'a> Source<'a> {
    /// A link's target or a file's content, as `mode` says.
    pub fn of(bytes: &'a [u8], mode: u16) -> Self {
        if sbx_host::fs::file_type(mode).is_symlink() { Self::Link(bytes) } else { Self::Bytes(bytes) }
    }

    /// All of `file`, or something of its kind with `content`.
    pub fn like(file: &'a FileRef, content: Option<&'a [u8]>) -> Result<Self> {
        let found = file.metadata()?;
        Ok(match (found.kind(), content) {
            (FileType::RegularFile, Some(bytes)) => Self::Bytes(bytes),
            (FileType::Symlink, Some(target)) => Self::Link(target),
            _ => Self::Part { file, range: 0..found.size, progress: None },
        })
    }

    /// At most; holes take no room.
    pub fn bytes_on_disk(&self) -> Result<u64> {
        match self {
            Self::Part { file, range, .. } => Ok((range.end - range.start).min(file.metadata()?.blocks * 512)),
            Self::Bytes(bytes) | Self::Link(bytes) => Ok(bytes.len() as u64),
        }
    }
}

/// Keeps the holes, and shares the blocks where the file system can.
fn copy_bytes(source: &File, mut target: &File, range: &Range<u64>, progress: Option<&dyn Step>) -> Result<()> {
    let mut done = range.start;
    while done < range.end {
        let start = match sbx_host::fs::seek(source, SeekTo::Data, done) {
            Ok(start) if start < range.end => start,
            Ok(_) | Err(Errno::NXIO) => break,
            Err(error) => return Err(error),
        };
        let end = sbx_host::fs::seek(source, SeekTo::Hole, start)?.min(range.end).min(start + COPY_CHUNK);
        fs::seek(source, SeekFrom::Start(start))?;
        fs::seek(target, SeekFrom::Start(start - range.start))?;
        std::io::copy(&mut source.take(end - start), &mut target).map_err(errno)?;
        if let Some(progress) = progress {
            progress.advance(end - done);
        }
        done = end;
    }
    fs::ftruncate(target, range.end - range.start)
}

/// Makes `name` from `source`. A regular file is returned open.
pub fn duplicate(source: &Source<'_>, folder: impl AsFd, name: &str, mode: u16) -> Result<Option<File>> {
    let mode = sbx_host::fs::permissions(mode);
    let create = |fill: &dyn Fn(&File) -> Result<()>| {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(fs::openat(&folder, name, flags, Mode::RUSR | Mode::WUSR)?);
        let filled = fill(&file).and_then(|()| fs::fchmod(&file, mode));
        filled.map(|()| Some(file)).inspect_err(|_| remove_unfinished(&folder, name))
    };
    match source {
        Source::Bytes(bytes) => create(&|mut file| file.write_all(bytes).map_err(errno)),
        Source::Link(target) => fs::symlinkat(*target, &folder, name).map(|()| None),
        Source::Part { file: original, range, progress } => {
            let found = original.metadata()?;
            match found.kind() {
                FileType::RegularFile => {
                    create(&|file| copy_bytes(&read_anyway(original, &found)?, file, range, *progress))
                }
                FileType::Symlink => fs::symlinkat(original.read(0)?, &folder, name).map(|()| None),
                // A socket's name holds nothing, and an empty file keeps it taken just as well.
                FileType::Socket if sbx_host::is_portable() => create(&|_| Ok(())),
                kind @ (FileType::Fifo | FileType::Socket) => {
                    sbx_host::fs::make_node(&folder, name, kind, mode).map(|()| None)
                }
                _ => Err(Errno::PERM),
            }
        }
    }
}

/// Opens a file even without read permission. Its owner may delete such a file, so undo has to copy it too.
pub fn read_anyway(source: &FileRef, found: &Metadata) -> Result<File> {
    let set_mode = |mode: u16| source.set_mode(sbx_host::fs::permissions(mode));
    source.reopen(OFlags::RDONLY).or_else(|error| {
        set_mode(found.mode | 0o400).map_err(|_| error)?;
        let file = source.reopen(OFlags::RDONLY);
        set_mode(found.mode).and(file)
    })
}

pub fn make_folders(folders: &RootedDirs, path: &Path) -> Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|folder| folders.is_absent(folder)).collect();
    missing.into_iter().rev().try_for_each(|path| {
        // The file server has no umask, so a folder takes the permissions of the one above.
        let (folder, name) = folders.parent(path)?;
        fs::mkdirat(&folder, name, sbx_host::fs::permissions(Metadata::of(&folder)?.mode & 0o775 | 0o700))
    })
}

/// Puts a copy of `source` at `path` in one step. What was there is replaced, not written to, so its other names keep
/// it.
pub fn land(
    folders: &RootedDirs,
    path: &Path,
    source: &FileRef,
    mode: u16,
    content: Option<&[u8]>,
    durability: Durability,
) -> Result<()> {
    land_from(folders, path, &Source::like(source, content)?, mode, durability)
}

/// Puts a file with these bytes at `path` in one step, and makes its folders if need be.
pub fn write_file(folders: &RootedDirs, path: &Path, bytes: &[u8], mode: u16) -> Result<()> {
    make_folders(folders, path.parent().unwrap_or(path))?;
    land_from(folders, path, &Source::Bytes(bytes), mode, Durability::Buffered)
}

pub fn land_from(
    folders: &RootedDirs,
    path: &Path,
    source: &Source<'_>,
    mode: u16,
    durability: Durability,
) -> Result<()> {
    let (folder, name) = folders.parent(path)?;
    let (number, file) = with_new_name(|number| duplicate(source, &folder, &format!("{TEMPORARY}{number}"), mode))?;
    let temporary = format!("{TEMPORARY}{number}");
    let put_in_place = || {
        if let Some(file) = file
            && durability == Durability::Synced
        {
            sbx_host::fs::sync_file(file)?;
        }
        sbx_host::fs::rename((&folder, &temporary), (&folder, name), RenameMode::Replace)
    };
    put_in_place().inspect_err(|_| remove_unfinished(&folder, &temporary))
}
