//! Refers to a file of any type without opening it, so that what was checked is what is used.

use super::errno;
use super::metadata::Metadata;
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Timestamps};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

/// Below `PATH_MAX` even if every name is as long as it can be.
const NAMES_PER_CALL: usize = 15;

/// A file, a folder, or a symbolic link itself. No method follows a link, or opens a device or a FIFO.
///
/// It is not `AsFd`, since not every system has a descriptor for a file that is not open.
pub struct FileRef(OwnedFd);

impl FileRef {
    /// What `names` lead to from `root`. `LOOP` if any but the last is a symbolic link.
    pub fn beneath(root: impl AsFd, names: &[&[u8]]) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        let mut reached: Option<OwnedFd> = None;
        for steps in names.chunks(NAMES_PER_CALL) {
            let from = reached.as_ref().map_or(root.as_fd(), AsFd::as_fd);
            reached = Some(fs::openat2(from, steps.join(&b'/'), flags, Mode::empty(), resolve)?);
        }
        match reached {
            Some(reached) => Ok(Self(reached)),
            None => Self::of_open(root),
        }
    }

    /// The file that is open as `file`, even if it has no name left.
    #[inline]
    pub fn of_open(file: impl AsFd) -> Result<Self> {
        fcntl_dupfd_cloexec(file, 0).map(Self)
    }

    #[inline]
    pub fn metadata(&self) -> Result<Metadata> {
        Metadata::of(&self.0)
    }

    /// Of the entry `name` in this folder.
    #[inline]
    pub fn metadata_at(&self, name: impl rustix::path::Arg) -> Result<Metadata> {
        Metadata::at(&self.0, name)
    }

    /// Opens for reading the entry `name` in this folder, which was just seen to be a regular file. It may be something
    /// else by now, so check before reading.
    pub fn open_file_at(&self, name: &[u8]) -> Result<File> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        Ok(fs::openat(&self.0, name, flags, Mode::empty())?.into())
    }

    pub fn try_clone(&self) -> Result<Self> {
        Self::of_open(&self.0)
    }

    /// For `openat`, `mkdirat` and the like, which fail with `NOTDIR` if this is no folder.
    #[inline]
    pub fn into_folder(self) -> OwnedFd {
        self.0
    }

    /// Some descriptor on the same file system, to ask for its size and free space.
    #[inline]
    pub fn file_system(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    /// See [`reopen`].
    #[inline]
    pub fn reopen(&self, flags: OFlags) -> Result<File> {
        reopen(&self.0, flags)
    }

    /// See [`path_to`].
    pub fn path(&self) -> String {
        path_to(&self.0)
    }

    #[inline]
    pub fn read_link(&self) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(&self.0, c"", Vec::new())?.into_bytes())
    }

    /// A file's content, or a link's target. `FBIG` if a file has more than `limit` bytes.
    pub fn read(&self, limit: u64) -> Result<Vec<u8>> {
        let found = self.metadata()?;
        if found.kind().is_symlink() {
            return self.read_link();
        }
        let mut bytes = Vec::with_capacity(found.size.min(limit) as usize + 1);
        let file = reopen_as(&self.0, found.kind(), OFlags::RDONLY)?;
        file.take(limit + 1).read_to_end(&mut bytes).map_err(errno)?;
        if bytes.len() as u64 > limit { Err(Errno::FBIG) } else { Ok(bytes) }
    }

    pub fn set_mode(&self, mode: Mode) -> Result<()> {
        fs::chmodat(CWD, self.path(), mode, AtFlags::empty())
    }

    pub fn set_times(&self, times: &Timestamps) -> Result<()> {
        fs::utimensat(CWD, self.path(), times, AtFlags::empty())
    }

    /// Gives the file the further name `name` in `folder`.
    pub fn hard_link(&self, folder: impl AsFd, name: &OsStr) -> Result<()> {
        fs::linkat(CWD, self.path(), folder, name, AtFlags::SYMLINK_FOLLOW)
    }
}

/// A path that leads to this very file while it stays open, for a library that takes only paths.
pub fn path_to(file: impl AsFd) -> String {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd())
}

/// Where an open file or a root is now, after any rename. `None` if it was deleted.
pub fn current_path(file: impl AsFd) -> Option<PathBuf> {
    let is_linked = fs::fstat(&file).is_ok_and(|found| found.st_nlink > 0);
    std::fs::read_link(path_to(file)).ok().filter(|_| is_linked)
}

/// Opens a regular file or a folder anew, with an offset and an access mode of its own.
///
/// `NXIO` for a device, a FIFO or a socket: to open one would reach beyond the file system.
pub fn reopen(file: impl AsFd, flags: OFlags) -> Result<File> {
    reopen_as(&file, Metadata::of(&file)?.kind(), flags)
}

fn reopen_as(file: impl AsFd, kind: FileType, flags: OFlags) -> Result<File> {
    match kind {
        FileType::RegularFile | FileType::Directory => {
            Ok(fs::openat(CWD, path_to(&file), flags | OFlags::CLOEXEC, Mode::empty())?.into())
        }
        _ => Err(Errno::NXIO),
    }
}

#[cfg(test)]
mod tests {
    use super::super::{make_node, open_root};
    use super::*;

    fn root() -> (tempfile::TempDir, OwnedFd) {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("sub")).unwrap();
        std::fs::write(folder.path().join("sub/file"), "content").unwrap();
        std::os::unix::fs::symlink("sub", folder.path().join("link")).unwrap();
        let root = open_root(&folder.path().canonicalize().unwrap()).unwrap();
        (folder, root)
    }

    #[test]
    fn a_link_is_referred_to_but_never_passed_through() {
        let (_folder, root) = root();
        assert_eq!(FileRef::beneath(&root, &[b"link"]).unwrap().read(0).unwrap(), b"sub");
        assert_eq!(FileRef::beneath(&root, &[b"link", b"file"]).err(), Some(Errno::LOOP));
    }

    #[test]
    fn no_names_lead_above_the_root() {
        let (_folder, root) = root();
        assert!(FileRef::beneath(&root, &[b"sub", b"..", b".."]).is_err());
    }

    #[test]
    fn reading_stops_at_the_limit() {
        let (_folder, root) = root();
        let file = FileRef::beneath(&root, &[b"sub", b"file"]).unwrap();
        assert_eq!([7, 6].map(|limit| file.read(limit)), [Ok(b"content".to_vec()), Err(Errno::FBIG)]);
    }

    #[test]
    fn a_fifo_is_not_opened() {
        let (_folder, root) = root();
        make_node(&root, "fifo", FileType::Fifo, Mode::RUSR).unwrap();
        let fifo = FileRef::beneath(&root, &[b"fifo"]).unwrap();
        assert_eq!(fifo.reopen(OFlags::RDONLY).err(), Some(Errno::NXIO));
    }
}
