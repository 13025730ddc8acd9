//! Refers to a file of any type without opening it, so that what was checked is what is used.

use super::metadata::Metadata;
use super::walk::{self, Entry, Reached};
use super::{errno, os};
use rustix::fs::{self, AtFlags, CWD, FileType, Mode, OFlags, SeekFrom, Timestamps};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// A file, a folder, or a symbolic link itself. No method follows a link, or opens a device or a FIFO.
///
/// Linux has a descriptor for any of them. On the portable path most are a name in an open folder, and a method fails
/// with `NOENT` or `STALE` once the file has lost that name.
pub struct FileRef(Reached);

impl FileRef {
    /// What `names` lead to from `root`. `LOOP` if any but the last is a symbolic link.
    pub fn beneath(root: impl AsFd, names: &[&[u8]]) -> Result<Self> {
        match names.split_last() {
            None => Self::of_open(root),
            #[cfg(target_os = "linux")]
            Some(_) if !crate::is_portable() => os::refer_to(root.as_fd(), names).map(Reached::Descriptor).map(Self),
            Some((name, folders)) => walk::reach(root.as_fd(), folders, name).map(Self),
        }
    }

    /// The same with its metadata, which no change of its name can come between.
    #[inline]
    pub fn with_metadata(root: impl AsFd, names: &[&[u8]]) -> Result<(Self, Metadata)> {
        let file = Self::beneath(root, names)?;
        let metadata = match &file.0 {
            Reached::Descriptor(file) => Metadata::of(file)?,
            Reached::Entry(entry) => entry.found,
        };
        Ok((file, metadata))
    }

    /// The file that is open as `file`, even if it has no name left.
    #[inline]
    pub fn of_open(file: impl AsFd) -> Result<Self> {
        fcntl_dupfd_cloexec(file, 0).map(Reached::Descriptor).map(Self)
    }

    #[inline]
    pub fn metadata(&self) -> Result<Metadata> {
        match &self.0 {
            Reached::Descriptor(file) => Metadata::of(file),
            Reached::Entry(entry) => entry.check(),
        }
    }

    /// Of the entry `name` in this folder.
    #[inline]
    pub fn metadata_at(&self, name: impl rustix::path::Arg) -> Result<Metadata> {
        match &self.0 {
            Reached::Descriptor(folder) => Metadata::at(folder, name),
            Reached::Entry(entry) => Metadata::at(entry.enter()?, name),
        }
    }

    /// Opens for reading the entry `name` in this folder, which was just seen to be a regular file. It may be something
    /// else by now, so check before reading.
    pub fn open_file_at(&self, name: &[u8]) -> Result<File> {
        match &self.0 {
            Reached::Descriptor(folder) => walk::open_entry(folder, name, OFlags::RDONLY),
            Reached::Entry(entry) => walk::open_entry(entry.enter()?, name, OFlags::RDONLY),
        }
        .map(File::from)
    }

    /// How this folder spells the entry that `name` leads to. `None` if only a listing can tell, as on Linux.
    #[cfg_attr(not(target_os = "macos"), expect(unused_variables))]
    pub fn stored_name(&self, name: &[u8]) -> Option<Vec<u8>> {
        match &self.0 {
            #[cfg(target_os = "macos")]
            Reached::Descriptor(folder) => os::stored_name(folder.as_fd(), &std::ffi::CString::new(name).ok()?),
            _ => None,
        }
    }

    pub fn try_clone(&self) -> Result<Self> {
        match &self.0 {
            Reached::Descriptor(file) => Self::of_open(file),
            Reached::Entry(entry) => {
                let folder = fcntl_dupfd_cloexec(&entry.folder, 0)?;
                Ok(Self(Reached::Entry(Box::new(Entry { folder, name: entry.name.clone(), found: entry.found }))))
            }
        }
    }

    /// For `openat`, `mkdirat` and the like. If this is no folder, either it or they fail with `NOTDIR`.
    #[inline]
    pub fn into_folder(self) -> Result<OwnedFd> {
        match self.0 {
            Reached::Descriptor(folder) => Ok(folder),
            Reached::Entry(entry) => entry.enter(),
        }
    }

    /// Some descriptor on the same file system, to ask for its size and free space.
    #[inline]
    pub fn file_system(&self) -> BorrowedFd<'_> {
        match &self.0 {
            Reached::Descriptor(file) => file.as_fd(),
            Reached::Entry(entry) => entry.folder.as_fd(),
        }
    }

    /// Opens a regular file or a folder anew, with an offset and an access mode of its own.
    ///
    /// `NXIO` for a device, a FIFO or a socket: to open one would reach beyond the file system. On the portable path,
    /// a file from [`Self::of_open`] only gives a duplicate of that descriptor, rewound, or `ACCESS` if its mode will
    /// not do.
    pub fn reopen(&self, flags: OFlags) -> Result<File> {
        self.reopen_as(self.metadata()?.kind(), flags)
    }

    fn reopen_as(&self, kind: FileType, flags: OFlags) -> Result<File> {
        let flags = flags | OFlags::CLOEXEC;
        match (&self.0, self.lasting_path()) {
            _ if !kind.is_file() && !kind.is_dir() => Err(Errno::NXIO),
            (_, Some(path)) => fs::openat(CWD, path, flags, Mode::empty()),
            (Reached::Entry(entry), _) => entry.open(flags),
            (Reached::Descriptor(folder), _) if kind.is_dir() => match fs::openat(folder, c".", flags, Mode::empty()) {
                // It may be read, but not searched.
                Err(Errno::ACCESS) => duplicate(folder, flags),
                opened => opened,
            },
            (Reached::Descriptor(_), _) if flags.contains(OFlags::DIRECTORY) => Err(Errno::NOTDIR),
            (Reached::Descriptor(file), _) => duplicate(file, flags),
        }
        .map(File::from)
    }

    /// A path that leads to this very file for as long as this is kept. The portable path has none.
    pub fn lasting_path(&self) -> Option<String> {
        match &self.0 {
            #[cfg(target_os = "linux")]
            Reached::Descriptor(file) if !crate::is_portable() => Some(os::path_to(file)),
            _ => None,
        }
    }

    pub fn read_link(&self) -> Result<Vec<u8>> {
        let target = match &self.0 {
            Reached::Descriptor(link) => fs::readlinkat(link, c"", Vec::new())?,
            Reached::Entry(entry) => {
                let target = fs::readlinkat(&entry.folder, &*entry.name, Vec::new());
                entry.check().and(target)?
            }
        };
        Ok(target.into_bytes())
    }

    /// A file's content, or a link's target. `FBIG` if a file has more than `limit` bytes.
    pub fn read(&self, limit: u64) -> Result<Vec<u8>> {
        let found = self.metadata()?;
        if found.kind().is_symlink() {
            return self.read_link();
        }
        let mut bytes = Vec::with_capacity(found.size.min(limit) as usize + 1);
        let file = self.reopen_as(found.kind(), OFlags::RDONLY)?;
        file.take(limit + 1).read_to_end(&mut bytes).map_err(errno)?;
        if bytes.len() as u64 > limit { Err(Errno::FBIG) } else { Ok(bytes) }
    }

    pub fn set_mode(&self, mode: Mode) -> Result<()> {
        match (&self.0, self.lasting_path()) {
            (_, Some(path)) => fs::chmodat(CWD, path, mode, AtFlags::empty()),
            (Reached::Descriptor(file), _) => fs::fchmod(file, mode),
            (Reached::Entry(entry), _) => {
                entry.check()?;
                os::set_mode_at(entry.folder.as_fd(), &entry.name, mode)
            }
        }
    }

    pub fn set_times(&self, times: &Timestamps) -> Result<()> {
        match (&self.0, self.lasting_path()) {
            (_, Some(path)) => fs::utimensat(CWD, path, times, AtFlags::empty()),
            (Reached::Descriptor(file), _) => fs::futimens(file, times),
            (Reached::Entry(entry), _) => {
                entry.check()?;
                fs::utimensat(&entry.folder, &*entry.name, times, AtFlags::SYMLINK_NOFOLLOW)
            }
        }
    }

    /// Gives the file the further name `name` in `folder`.
    pub fn hard_link(&self, folder: impl AsFd, name: &OsStr) -> Result<()> {
        match (&self.0, self.lasting_path()) {
            (_, Some(path)) => fs::linkat(CWD, path, folder, name, AtFlags::SYMLINK_FOLLOW),
            (Reached::Descriptor(_), _) => Err(Errno::PERM),
            (Reached::Entry(entry), _) => {
                entry.check()?;
                fs::linkat(&entry.folder, &*entry.name, &folder, name, AtFlags::empty())?;
                if Metadata::at(&folder, name)?.is_same_file(&entry.found) {
                    return Ok(());
                }
                // Another file took the old name meanwhile, and must not get the new one.
                fs::unlinkat(&folder, name, AtFlags::empty()).and(Err(Errno::STALE))
            }
        }
    }
}

fn duplicate(file: &OwnedFd, flags: OFlags) -> Result<OwnedFd> {
    let access = fs::fcntl_getfl(file)? & OFlags::RWMODE;
    if flags.contains(OFlags::APPEND) || (access != OFlags::RDWR && access != flags & OFlags::RWMODE) {
        return Err(Errno::ACCESS);
    }
    fs::seek(file, SeekFrom::Start(0)).map_err(|_| Errno::ACCESS)?;
    fcntl_dupfd_cloexec(file, 0)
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
    fn a_root_that_is_one_file_can_be_read_again_and_again() {
        let (folder, _) = root();
        let root = open_root(&folder.path().canonicalize().unwrap().join("sub/file")).unwrap();
        assert_eq!([(); 2].map(|()| FileRef::beneath(&root, &[]).unwrap().read(10).unwrap()), [b"content"; 2]);
    }

    #[test]
    fn a_file_that_takes_the_name_is_never_used_in_its_place() {
        let (folder, root) = root();
        let file = FileRef::beneath(&root, &[b"sub", b"file"]).unwrap();
        std::fs::write(folder.path().join("other"), "other").unwrap();
        std::fs::rename(folder.path().join("other"), folder.path().join("sub/file")).unwrap();
        assert_eq!(file.read(10), if crate::is_portable() { Err(Errno::STALE) } else { Ok(b"content".into()) });
    }

    #[test]
    fn a_fifo_is_not_opened() {
        let (_folder, root) = root();
        make_node(&root, "fifo", FileType::Fifo, Mode::RUSR).unwrap();
        let fifo = FileRef::beneath(&root, &[b"fifo"]).unwrap();
        assert_eq!(fifo.reopen(OFlags::RDONLY).err(), Some(Errno::NXIO));
    }
}
