//! Asks a repository's object store what it has. Nothing is brought back that would lead to an object that is gone.

use crate::changes::Recorder;
use crate::changes::entry::Entry;
use crate::changes::event_log::beneath;
use crate::git::refs::{head_commit, id_of};
use crate::git::{Files, Staged, common_folder, git_folders, hash_kind};
use gix::ObjectId;
use gix::bstr::{BString, ByteSlice};
use gix::objs::{Exists, Find, ObjectRef};
use rustix::fs::FileType;
use sbx_host::fs::FileRef;
use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;
use std::rc::Rc;

/// A tree with more entries than this, counted at every depth, is not read.
const MAX_FILES: usize = 5 << 20;

pub struct Objects {
    store: gix::odb::Handle,
    /// The store's path may lead through this.
    _folder: FileRef,
    pub hash: gix::hash::Kind,
    /// The commits whose parents are missing on purpose.
    shallow: HashSet<ObjectId>,
    /// Whether trees and blobs may be.
    is_partial: bool,
    trees: HashMap<ObjectId, Rc<Files>>,
    complete: HashSet<ObjectId>,
    in_use: Ancestors,
}

/// The commits that some tips lead to, walked only as far as a query needs.
#[derive(Default)]
struct Ancestors {
    seen: HashSet<ObjectId>,
    pending: VecDeque<ObjectId>,
}

/// That of the object whose own file is `path`.
pub fn loose_id(path: &Path) -> Option<ObjectId> {
    id_of(&[path.parent()?.file_name()?.to_str()?, path.file_name()?.to_str()?].concat())
}

/// To open a pipe, or a link that may lead to one, could take for ever.
pub fn is_trap(kind: Option<FileType>) -> bool {
    !matches!(kind, None | Some(FileType::RegularFile | FileType::Directory))
}

fn decode<'a>(store: &gix::odb::Handle, id: ObjectId, buffer: &'a mut Vec<u8>) -> Option<ObjectRef<'a>> {
    store.try_find(&id, buffer).ok()??.decode().ok()
}

impl Ancestors {
    fn add(&mut self, tip: ObjectId) {
        if self.seen.insert(tip) {
            self.pending.push_back(tip);
        }
    }

    fn contains(&mut self, store: &gix::odb::Handle, id: ObjectId) -> bool {
        let mut buffer = Vec::new();
        while !self.seen.contains(&id) {
            let Some(next) = self.pending.pop_front() else { return false };
            if let Some(ObjectRef::Commit(commit)) = decode(store, next, &mut buffer) {
                for parent in commit.parents() {
                    self.add(parent);
                }
            }
        }
        true
    }
}

impl Objects {
    pub fn open(recorder: &Recorder, git: &Path) -> Option<Self> {
        let common = common_folder(git);
        let store = common.join("objects");
        let mut odd = beneath(&recorder.event_log.steps, &store)
            .filter(|(_, steps)| steps.iter().any(|step| is_trap(step.after.kind())));
        if odd.any(|(path, _)| recorder.present(path).is_ok_and(|now| is_trap(now.kind()))) {
            return None;
        }
        let folder =
            recorder.folders.open(&store).ok().filter(|it| it.metadata().is_ok_and(|it| it.kind().is_dir()))?;
        let hash = hash_kind(&recorder.folders, git);
        let shallow = recorder.folders.read(&common.join("shallow"), crate::git::MAX_FILE).unwrap_or_default();
        let packs = recorder.folders.list(&common.join("objects/pack")).unwrap_or_default();
        let mut objects = Self {
            store: gix::odb::at(folder.lasting_path().map_or(store.clone(), Into::into), hash).ok()?,
            _folder: folder,
            hash,
            shallow: shallow.lines().filter_map(|line| ObjectId::from_hex(line).ok()).collect(),
            is_partial: packs.iter().any(|(name, _)| name.as_encoded_bytes().ends_with(b".promisor")),
            trees: HashMap::new(),
            complete: HashSet::new(),
            in_use: Ancestors::default(),
        };
        // Git has kept whatever a worktree is on.
        for worktree in git_folders(&recorder.folders, common) {
            let head = head_commit(&worktree, |path| recorder.ref_value(path));
            if let Some(commit) = head.as_deref().and_then(id_of).filter(|commit| objects.has(*commit)) {
                objects.in_use.add(commit);
            }
        }
        Some(objects)
    }

    pub fn has(&self, id: ObjectId) -> bool {
        self.store.exists(&id)
    }

    pub fn has_blob(&self, id: ObjectId) -> bool {
        self.is_partial || self.has(id) || id.is_empty_blob()
    }

    pub fn small_blob(&self, id: ObjectId) -> Option<Vec<u8>> {
        gix::objs::FindHeader::try_header(&self.store, &id).ok()?.filter(|header| header.size <= 1 << 20)?;
        let bytes = decode(&self.store, id, &mut Vec::new())?.into_blob()?.data.to_vec();
        (gix::objs::compute_hash(self.hash, gix::objs::Kind::Blob, &bytes).ok()? == id).then_some(bytes)
    }

    pub fn first_parent(&self, commit: &str) -> Option<String> {
        Some(decode(&self.store, id_of(commit)?, &mut Vec::new())?.into_commit()?.parents().next()?.to_string())
    }

    pub fn is_ancestor(&self, old: ObjectId, new: ObjectId) -> bool {
        let mut ancestors = Ancestors::default();
        ancestors.add(new);
        ancestors.contains(&self.store, old)
    }

    /// Whether a ref could have this value, with all that it leads to.
    pub fn can_be_named(&mut self, value: &str) -> bool {
        id_of(value).is_none_or(|id| id.is_null() || self.is_complete(id).is_some())
    }

    fn is_complete(&mut self, tip: ObjectId) -> Option<()> {
        let mut seen = HashSet::new();
        let mut pending = vec![tip];
        let mut buffer = Vec::new();
        while let Some(id) = pending.pop() {
            if self.complete.contains(&id) || !seen.insert(id) {
                continue;
            }
            match decode(&self.store, id, &mut buffer)? {
                ObjectRef::Commit(_) if self.in_use.contains(&self.store, id) => {}
                ObjectRef::Commit(commit) => {
                    pending.extend(commit.parents().filter(|_| !self.shallow.contains(&id)));
                    if !self.is_partial {
                        pending.push(commit.tree());
                    }
                }
                ObjectRef::Tag(tag) => pending.push(tag.target()),
                ObjectRef::Tree(tree) => {
                    for entry in tree.entries.iter().filter(|entry| !entry.mode.is_commit()) {
                        if entry.mode.is_tree() {
                            pending.push(entry.oid.into());
                        } else if seen.insert(entry.oid.into()) && !self.has_blob(entry.oid.into()) {
                            return None;
                        }
                    }
                }
                ObjectRef::Blob(_) => {}
            }
        }
        self.complete.extend(seen);
        Some(())
    }

    /// A commit's files, as an index would have them. Those of no commit are none.
    pub fn files(&mut self, commit: Option<&str>) -> Option<Rc<Files>> {
        let Some(commit) = commit else { return Some(Rc::default()) };
        let id = id_of(commit)?;
        let mut buffer = Vec::new();
        if let Some(known) = self.trees.get(&id) {
            return Some(known.clone());
        }
        let root = decode(&self.store, id, &mut buffer)?.into_commit()?.tree();
        let mut files = Files::new();
        let mut count = 0;
        let mut pending = vec![(BString::default(), root)];
        while let Some((folder, tree)) = pending.pop() {
            if tree.is_empty_tree() {
                continue;
            }
            for entry in decode(&self.store, tree, &mut buffer)?.into_tree()?.entries {
                let mut path = BString::from([&folder[..], entry.filename].concat());
                count += 1;
                if count > MAX_FILES || path.len() > crate::git::MAX_PATH {
                    return None;
                }
                if entry.mode.is_tree() {
                    path.push(b'/');
                    pending.push((path, entry.oid.into()));
                } else {
                    let flags = gix::index::entry::Flags::empty();
                    files.insert(path, vec![Staged { id: entry.oid.into(), mode: entry.mode.into(), flags }]);
                }
            }
        }
        Some(self.trees.entry(id).or_insert(Rc::new(files)).clone())
    }

    /// Whether a deleted file of the store had only objects that it still has, as after `git gc`.
    /// For a part of a pack, `entry` is that pack's index.
    pub fn has_all_of(&self, recorder: &Recorder, path: &Path, entry: &Entry) -> bool {
        if path.extension().is_none() {
            return loose_id(path).is_some_and(|id| self.has(id));
        }
        let opened = entry.body().and_then(|body| recorder.open_body(path, body).ok());
        let index = opened.and_then(|opened| crate::git::integrity::open_index(&opened.file, self.hash));
        index.is_some_and(|index| index.iter().all(|object| self.has(object.oid)))
    }
}
