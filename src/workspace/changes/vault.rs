//! Copies of files: the old versions that undo needs, and the guest's own versions of what is held.

use crate::protocol::STUB_MODE;
use crate::workspace::folders::{self, Folders, errno, kind, reopen, status};
use crate::workspace::guard::TEMPORARY;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, SeekFrom, Statx, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

/// Named by the time at which it was made, so that two processes need not agree on a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Object(pub u64);

pub struct Vault(pub OwnedFd);

/// Tries names until `make` finds one free.
fn with_new_name<T>(mut make: impl FnMut(u64) -> Result<T>) -> Result<(u64, T)> {
    let mut number = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
    loop {
        match make(number) {
            Err(Errno::EXIST) => number += 1,
            other => return other.map(|made| (number, made)),
        }
    }
}

/// Keeps the holes, and shares the blocks where the file system can.
fn copy_bytes(source: &File, mut target: &File, size: u64) -> Result<()> {
    let mut end = 0;
    while end < size {
        let start = match fs::seek(source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => break,
            other => other?,
        };
        end = fs::seek(source, SeekFrom::Hole(start))?;
        fs::seek(source, SeekFrom::Start(start)).and(fs::seek(target, SeekFrom::Start(start)))?;
        std::io::copy(&mut source.take(end - start), &mut target).map_err(errno)?;
    }
    fs::ftruncate(target, size)
}

/// Makes `name` like `source`, but with `mode`, and with `content` if that is given. A regular file is returned open.
fn duplicate(
    source: impl AsFd,
    folder: impl AsFd,
    name: &str,
    mode: u16,
    content: Option<&[u8]>,
) -> Result<Option<File>> {
    let (found, mode) = (status(&source, "")?, Mode::from_raw_mode(u32::from(mode) & 0o7777));
    match kind(&found) {
        FileType::RegularFile => {
            let mut file = File::from(fs::openat(
                &folder,
                name,
                OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC,
                Mode::RUSR | Mode::WUSR,
            )?);
            let filled = match content {
                Some(bytes) => file.write_all(bytes).map_err(errno),
                None => read_anyway(&source, &found).and_then(|source| copy_bytes(&source, &file, found.stx_size)),
            };
            filled
                .and_then(|()| fs::fchmod(&file, mode))
                .map(|()| Some(file))
                .inspect_err(|_| _ = fs::unlinkat(&folder, name, AtFlags::empty()))
        }
        FileType::Symlink => fs::symlinkat(
            content.map_or_else(|| folders::content(&source, 0), |target| Ok(target.into()))?,
            folder,
            name,
        )
        .map(|()| None),
        kind @ (FileType::Fifo | FileType::Socket) => fs::mknodat(folder, name, kind, mode, 0).map(|()| None),
        _ => Err(Errno::PERM),
    }
}

/// Its owner may delete a file that has no permissions, so it has to be copied too.
fn read_anyway(source: impl AsFd, found: &Statx) -> Result<File> {
    let set_mode = |mode: u16| {
        fs::chmodat(fs::CWD, folders::magic_path(&source), Mode::from_raw_mode(mode.into()), AtFlags::empty())
    };
    reopen(&source, OFlags::RDONLY).or_else(|error| {
        set_mode(found.stx_mode | 0o400).map_err(|_| error)?;
        let file = reopen(&source, OFlags::RDONLY);
        set_mode(found.stx_mode).and(file)
    })
}

/// With exactly this mode, whatever the umask.
fn make_folder(parent: &OwnedFd, name: &str, mode: u32) -> Result<()> {
    fs::mkdirat(parent, name, Mode::empty())?;
    fs::chmodat(parent, name, Mode::from_raw_mode(mode), AtFlags::empty())
}

fn modified(status: &Statx) -> Timespec {
    Timespec { tv_sec: status.stx_mtime.tv_sec, tv_nsec: status.stx_mtime.tv_nsec.into() }
}

fn set_times(folder: &OwnedFd, name: &str, time: Timespec) -> Result<()> {
    fs::utimensat(folder, name, &Timestamps { last_access: time, last_modification: time }, AtFlags::SYMLINK_NOFOLLOW)
}

impl Vault {
    pub fn make<T>(&self, mut make: impl FnMut(&OwnedFd, &str) -> Result<T>) -> Result<(Object, T)> {
        with_new_name(|number| make(&self.0, &number.to_string())).map(|(number, made)| (Object(number), made))
    }

    /// A copy of `source`, with its modification time. A regular file is returned open.
    pub fn add(&self, source: impl AsFd, mode: u16, content: Option<&[u8]>) -> Result<(Object, Option<File>)> {
        let time = modified(&status(&source, "")?);
        self.make(|folder, name| {
            let file = duplicate(&source, folder, name, mode, content)?;
            set_times(folder, name, time).map(|()| file)
        })
    }

    /// An empty folder. The guest tells one stub from another by its modification time, so that is its number.
    pub fn add_stub(&self) -> Result<Object> {
        let (object, ()) = self.make(|folder, name| make_folder(folder, name, STUB_MODE))?;
        let time = Timespec { tv_sec: (object.0 / 1_000_000_000) as i64, tv_nsec: (object.0 % 1_000_000_000) as i64 };
        set_times(&self.0, &object.0.to_string(), time).map(|()| object)
    }

    /// Gives `other` the same object, with the same name and modification time.
    pub fn copy_to(&self, other: &Self, object: Object) -> Result<()> {
        let (source, name) = (self.open(object)?, object.0.to_string());
        let found = status(&source, "")?;
        if kind(&found).is_dir() {
            make_folder(&other.0, &name, u32::from(found.stx_mode) & 0o7777)?;
        } else {
            duplicate(&source, &other.0, &name, found.stx_mode, None)?;
        }
        set_times(&other.0, &name, modified(&found))
    }

    pub fn open(&self, object: Object) -> Result<OwnedFd> {
        folders::walk(&self.0, &[object.0.to_string().as_bytes()])
    }

    pub fn remove(&self, object: Object) {
        let _ = [AtFlags::empty(), AtFlags::REMOVEDIR].map(|flags| fs::unlinkat(&self.0, object.0.to_string(), flags));
    }
}

/// Puts a copy of `source` at `path` in one step. What was there is replaced, not written to, so its other names keep it.
pub fn land(
    folders: &Folders,
    path: &Path,
    source: impl AsFd,
    mode: u16,
    content: Option<&[u8]>,
    durably: bool,
) -> Result<()> {
    let (folder, name) = folders.parent(path)?;
    let (number, file) =
        with_new_name(|number| duplicate(&source, &folder, &format!("{TEMPORARY}{number}"), mode, content))?;
    let temporary = format!("{TEMPORARY}{number}");
    let landed = file
        .filter(|_| durably)
        .map_or(Ok(()), fs::fsync)
        .and_then(|()| fs::renameat_with(&folder, &temporary, &folder, name, fs::RenameFlags::empty()));
    landed.inspect_err(|_| _ = fs::unlinkat(&folder, &temporary, AtFlags::empty()))
}
