//! Containment by POSIX calls alone: a path is walked one name at a time, and the kernel never follows a link.

use super::{Metadata, Symlinks, os};
use rustix::fs::{self, CWD, Mode, OFlags};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use std::ffi::CString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

pub enum Reached {
    Descriptor(OwnedFd),
    Entry(Box<Entry>),
}

/// A file that is not open, by its name in a folder that is.
pub struct Entry {
    pub folder: OwnedFd,
    pub name: CString,
    pub found: Metadata,
}

impl Entry {
    /// Its metadata now. `STALE` if another file has the name.
    pub fn check(&self) -> Result<Metadata> {
        Some(Metadata::at(&self.folder, &*self.name)?).filter(|now| now.is_same_file(&self.found)).ok_or(Errno::STALE)
    }

    /// `flags` must not change the file, since it is known to be the right one only afterwards.
    pub fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        self.confirm(open_entry(&self.folder, self.name.as_bytes(), flags))
    }

    /// Opens it as a folder to look up names in.
    pub fn enter(&self) -> Result<OwnedFd> {
        if !self.found.kind().is_dir() {
            return Err(Errno::NOTDIR);
        }
        self.confirm(enter(self.folder.as_fd(), self.name.as_bytes()))
    }

    fn confirm(&self, opened: Result<OwnedFd>) -> Result<OwnedFd> {
        match opened {
            Ok(file) if Metadata::of(&file)?.is_same_file(&self.found) => Ok(file),
            Ok(_) => Err(Errno::STALE),
            Err(error) => self.check().and(Err(error)),
        }
    }
}

/// Opens one name. It follows no link, and does not wait if a FIFO has taken the name.
pub fn open_entry(folder: impl AsFd, name: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    fs::openat(folder, name, flags, Mode::empty())
}

/// Opens the folder `name` to look up names in it, for which it need not be readable. `LOOP` for a link.
fn enter(folder: BorrowedFd<'_>, name: &[u8]) -> Result<OwnedFd> {
    let opened = match open_entry(folder, name, OFlags::RDONLY | OFlags::DIRECTORY) {
        Err(Errno::ACCESS | Errno::PERM) => open_entry(folder, name, os::SEARCH),
        opened => opened,
    };
    match opened {
        Err(Errno::NOTDIR) if Metadata::at(folder, name).is_ok_and(|found| found.kind().is_symlink()) => {
            Err(Errno::LOOP)
        }
        opened => opened,
    }
}

/// What `name` is in the folder that `folders` lead to from `root`. Only a readable folder is opened.
pub fn reach(root: BorrowedFd<'_>, folders: &[&[u8]], name: &[u8]) -> Result<Reached> {
    if folders.iter().chain([&name]).any(|name| *name == b".." || name.contains(&b'/')) {
        return Err(Errno::XDEV);
    }
    let mut reached: Option<OwnedFd> = None;
    for name in folders {
        reached = Some(enter(reached.as_ref().map_or(root, AsFd::as_fd), name)?);
    }
    let folder = reached.as_ref().map_or(root, AsFd::as_fd);
    match open_entry(folder, name, OFlags::RDONLY | OFlags::DIRECTORY) {
        Ok(opened) => return Ok(Reached::Descriptor(opened)),
        Err(Errno::NOENT) => return Err(Errno::NOENT),
        // The entry's metadata says what it is instead, or gives the error again.
        Err(_) => {}
    }
    let found = Metadata::at(folder, name)?;
    let name = CString::new(name).map_err(|_| Errno::INVAL)?;
    let folder = reached.map_or_else(|| fcntl_dupfd_cloexec(root, 0), Ok)?;
    Ok(Reached::Entry(Box::new(Entry { folder, name, found })))
}

/// See [`super::open_root`].
pub fn open_root(path: &Path) -> Result<OwnedFd> {
    let (Some(above), Some(name)) = (path.parent(), path.file_name()) else {
        return enter_all(path);
    };
    match reach(enter_all(above)?.as_fd(), &[], name.as_bytes())? {
        Reached::Descriptor(folder) => Ok(folder),
        Reached::Entry(entry) if entry.found.kind().is_symlink() => Err(Errno::LOOP),
        Reached::Entry(entry) if entry.found.kind().is_file() => entry.open(OFlags::RDONLY),
        Reached::Entry(entry) => entry.enter(),
    }
}

fn enter_all(path: &Path) -> Result<OwnedFd> {
    let start = enter(CWD, if path.is_absolute() { b"/" } else { b"." })?;
    path.strip_prefix("/").unwrap_or(path).iter().try_fold(start, |folder, name| enter(folder.as_fd(), name.as_bytes()))
}

/// See [`super::open_beneath`]. A `..` goes back to a folder that is still open, so no move can lead it outside.
pub fn open_beneath(root: BorrowedFd<'_>, path: &Path, flags: OFlags, symlinks: Symlinks) -> Result<OwnedFd> {
    let mut pending = Vec::new();
    push_names(&mut pending, path.as_os_str().as_bytes())?;
    let mut entered = Vec::<OwnedFd>::new();
    let mut links = 0;
    while let Some(name) = pending.pop() {
        if name == b".." {
            entered.pop().ok_or(Errno::XDEV)?;
            continue;
        }
        let folder = entered.last().map_or(root, AsFd::as_fd);
        let opened = if pending.is_empty() { open_entry(folder, &name, flags) } else { enter(folder, &name) };
        match opened {
            Ok(file) if pending.is_empty() => return Ok(file),
            Ok(folder) => entered.push(folder),
            Err(Errno::LOOP) if symlinks == Symlinks::FollowWithin && links < MAX_LINKS => {
                links += 1;
                push_names(&mut pending, fs::readlinkat(folder, &name[..], Vec::new())?.as_bytes())?;
            }
            Err(error) => return Err(error),
        }
    }
    open_entry(entered.last().map_or(root, AsFd::as_fd), b".", flags)
}

/// So that the first name of `path` is the next to be popped.
fn push_names(pending: &mut Vec<Vec<u8>>, path: &[u8]) -> Result<()> {
    match path.first() {
        None => return Err(Errno::NOENT),
        Some(b'/') => return Err(Errno::XDEV),
        Some(_) => {}
    }
    pending.extend(path.rsplit(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")).map(Vec::from));
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::fs::{FileRef, Metadata, RenameMode, Symlinks, open_beneath, open_root, rename};
    use rustix::fs::{AtFlags, CWD, Mode, OFlags, Timestamps};
    use std::fs;
    use std::io::{Write, read_to_string};
    use std::os::unix::fs::symlink;
    use std::sync::atomic::{AtomicBool, Ordering};
    use std::time::{Duration, Instant};

    /// Does all that a [`FileRef`] can to `sub/file`, and returns what it has read. Any of it may lose the race.
    fn use_file(root: &std::os::fd::OwnedFd) -> Vec<Vec<u8>> {
        let opened = open_beneath(root, "sub/file", Symlinks::FollowWithin).and_then(read_to_string);
        let mut read = Vec::from_iter(opened.map(String::into_bytes));
        let Ok((file, found)) = FileRef::with_metadata(root, &[b"sub", b"file"]) else { return read };
        if found.kind().is_file() {
            read.extend(file.read(100));
            let _ = file.reopen(OFlags::WRONLY).map(|mut file| file.write_all(b"inside"));
            let _ = file.set_mode(Mode::RWXU);
            let _ =
                file.set_times(&Timestamps { last_access: Default::default(), last_modification: Default::default() });
            if file.hard_link(root, "linked".as_ref()).is_ok() {
                read.extend(FileRef::beneath(root, &[b"linked"]).unwrap().read(100));
                rustix::fs::unlinkat(root, "linked", AtFlags::empty()).unwrap();
            }
        }
        read
    }

    #[test]
    fn a_link_that_is_swapped_in_at_any_moment_leads_nothing_outside() {
        let top = tempfile::tempdir().unwrap();
        let top = top.path().canonicalize().unwrap();
        for (folder, content) in [("share/sub", "inside"), ("outside", "secret")] {
            fs::create_dir_all(top.join(folder)).unwrap();
            fs::write(top.join(folder).join("file"), content).unwrap();
        }
        symlink(top.join("outside"), top.join("share/sub-link")).unwrap();
        symlink(top.join("outside/file"), top.join("share/sub/file-link")).unwrap();
        let outside = || Metadata::at(CWD, top.join("outside/file")).map(|it| (it.mode, it.modified, it.changed));
        let before = outside().unwrap();
        let [root, sub] = ["share", "share/sub"].map(|path| open_root(&top.join(path)).unwrap());
        let is_done = AtomicBool::new(false);
        let read = std::thread::scope(|scope| {
            for (folder, name, link) in [(&root, "sub", "sub-link"), (&sub, "file", "file-link")] {
                let is_done = &is_done;
                scope.spawn(move || {
                    while !is_done.load(Ordering::Relaxed) {
                        rename((folder, name), (folder, link), RenameMode::Exchange).unwrap();
                    }
                });
            }
            let race = scope.spawn(|| {
                let start = Instant::now();
                let mut read = Vec::new();
                while start.elapsed() < Duration::from_secs(if read.len() < 1000 { 30 } else { 1 }) {
                    read.extend(use_file(&root));
                }
                read
            });
            let read = race.join();
            is_done.store(true, Ordering::Relaxed);
            read.unwrap()
        });
        assert!(!read.is_empty() && read.iter().all(|content| content == b"inside"));
        assert_eq!(outside(), Ok(before));
    }
}
