//! An index as what it has staged for each path.

use crate::workspace::changes::Journal;
use crate::workspace::changes::entry::sha256;
use crate::workspace::changes::state::Digest;
use gix::ObjectId;
use gix::bstr::BString;
use gix::index::entry::{Flags, Mode, Stat};
use std::collections::BTreeMap;
use std::path::Path;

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

pub type Files = BTreeMap<BString, Vec<Staged>>;

pub struct Index {
    pub files: Files,
    /// What git knew of each work file, with the entries that it was for.
    stats: BTreeMap<BString, (Staged, Stat)>,
    hash: gix::hash::Kind,
}

impl Index {
    pub fn empty(hash: gix::hash::Kind) -> Self {
        Self { files: Files::new(), stats: BTreeMap::new(), hash }
    }

    /// `None` if it is damaged, or is split or sparse, and so does not list every file.
    fn parse(bytes: &[u8], hash: gix::hash::Kind) -> Option<Self> {
        let options = gix::index::decode::Options {
            thread_limit: Some(1),
            alloc_limit_bytes: Some(4 * super::MAX_FILE as usize),
            ..Default::default()
        };
        let (state, _) = gix::index::State::from_bytes(bytes, std::time::UNIX_EPOCH.into(), hash, options).ok()?;
        if state.link().is_some() || state.is_sparse() {
            return None;
        }
        let mut index = Self::empty(hash);
        for entry in state.entries() {
            let staged = Staged { id: entry.id, mode: entry.mode, flags: entry.flags & MEANT };
            index.files.entry(entry.path(&state).into()).or_default().push(staged);
            index.stats.insert(entry.path(&state).into(), (staged, entry.stat));
        }
        Some(index)
    }

    pub fn digest(&self) -> Digest {
        let mut bytes = Vec::new();
        for (path, entries) in &self.files {
            for Staged { id, mode, flags } in entries {
                bytes.extend(
                    [path, &b"\0"[..], id.as_bytes(), &mode.bits().to_be_bytes(), &flags.bits().to_be_bytes()].concat(),
                );
            }
        }
        sha256(&bytes)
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

impl Journal {
    pub(in crate::workspace::changes) fn parse_index(&self, path: &Path, bytes: &[u8]) -> Option<Index> {
        Index::parse(bytes, self.hash_kind(path.parent()?))
    }
}
