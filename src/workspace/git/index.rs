//! An index as what it has staged for each path.

use super::MAX_FILE;
use super::store::{Difference, Entry, Store};
use crate::rooted_dirs::RootedDirs;
use gix::ObjectId;
use gix::bstr::{BStr, BString, ByteSlice};
use gix::index::entry::{Flags, Mode, Stat};
use gix::index::{State, extension};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

/// How far from the end that extension starts, with the longest hash.
const EOIE_REACH: usize = 12 + 2 * 32;

/// The flags that are not git's own bookkeeping.
const MEANT: Flags =
    Flags::STAGE_MASK.union(Flags::ASSUME_VALID).union(Flags::INTENT_TO_ADD).union(Flags::SKIP_WORKTREE);

/// A path has one, or in a conflict up to three.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Staged {
    pub id: ObjectId,
    pub mode: Mode,
    pub flags: Flags,
}

impl Staged {
    /// `None` for a mode that git does not have.
    pub fn entry(&self) -> Option<Entry> {
        Some(Entry { kind: self.mode.to_tree_entry_mode()?.kind(), id: self.id })
    }
}

pub type Files = BTreeMap<BString, Vec<Staged>>;

#[derive(Clone)]
pub struct Index {
    pub files: Files,
    /// Some of its entries are then whole folders.
    pub is_sparse: bool,
    /// What git knew of each work file, with the entries that it was for.
    stats: BTreeMap<BString, (Staged, Stat)>,
    hash: gix::hash::Kind,
}

type Entries = Vec<(BString, Staged, Stat)>;

fn decode(bytes: &[u8], hash: gix::hash::Kind) -> Option<State> {
    let options = gix::index::decode::Options {
        thread_limit: Some(1),
        alloc_limit_bytes: Some(4 * MAX_FILE as usize),
        ..Default::default()
    };
    Some(State::from_bytes(bytes, std::time::UNIX_EPOCH.into(), hash, options).ok()?.0)
}

fn entries_of(state: &State) -> Entries {
    let staged = |entry: &gix::index::Entry| Staged { id: entry.id, mode: entry.mode, flags: entry.flags & MEANT };
    state.entries().iter().map(|entry| (entry.path(state).into(), staged(entry), entry.stat)).collect()
}

/// The first entries of a split index replace some of the shared one's, and have no paths. The rest are new.
fn join(shared: Entries, own: Entries, link: &extension::Link) -> Option<Entries> {
    let mut shared = Vec::from_iter(shared.into_iter().map(Some));
    let mut own = own.into_iter();
    if let Some(bitmaps) = &link.bitmaps {
        bitmaps.replace.for_each_set_bit(|place| {
            let (_, staged, stat) = shared.get_mut(place)?.as_mut()?;
            (_, *staged, *stat) = own.next()?;
            Some(())
        })?;
        bitmaps.delete.for_each_set_bit(|place| shared.get_mut(place)?.take().map(drop))?;
    }
    Some(shared.into_iter().flatten().chain(own).collect())
}

/// Whether the tree that is cached for `folder` has just what is staged there, given that those of its subfolders do.
fn is_cached_truly(state: &State, store: &Store, folder: &BStr, cached: &extension::Tree) -> Option<bool> {
    let staged = state.prefixed_entries(folder).unwrap_or_default();
    if let [whole] = staged
        && whole.path(state) == folder
    {
        return Some(whole.id == cached.id && cached.num_entries == Some(1));
    }
    let children = HashMap::<_, _>::from_iter(cached.children.iter().map(|child| (&child.name[..], child)));
    let mut count = 0;
    for (name, entry) in store.tree(cached.id)?.iter() {
        if entry.is_tree() {
            count += children.get(&name[..]).filter(|child| child.id == entry.id)?.num_entries? as usize;
        } else {
            let path = [folder.as_bytes(), name].concat();
            let place = staged.binary_search_by(|staged| staged.path(state).cmp(path.as_bstr())).ok()?;
            if *entry != (Entry { kind: staged[place].mode.to_tree_entry_mode()?.kind(), id: staged[place].id }) {
                return Some(false);
            }
            count += 1;
        }
    }
    Some(count == staged.len() && cached.num_entries == u32::try_from(count).ok())
}

impl Index {
    /// Whether these are all the bytes of an index, and not only its first.
    pub fn is_whole(bytes: &[u8]) -> bool {
        [gix::hash::Kind::Sha1, gix::hash::Kind::Sha256].into_iter().any(|hash| decode(bytes, hash).is_some())
    }

    pub fn empty(hash: gix::hash::Kind) -> Self {
        Self { files: Files::new(), is_sparse: false, stats: BTreeMap::new(), hash }
    }

    /// `None` if it is damaged. `git` is its folder, where a split index has the rest of its entries.
    pub fn parse(bytes: &[u8], hash: gix::hash::Kind, folders: &RootedDirs, git: &Path) -> Option<Self> {
        let state = decode(bytes, hash)?;
        let mut entries = entries_of(&state);
        if let Some(link) = state.link().filter(|link| !link.shared_index_checksum.is_null()) {
            let path = git.join(format!("sharedindex.{}", link.shared_index_checksum));
            entries = join(entries_of(&decode(&folders.read(&path, MAX_FILE).ok()?, hash)?), entries, link)?;
        }
        let mut index = Self { is_sparse: state.is_sparse(), ..Self::empty(hash) };
        for (path, staged, stat) in entries {
            index.files.entry(path.clone()).or_default().push(staged);
            index.stats.insert(path, (staged, stat));
        }
        Some(index)
    }

    /// Whether git would find in it only what [`Self::parse`] does. It trusts the trees that an index has cached, so a
    /// forged one would get into the user's next commit.
    pub fn is_plain(bytes: &[u8], store: &Store) -> bool {
        // With this extension, which is found from the end, git reads the entries from where the index says.
        let has_offsets = bytes[bytes.len().saturating_sub(EOIE_REACH)..].contains_str("EOIE");
        let Some(state) = decode(bytes, store.hash).filter(|it| it.link().is_none() && !has_offsets) else {
            return false;
        };
        let Some(root) = state.tree() else { return !bytes.contains_str("TREE") };
        let mut pending = vec![(BString::default(), root)];
        while let Some((folder, cached)) = pending.pop() {
            if cached.num_entries.is_some() && is_cached_truly(&state, store, folder.as_ref(), cached) != Some(true) {
                return false;
            }
            pending
                .extend(cached.children.iter().map(|child| ([&folder[..], &child.name, b"/"].concat().into(), child)));
        }
        true
    }

    /// What is staged for `path`, unless that is in conflict.
    pub fn entry(&self, path: &BStr) -> Option<Entry> {
        self.files.get(path)?.iter().find(|staged| staged.flags.stage_raw() == 0)?.entry()
    }

    pub fn set(&mut self, path: &BStr, entries: Option<&Vec<Staged>>) {
        match entries {
            Some(entries) => self.files.insert(path.into(), entries.clone()),
            None => self.files.remove(path),
        };
    }

    pub fn add_flag(&mut self, path: &BStr, flag: Flags) {
        for staged in self.files.get_mut(path).into_iter().flatten() {
            staged.flags |= flag;
        }
    }

    /// Stages the new side of `change`.
    pub fn stage(&mut self, change: &Difference) {
        let staged = change.new.map(|entry| Staged {
            id: entry.id,
            mode: gix::objs::tree::EntryMode::from(entry.kind).into(),
            flags: Flags::empty(),
        });
        self.set(change.path.as_ref(), staged.map(|staged| vec![staged]).as_ref());
    }

    /// Whether git has found the work file to be as staged, at another time than `earlier` says.
    pub fn has_newer_stat(&self, earlier: &Self, path: &BStr) -> bool {
        let [now, then] = [self, earlier].map(|index| index.stats.get(path).map(|(_, stat)| stat.mtime));
        now.is_some_and(|now| now.secs != 0) && now != then
    }

    /// The paths for which the two have other entries.
    pub fn differing<'a>(&'a self, other: &'a Self) -> BTreeSet<&'a BString> {
        let paths = self.files.keys().chain(other.files.keys());
        paths.filter(|path| self.files.get(*path) != other.files.get(*path)).collect()
    }

    /// All that it means, without the times that git refreshes.
    pub fn meaning(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (path, entries) in &self.files {
            for Staged { id, mode, flags } in entries {
                bytes.extend(
                    [path, &b"\0"[..], id.as_bytes(), &mode.bits().to_be_bytes(), &flags.bits().to_be_bytes()].concat(),
                );
            }
        }
        bytes
    }

    /// Whether a path is staged both as a file and as a folder.
    pub fn has_clash(&self) -> bool {
        let merged = |path: &[u8]| {
            self.files
                .get(gix::bstr::BStr::new(path))
                .is_some_and(|entries| entries.iter().any(|entry| entry.flags.stage_raw() == 0))
        };
        self.files
            .keys()
            .filter(|path| merged(path))
            .any(|path| memchr::memchr_iter(b'/', path).any(|at| merged(&path[..at])))
    }

    /// `written` is when the index that this was read from was. Git trusts a stat only if it is older than that.
    pub fn to_bytes(&self, written: i64) -> Option<Vec<u8>> {
        let is_in_staged_folder = |path: &BString| {
            let mut folders = memchr::memchr_iter(b'/', path).map(|at| path[..=at].as_bstr());
            folders.any(|folder| folder != path && self.files.contains_key(folder))
        };
        if self.is_sparse && self.files.keys().any(is_in_staged_folder) {
            return None;
        }
        let mut state = State::new(self.hash);
        for (path, entries) in &self.files {
            for staged in entries {
                let known =
                    self.stats.get(path).filter(|(old, stat)| old == staged && i64::from(stat.mtime.secs) < written);
                let mut flags = staged.flags;
                flags.set(Flags::EXTENDED, flags.intersects(Flags::INTENT_TO_ADD | Flags::SKIP_WORKTREE));
                let stat = known.map(|(_, stat)| *stat).unwrap_or_default();
                state.dangerously_push_entry(stat, staged.id, flags, staged.mode, path.as_ref());
            }
        }
        state.sort_entries();
        let options = gix::index::write::Options { extensions: gix::index::write::Extensions::None, skip_hash: false };
        let mut bytes = Vec::new();
        state.write_to(&mut bytes, options).ok()?;
        if self.is_sparse {
            extension::sparse::write_to(&mut bytes).ok()?;
        }
        let mut checksum = gix::hash::hasher(self.hash);
        checksum.update(&bytes);
        bytes.extend(checksum.try_finalize().ok()?.as_bytes());
        Some(bytes)
    }
}
