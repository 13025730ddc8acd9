//! The blob store, `vault/`: the old versions that undo needs, and the guest's own versions of what is held.

use crate::copy::{Source, duplicate, with_new_name};
use rustix::fs::{self, AtFlags, Mode, Timespec, Timestamps};
use rustix::io::{Errno, Result};
use sbx_host::fs::{FileRef, Metadata};
use sbx_protocol::STUB_MODE;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::os::fd::OwnedFd;

/// The folder of the copies.
pub const BLOB_STORE_FOLDER: &str = "vault";

/// Named by the time at which it was made, so that two processes need not agree on a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Object(pub u64);

pub struct BlobStore(pub OwnedFd);

/// With exactly this mode, whatever the umask.
fn make_folder(parent: &OwnedFd, name: &str, mode: u16) -> Result<()> {
    fs::mkdirat(parent, name, Mode::empty())?;
    fs::chmodat(parent, name, sbx_host::fs::permissions(mode), AtFlags::empty())
}

fn set_times(folder: &OwnedFd, name: &str, time: Timespec) -> Result<()> {
    fs::utimensat(folder, name, &Timestamps { last_access: time, last_modification: time }, AtFlags::SYMLINK_NOFOLLOW)
}

impl BlobStore {
    pub fn make<T>(&self, mut make: impl FnMut(&OwnedFd, &str) -> Result<T>) -> Result<(Object, T)> {
        with_new_name(|number| make(&self.0, &number.to_string())).map(|(number, made)| (Object(number), made))
    }

    /// A copy of `source`, with its modification time.
    pub fn add(&self, source: &FileRef, mode: u16, content: Option<&[u8]>) -> Result<Object> {
        let time = source.metadata()?.modified.into();
        let (object, _) = self.put(&Source::like(source, content)?, mode)?;
        set_times(&self.0, &object.0.to_string(), time).map(|()| object)
    }

    pub fn put(&self, source: &Source<'_>, mode: u16) -> Result<(Object, Option<File>)> {
        self.make(|folder, name| duplicate(source, folder, name, mode))
    }

    /// An empty folder. The guest tells one stub from another by its modification time, so that is its number.
    pub fn add_stub(&self) -> Result<Object> {
        let (object, ()) = self.make(|folder, name| make_folder(folder, name, STUB_MODE as u16))?;
        let time = Timespec { tv_sec: (object.0 / 1_000_000_000) as i64, tv_nsec: (object.0 % 1_000_000_000) as i64 };
        set_times(&self.0, &object.0.to_string(), time).map(|()| object)
    }

    /// Gives `other` the same object, with the same name and modification time.
    pub fn copy_to(&self, other: &Self, object: Object) -> Result<()> {
        let source = self.open(object)?;
        let name = object.0.to_string();
        let found = source.metadata()?;
        if found.kind().is_dir() {
            make_folder(&other.0, &name, found.mode)?;
        } else {
            duplicate(&Source::like(&source, None)?, &other.0, &name, found.mode)?;
        }
        set_times(&other.0, &name, found.modified.into())
    }

    pub fn open(&self, object: Object) -> Result<FileRef> {
        FileRef::beneath(&self.0, &[object.0.to_string().as_bytes()])
    }

    pub fn is_regular(&self, object: Object) -> bool {
        Metadata::at(&self.0, object.0.to_string()).is_ok_and(|found| found.kind().is_file())
    }

    /// One that stays only takes room, until the event log is next compacted.
    pub fn remove(&self, object: Object) {
        let unlink = |flags| fs::unlinkat(&self.0, object.0.to_string(), flags);
        // It may be a stub, which is a folder.
        if let Err(error) = unlink(AtFlags::empty())
            && error != Errno::NOENT
            && unlink(AtFlags::REMOVEDIR).is_err()
        {
            tracing::warn!(%error, object = object.0, "cannot delete a copy that undo no longer needs");
        }
    }
}
