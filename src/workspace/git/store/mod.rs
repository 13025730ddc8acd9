//! A repository's objects. Each that is read is checked against its id.

mod merge;
mod walk;

pub use walk::{MAX_COMMITS, Walk};

use crate::copy::write_file;
use crate::rooted_dirs::RootedDirs;
use gix::ObjectId;
use gix::bstr::{BStr, BString, ByteSlice};
use gix::objs::tree::EntryKind;
use gix::objs::{Exists, Find, FindHeader, Kind, ObjectRef, WriteTo};
use sbx_base::sync::lock;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

const MAX_OBJECT: u64 = 64 << 20;
pub(super) const MAX_ALLOCATION: usize = 512 << 20;
const MAX_CACHED_TREES: usize = 4096;
/// A few small trees can name one another so often that a walk would never end.
const MAX_ENTRIES: usize = 5 << 20;

/// What a tree or an index has at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub kind: EntryKind,
    pub id: ObjectId,
}

pub type Tree = BTreeMap<BString, Entry>;

/// A file, link or submodule that two trees disagree on.
#[derive(Clone, Debug, PartialEq)]
pub struct Difference {
    pub path: BString,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

#[derive(Clone)]
pub struct Commit {
    pub tree: ObjectId,
    pub parents: Vec<ObjectId>,
    pub time: i64,
}

pub struct Store {
    pub hash: gix::hash::Kind,
    pub folder: PathBuf,
    objects: Mutex<gix::odb::Handle>,
    trees: Mutex<HashMap<ObjectId, Arc<Tree>>>,
    walks: Mutex<walk::Walks>,
}

fn open_objects(folder: &Path, hash: gix::hash::Kind) -> Option<gix::odb::Handle> {
    let options = gix::odb::store::init::Options {
        alloc_limit_bytes: Some(MAX_ALLOCATION),
        // The file server may not ask for its own.
        current_dir: Some("/".into()),
        ..Default::default()
    };
    gix::odb::at_opts(folder, hash, None, options).ok()
}

impl Entry {
    pub fn is_tree(&self) -> bool {
        self.kind == EntryKind::Tree
    }

    /// As `stat` gives it for a file that git has checked out.
    pub fn mode(&self) -> u16 {
        match self.kind {
            EntryKind::Link => 0o120777,
            EntryKind::BlobExecutable => 0o100755,
            EntryKind::Blob => 0o100644,
            EntryKind::Tree | EntryKind::Commit => 0o040755,
        }
    }
}

impl Store {
    pub fn open(folder: PathBuf, hash: gix::hash::Kind) -> Option<Self> {
        let objects = open_objects(&folder, hash)?.into();
        Some(Self { objects, folder, hash, trees: Mutex::default(), walks: Mutex::default() })
    }

    pub fn has(&self, id: ObjectId) -> bool {
        lock(&self.objects).exists(&id)
    }

    /// The one object whose id starts so.
    pub fn find(&self, start: &str) -> Option<ObjectId> {
        lock(&self.objects).lookup_prefix(gix::hash::Prefix::from_hex(start).ok()?, None).ok()??.ok()
    }

    pub fn id_of(&self, kind: Kind, bytes: &[u8]) -> Option<ObjectId> {
        gix::objs::compute_hash(self.hash, kind, bytes).ok()
    }

    /// Its kind and its size.
    pub fn header(&self, id: ObjectId) -> Option<(Kind, u64)> {
        let mut objects = lock(&self.objects);
        let found = objects.try_header(&id).or_else(|error| {
            // A store has room for only so many packs more than it found when it was opened.
            *objects = open_objects(&self.folder, self.hash).ok_or(error)?;
            objects.try_header(&id)
        });
        found.ok()?.map(|header| (header.kind, header.size))
    }

    pub fn read(&self, id: ObjectId, kind: Kind) -> Option<Vec<u8>> {
        self.header(id).filter(|found| found.0 == kind && found.1 <= MAX_OBJECT)?;
        let mut buffer = Vec::new();
        let bytes = lock(&self.objects).try_find(&id, &mut buffer).ok()??.data.to_vec();
        (self.id_of(kind, &bytes)? == id).then_some(bytes)
    }

    pub fn blob(&self, id: ObjectId) -> Option<Vec<u8>> {
        if id.is_empty_blob() { Some(Vec::new()) } else { self.read(id, Kind::Blob) }
    }

    pub fn commit(&self, id: ObjectId) -> Option<Commit> {
        let bytes = self.read(id, Kind::Commit)?;
        let commit = gix::objs::CommitRef::from_bytes(&bytes, self.hash).ok()?;
        let time = commit.time().map_or(0, |time| time.seconds);
        Some(Commit { tree: commit.tree(), parents: commit.parents().collect(), time })
    }

    /// What `id` is, or what the tags that start there end at.
    pub fn peel(&self, mut id: ObjectId) -> Option<(ObjectId, Kind)> {
        loop {
            match self.header(id)?.0 {
                Kind::Tag => id = *self.children(id).first()?,
                kind => return Some((id, kind)),
            }
        }
    }

    /// The first line of a commit's message.
    pub fn subject(&self, id: ObjectId) -> Option<String> {
        let bytes = self.read(id, Kind::Commit)?;
        let message = gix::objs::CommitRef::from_bytes(&bytes, self.hash).ok()?.message;
        Some(String::from_utf8_lossy(message.lines().next().unwrap_or_default()).into_owned())
    }

    /// A commit's tree, or the empty tree for `None`.
    pub fn tree_of(&self, commit: Option<ObjectId>) -> Option<ObjectId> {
        commit.map_or(Some(self.hash.empty_tree()), |commit| Some(self.commit(commit)?.tree))
    }

    /// `None` too for one that git would read otherwise: with a name twice, or a name that is a path.
    pub fn tree(&self, id: ObjectId) -> Option<Arc<Tree>> {
        if id.is_empty_tree() {
            return Some(Arc::default());
        }
        if let Some(known) = lock(&self.trees).get(&id) {
            return Some(known.clone());
        }
        let bytes = self.read(id, Kind::Tree)?;
        let mut tree = Tree::new();
        for entry in ObjectRef::from_bytes(&bytes, Kind::Tree, self.hash).ok()?.into_tree()?.entries {
            let is_name = !entry.filename.contains(&b'/') && !matches!(&**entry.filename, b"" | b"." | b"..");
            let earlier = tree.insert(entry.filename.into(), Entry { kind: entry.mode.kind(), id: entry.oid.into() });
            if !is_name || earlier.is_some() {
                return None;
            }
        }
        let mut trees = lock(&self.trees);
        if trees.len() >= MAX_CACHED_TREES {
            trees.clear();
        }
        Some(trees.entry(id).or_insert(Arc::new(tree)).clone())
    }

    /// The empty path is the tree itself.
    pub fn entry(&self, tree: ObjectId, path: &BStr) -> Option<Entry> {
        let mut names = path.split_str("/").filter(|name| !name.is_empty());
        names.try_fold(Entry { kind: EntryKind::Tree, id: tree }, |folder, name| {
            self.tree(Some(folder).filter(Entry::is_tree)?.id)?.get(name.as_bstr()).copied()
        })
    }

    /// `None` if one of the trees cannot be read.
    pub fn diff(&self, old: ObjectId, new: ObjectId) -> Option<Vec<Difference>> {
        let mut differences = Vec::new();
        let mut pending = vec![(BString::default(), old, new)];
        let mut count = 0;
        while let Some((folder, old, new)) = pending.pop() {
            if old == new {
                continue;
            }
            let old = self.tree(old)?;
            let new = self.tree(new)?;
            count += old.len() + new.len();
            if count > MAX_ENTRIES || folder.len() > crate::git::MAX_PATH {
                return None;
            }
            for name in BTreeSet::from_iter(old.keys().chain(new.keys())) {
                let sides = [old.get(name).copied(), new.get(name).copied()];
                if sides[0] == sides[1] {
                    continue;
                }
                let path = BString::from([&folder[..], name].concat());
                let trees = sides.map(|side| side.filter(Entry::is_tree).map_or(self.hash.empty_tree(), |it| it.id));
                if trees[0] != trees[1] {
                    pending.push(([&path[..], b"/"].concat().into(), trees[0], trees[1]));
                }
                let [old, new] = sides.map(|side| side.filter(|entry| !entry.is_tree()));
                if old != new {
                    differences.push(Difference { path, old, new });
                }
            }
        }
        differences.sort_by(|a, b| a.path.cmp(&b.path));
        Some(differences)
    }

    /// All that applying a stash would change: its files, its index, and its untracked files.
    pub fn stashed(&self, stash: ObjectId) -> Option<Vec<Difference>> {
        let commit = self.commit(stash)?;
        let base = self.tree_of(commit.parents.first().copied())?;
        let mut changes = self.diff(base, commit.tree)?;
        for (place, parent) in commit.parents.iter().enumerate().skip(1) {
            let old = if place == 1 { base } else { self.hash.empty_tree() };
            changes.extend(self.diff(old, self.tree_of(Some(*parent))?)?);
        }
        Some(changes)
    }

    /// What an object names.
    pub fn children(&self, id: ObjectId) -> Vec<ObjectId> {
        let named = || match self.header(id)?.0 {
            Kind::Blob => None,
            Kind::Tree => Some(self.tree(id)?.values().map(|entry| entry.id).collect()),
            Kind::Commit => self.commit(id).map(|commit| [commit.parents, vec![commit.tree]].concat()),
            Kind::Tag => {
                let bytes = self.read(id, Kind::Tag)?;
                Some(vec![ObjectRef::from_bytes(&bytes, Kind::Tag, self.hash).ok()?.into_tag()?.target()])
            }
        };
        named().unwrap_or_default()
    }

    pub fn loose_path(&self, id: ObjectId) -> PathBuf {
        let hex = id.to_string();
        self.folder.join(&hex[..2]).join(&hex[2..])
    }

    /// The objects that have a file of their own.
    pub fn loose(&self, folders: &RootedDirs) -> HashSet<ObjectId> {
        let mut ids = HashSet::new();
        for (start, _) in folders.list(&self.folder).unwrap_or_default().iter().filter(|(name, _)| name.len() == 2) {
            for (rest, _) in folders.list(&self.folder.join(start)).unwrap_or_default() {
                ids.extend(ObjectId::from_hex(&[start.as_encoded_bytes(), rest.as_encoded_bytes()].concat()).ok());
            }
        }
        ids
    }

    pub fn write(&self, folders: &RootedDirs, kind: Kind, bytes: &[u8]) -> Option<ObjectId> {
        let id = self.id_of(kind, bytes)?;
        if !self.has(id) {
            let mut deflated = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
            deflated.write_all(format!("{kind} {}\0", bytes.len()).as_bytes()).ok()?;
            deflated.write_all(bytes).ok()?;
            write_file(folders, &self.loose_path(id), &deflated.finish().ok()?, 0o100444).ok()?;
        }
        Some(id)
    }

    /// Writes `tree` with the new side of each of `changes`.
    pub fn edit(&self, folders: &RootedDirs, tree: ObjectId, changes: &[Difference]) -> Option<ObjectId> {
        let objects = lock(&self.objects).clone();
        let root = if tree.is_empty_tree() {
            gix::objs::Tree::empty()
        } else {
            ObjectRef::from_bytes(&self.read(tree, Kind::Tree)?, Kind::Tree, self.hash).ok()?.into_tree()?.into()
        };
        let mut editor = gix::objs::tree::Editor::new(root, &objects, self.hash);
        for change in changes.iter().filter(|change| change.new.is_none()) {
            editor.remove_if_leaf(change.path.split_str("/").map(ByteSlice::as_bstr)).ok()?;
        }
        for (path, entry) in changes.iter().filter_map(|change| Some((&change.path, change.new?))) {
            editor.upsert(path.split_str("/").map(ByteSlice::as_bstr), entry.kind, entry.id).ok()?;
        }
        let written = editor.write(|tree| {
            let mut bytes = Vec::new();
            tree.write_to(&mut bytes)?;
            self.write(folders, Kind::Tree, &bytes).ok_or(std::io::Error::other("cannot write a tree"))
        });
        written.ok()
    }
}
