//! One removed sandbox: its own folder, as `trash/ID-NAME`. The id is the time of its removal, in hex milliseconds.
//!
//! So a removal is one rename, and needs no disk space for a record.

use super::disk::size_of_tree;
use super::name::Name;
use super::sandbox::Sandbox;
use super::{changes, disk};
use sbx_base::size::Size;
use sbx_base::time::Timestamp;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

pub struct TrashEntry {
    pub sandbox: Sandbox,
    pub(crate) millis: u64,
}

impl TrashEntry {
    pub(crate) fn new(trash: &Path, millis: u64, name: &Name) -> Self {
        Self { sandbox: Sandbox { name: name.clone(), folder: trash.join(format!("{millis:x}-{name}")) }, millis }
    }

    pub(crate) fn parse(trash: &Path, folder_name: &str) -> Option<Self> {
        let (id, name) = folder_name.split_once('-')?;
        // Later times have no year of four digits.
        let millis = u64::from_str_radix(id, 16).ok().filter(|millis| *millis < 1 << 47)?;
        let entry = Self::new(trash, millis, &name.parse().ok()?);
        entry.sandbox.folder.ends_with(folder_name).then_some(entry)
    }

    /// Commands take it in place of the name, which several entries may have.
    pub fn id(&self) -> String {
        format!("{:x}", self.millis)
    }

    pub fn removed(&self) -> Timestamp {
        Timestamp::from_unix_seconds(self.millis / 1000)
    }

    pub(crate) fn age(&self) -> Duration {
        UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(Duration::from_millis(self.millis))
    }

    pub fn has_disk(&self) -> bool {
        self.sandbox.disk().exists()
    }

    /// All of it but the image, which it shares with the cache.
    pub fn size(&self) -> Size {
        Size(disk::sandbox_size(&self.sandbox))
    }

    pub(crate) fn size_of_copies(&self) -> Size {
        Size(size_of_tree(&self.sandbox.changes_folder()))
    }

    /// With what is of no use without the disk, such as a clone's source.
    pub(crate) fn size_of_disk(&self) -> Size {
        let parts = self.sandbox.folder.read_dir().into_iter().flatten().flatten().map(|part| part.path());
        let apart = [self.sandbox.changes_folder(), self.sandbox.image().0];
        Size(parts.filter(|part| !apart.contains(part)).map(|part| size_of_tree(&part)).sum())
    }

    /// Whether `diff`, `undo` or `apply` is at work on it.
    pub(crate) fn is_in_use(&self) -> bool {
        let folder = self.sandbox.changes_folder();
        folder.exists() && sbx_base::versioned_file::try_lock_folder(&folder).is_none()
    }

    /// A record that cannot be read may still have some.
    pub fn has_old_copies(&self) -> bool {
        self.sandbox.changes_folder().exists()
            && (self.is_in_use() || !changes::open(&self.sandbox).is_ok_and(|changes| changes.is_empty()))
    }
}

impl std::fmt::Display for TrashEntry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} (removed {})", self.sandbox.name, self.removed())
    }
}
