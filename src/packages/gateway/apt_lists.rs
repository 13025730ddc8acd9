//! The lists of packages that the cache has of an apt archive.

use super::request::RegistryRequest;
use crate::cache::{Cache, Key, Spool};
use crate::formats::apt;
use crate::formats::listing::Release;
use std::collections::BTreeMap;

pub const MAX_LISTS: usize = 100;

/// The hash of the newest list for each folder of an archive.
type Lists = BTreeMap<String, String>;

/// Where one list belongs among its archive's.
pub struct ListSlot {
    archive: Key,
    folder: String,
}

impl ListSlot {
    pub fn fill(self, cache: &Cache, sha256: &str) {
        let mut lists: Lists = cache.get(&self.archive).unwrap_or_default();
        let has_room = lists.len() < MAX_LISTS || lists.contains_key(&self.folder);
        if has_room && lists.insert(self.folder, sha256.into()).as_deref() != Some(sha256) {
            cache.put(&self.archive, &lists);
        }
    }
}

impl RegistryRequest<'_> {
    pub fn apt_archive_key(&self) -> Option<Key> {
        self.cache_key_in(self.root.as_ref()?, "lists")
    }

    /// `None` unless this request is for one of apt's lists.
    pub fn list_slot(&self) -> Option<ListSlot> {
        let folder = apt::listed_folder(self.url.path())?.into();
        Some(ListSlot { archive: self.apt_archive_key()?, folder })
    }
}

/// `file` is a path from the archive's root. It waits for the disk.
pub fn find(cache: &Cache, archive: &Key, file: &str) -> Option<Release> {
    cache.get::<Lists>(archive)?.values().find_map(|list| apt::find(&table_of(cache, list)?, file))
}

/// The table that is searched in place of the list with this hash. It is made once, and cached too.
fn table_of(cache: &Cache, list: &str) -> Option<String> {
    let key = Key::of(["table", list]);
    if let Some(table) = cache.get::<String>(&key).and_then(|table| cache.file(&table, None)) {
        return std::io::read_to_string(table).ok();
    }
    let mut table = Vec::new();
    if let Err(error) = apt::tabulate(cache.file(list, None)?, &mut table) {
        tracing::warn!("cannot read one of apt's lists, so its packages go unverified: {error:#}");
        return None;
    }
    let mut spool = Spool::new(Some(cache), None);
    spool.add(&table);
    let (sha256, _) = spool.finish().ok()?;
    cache.put(&key, &sha256);
    String::from_utf8(table).ok()
}
