//! An index as what it has staged for each path.

use super::store::{Difference, Entry};
use gix::ObjectId;
use gix::bstr::{BStr, BString};
use gix::index::entry::{Flags, Mode, Stat};
use std::collections::{BTreeMap, BTreeSet};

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

impl Index {
    pub fn empty(hash: gix::hash::Kind) -> Self {
        Self { files: Files::new(), is_sparse: false, stats: BTreeMap::new(), hash }
    }

    /// `None` if it is damaged, or is split, and so has its entries elsewhere.
    pub fn parse(bytes: &[u8], hash: gix::hash::Kind) -> Option<Self> {
        let options = gix::index::decode::Options {
            thread_limit: Some(1),
            alloc_limit_bytes: Some(4 * super::MAX_FILE as usize),
            ..Default::default()
        };
        let (state, _) = gix::index::State::from_bytes(bytes, std::time::UNIX_EPOCH.into(), hash, options).ok()?;
        if state.link().is_some() {
            return None;
        }
        let mut index = Self { is_sparse: state.is_sparse(), ..Self::empty(hash) };
        for entry in state.entries() {
            let staged = Staged { id: entry.id, mode: entry.mode, flags: entry.flags & MEANT };
            index.files.entry(entry.path(&state).into()).or_default().push(staged);
            index.stats.insert(entry.path(&state).into(), (staged, entry.stat));
        }
        Some(index)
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
        self.files.get_mut(path).into_iter().flatten().for_each(|staged| staged.flags |= flag);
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
        if self.is_sparse {
            return None;
        }
        let mut state = gix::index::State::new(self.hash);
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
        gix::index::File::from_state(state, "index").write_to(&mut bytes, options).ok()?;
        Some(bytes)
    }
}
