//! Reaches host files by path, but only beneath a share's root and through no symbolic link.

use crate::share::Share;
use rustix::fs::{self, AtFlags, Dir, FileType, OFlags};
use rustix::io::{Errno, Result};
use sbx_host::fs::{FileRef, Metadata};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

const MAX_REREADS: usize = 3;

/// The path and the descriptor of each root.
pub struct RootedDirs(pub Vec<(PathBuf, OwnedFd)>);

impl RootedDirs {
    pub fn of<'a>(shares: impl IntoIterator<Item = &'a Share>) -> anyhow::Result<Self> {
        shares
            .into_iter()
            .map(|share| Ok((share.host.clone().into(), share.open()?)))
            .collect::<anyhow::Result<_>>()
            .map(Self)
    }

    /// One folder that need not be a share.
    pub fn at(root: &Path) -> std::io::Result<Self> {
        Ok(Self(vec![(root.into(), File::open(root)?.into())]))
    }

    pub fn try_clone(&self) -> std::io::Result<Self> {
        self.0
            .iter()
            .map(|(path, root)| Ok((path.clone(), root.try_clone()?)))
            .collect::<std::io::Result<_>>()
            .map(Self)
    }

    /// The outermost share that holds `path`.
    pub fn root_of(&self, path: &Path) -> Option<&(PathBuf, OwnedFd)> {
        self.0.iter().filter(|(root, _)| path.starts_with(root)).min_by_key(|(root, _)| root.as_os_str().len())
    }

    /// The root that holds `path`, and the names that lead there from it.
    fn route<'a>(&self, path: &'a Path) -> Result<(&OwnedFd, Vec<&'a [u8]>)> {
        let (root, descriptor) = self.root_of(path).ok_or(Errno::ACCESS)?;
        let names = path.components().skip(root.components().count());
        let names: Option<Vec<_>> =
            names.map(|part| matches!(part, Component::Normal(_)).then(|| part.as_os_str().as_bytes())).collect();
        Ok((descriptor, names.ok_or(Errno::INVAL)?))
    }

    pub fn open(&self, path: &Path) -> Result<FileRef> {
        self.route(path).and_then(|(root, names)| FileRef::beneath(root, &names))
    }

    /// The folder that holds `path`, and its name there.
    pub fn parent<'a>(&self, path: &'a Path) -> Result<(OwnedFd, &'a OsStr)> {
        let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.open(folder)?.into_folder()?, name))
    }

    pub fn unlink(&self, path: &Path, flags: AtFlags) -> Result<()> {
        self.parent(path).and_then(|(folder, name)| fs::unlinkat(folder, name, flags))
    }

    /// `None` if nothing is there.
    pub fn metadata(&self, path: &Path) -> Result<Option<Metadata>> {
        match self.route(path).and_then(|(root, names)| FileRef::with_metadata(root, &names)) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            other => other.map(|(_, metadata)| Some(metadata)),
        }
    }

    /// False if that cannot be told.
    pub fn is_absent(&self, path: &Path) -> bool {
        matches!(self.metadata(path), Ok(None))
    }

    pub fn read(&self, path: &Path, limit: u64) -> Result<Vec<u8>> {
        let read = || self.open(path)?.read(limit);
        // It was replaced just as it was opened.
        (0..MAX_REREADS).map(|_| read()).find(|outcome| *outcome != Err(Errno::STALE)).unwrap_or_else(read)
    }

    /// All but folders, at any depth. What cannot be listed is left out.
    pub fn files_beneath(&self, top: &Path) -> Vec<PathBuf> {
        let mut files = Vec::new();
        let mut pending = vec![top.to_owned()];
        while let Some(folder) = pending.pop() {
            for (name, kind) in self.list(&folder).unwrap_or_default() {
                if kind.is_dir() { pending.push(folder.join(name)) } else { files.push(folder.join(name)) }
            }
        }
        files
    }

    pub fn list(&self, path: &Path) -> Result<Vec<(OsString, FileType)>> {
        let folder = self.open(path)?.reopen(OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut entries = Vec::new();
        for entry in Dir::new(rustix::io::fcntl_dupfd_cloexec(&folder, 0)?)? {
            let entry = entry?;
            let kind = match entry.file_type() {
                FileType::Unknown => {
                    Metadata::at(&folder, entry.file_name()).map_or(FileType::Unknown, |found| found.kind())
                }
                known => known,
            };
            if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
                entries.push((OsString::from_vec(entry.file_name().to_bytes().into()), kind));
            }
        }
        Ok(entries)
    }
}
