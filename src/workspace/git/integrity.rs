//! The files that git takes on trust when it reads an object, and how each is checked.
//!
//! Git hashes what it fetches, but not what it finds in its own folder. A forged file there would give one of the
//! user's own commits other content.

use super::refs::id_of;
use super::store::MAX_ALLOCATION;
use gix::ObjectId;
use gix::hash::Kind;
use gix::objs::compute_hash;
use rustix::fs::OFlags;
use sbx_host::fs::{FileRef, Metadata};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

const HASHES: [Kind; 2] = [Kind::Sha1, Kind::Sha256];
const DELTA_CACHE_BYTES: usize = 96 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StoreFile {
    Loose(ObjectId),
    Lfs(ObjectId),
    SharedIndex(ObjectId),
    Pack,
    PackIndex,
    CommitGraph,
    MultiPackIndex,
    /// What `git rerere` writes into a file that has a conflict.
    Resolution,
}

impl StoreFile {
    /// By the folded names of a path in a git folder. Only the last count, since a submodule's name may be any path.
    pub fn named(names: &[&str]) -> Option<Self> {
        let is_temporary = |name: &str| name.starts_with("tmp_") || name.ends_with(".lock");
        match *names {
            [.., "lfs", "objects", _, _, name] => id_of(name).map(Self::Lfs),
            [.., "objects", "pack", name] if name.ends_with(".pack") => Some(Self::Pack),
            [.., "objects", "pack", name] if name.ends_with(".idx") => Some(Self::PackIndex),
            [.., name] if is_temporary(name) => None,
            [.., "objects", "pack", "multi-pack-index"] | [.., "objects", "pack", "multi-pack-index.d", _] => {
                Some(Self::MultiPackIndex)
            }
            [.., "objects", "info", "commit-graph"] | [.., "objects", "info", "commit-graphs", _] => {
                Some(Self::CommitGraph)
            }
            [.., "objects", start, rest] if start.len() == 2 => id_of(&[start, rest].concat()).map(Self::Loose),
            [.., "rr-cache", id, _] if id_of(id).is_some() => Some(Self::Resolution),
            [.., name] => id_of(name.strip_prefix("sharedindex.")?).map(Self::SharedIndex),
            [] => None,
        }
    }
}

fn hash_of(mut content: impl Read, hash: Kind) -> Option<ObjectId> {
    let mut hasher = gix::hash::io::Write::new(std::io::sink(), hash);
    std::io::copy(&mut content, &mut hasher).ok()?;
    hasher.hash.try_finalize().ok()
}

pub fn is_loose_object(file: &FileRef, id: ObjectId) -> bool {
    file.reopen(OFlags::RDONLY).is_ok_and(|file| hash_of(flate2::read::ZlibDecoder::new(file), id.kind()) == Some(id))
}

pub fn is_lfs_object(file: &FileRef, id: ObjectId) -> bool {
    file.reopen(OFlags::RDONLY).is_ok_and(|file| hash_of(file, Kind::Sha256) == Some(id))
}

/// The checksum that a pack or an index ends with, if that is the one of all before it.
pub fn checksum(file: &FileRef) -> Option<ObjectId> {
    HASHES.into_iter().find_map(|hash| {
        let file = file.reopen(OFlags::RDONLY).ok()?;
        let mut stated = hash.null();
        let length = Metadata::of(&file).ok()?.size.checked_sub(hash.len_in_bytes() as u64)?;
        file.read_exact_at(stated.as_mut_slice(), length).ok()?;
        hash_of(file.take(length), hash).filter(|found| *found == stated)
    })
}

#[allow(unsafe_code)]
fn map(file: &FileRef) -> Option<gix_pack::MMap> {
    // SAFETY: this is how git and gix read these files, which are replaced but never rewritten.
    unsafe { gix_pack::MMap::map(&file.reopen(OFlags::RDONLY).ok()?) }.ok()
}

/// The index of a pack.
pub fn open_index(file: &FileRef, hash: Kind) -> Option<gix_pack::index::File> {
    gix_pack::index::File::from_data(map(file)?, PathBuf::new(), hash).ok()
}

/// Whether each object that `index` lists is where it says in `pack`. Git uses it with no pack of another checksum.
pub fn is_index_of(index: &FileRef, pack: &FileRef) -> bool {
    let check = |hash: Kind| {
        let index = open_index(index, hash)?;
        let pack = gix_pack::data::File::from_data(map(pack)?, PathBuf::new(), hash)
            .ok()?
            .with_alloc_limit_bytes(Some(MAX_ALLOCATION));
        let bundle =
            Some(gix_pack::Bundle { pack, index }).filter(|it| it.index.pack_checksum() == it.pack.checksum())?;
        // In the pack's order, a delta's base is mostly still in the cache.
        let mut places = Vec::from_iter(0..bundle.index.num_objects());
        places.sort_by_cached_key(|place| bundle.index.pack_offset_at_index(*place));
        let mut cache = gix_pack::cache::lru::MemoryCappedHashmap::new(DELTA_CACHE_BYTES);
        let mut buffer = Vec::new();
        let mut inflate = Default::default();
        for place in places {
            let (object, _) = bundle.get_object_by_index(place, &mut buffer, &mut inflate, &mut cache).ok()?;
            if compute_hash(hash, object.kind, object.data).ok()? != bundle.index.oid_at_index(place) {
                return None;
            }
        }
        Some(())
    };
    HASHES.into_iter().any(|hash| check(hash).is_some())
}
