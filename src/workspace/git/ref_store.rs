//! Looks refs up, whether they are loose, packed or in a reftable.

use super::refs::{MAX_REF, Packed, ids_in, packed_line, parse_packed, parse_ref};
use super::{MAX_FILE, reftable};
use crate::rooted_dirs::RootedDirs;
use gix::ObjectId;
use gix::bstr::ByteSlice;
use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// The refs beneath `prefix` of the repository in `common`.
pub fn list(folders: &RootedDirs, common: &Path, prefix: &str) -> Packed {
    let mut refs = reftable::read(folders, common).unwrap_or_else(|| {
        let mut refs = parse_packed(&folders.read(&common.join("packed-refs"), MAX_FILE).unwrap_or_default());
        // A lock has what a ref may be about to become, which nobody has checked.
        let is_lock = |path: &PathBuf| path.as_os_str().as_bytes().ends_with(b".lock");
        for path in folders.files_beneath(&common.join(prefix)).into_iter().filter(|path| !is_lock(path)) {
            let value = folders.read(&path, MAX_REF).ok().and_then(|bytes| parse_ref(&bytes));
            refs.extend(path.strip_prefix(common).ok().map(PathBuf::from).zip(value));
        }
        refs
    });
    refs.retain(|name, _| name.starts_with(prefix));
    refs
}

/// The value of the ref `name` in the git folder `git`.
pub fn value(folders: &RootedDirs, git: &Path, name: &Path) -> Option<String> {
    if let Some(mut refs) = reftable::read(folders, git) {
        return refs.remove(name);
    }
    match folders.read(&git.join(name), MAX_REF) {
        Ok(loose) => parse_ref(&loose),
        Err(_) => {
            let packed = folders.read(&git.join("packed-refs"), MAX_FILE).ok()?;
            let lines = packed.lines().filter(|line| line.ends_with(name.as_os_str().as_bytes()));
            lines.filter_map(packed_line).find(|(listed, _)| *listed == name).map(|(_, id)| id)
        }
    }
}

/// All that the repository in `common` has.
pub fn stashes(folders: &RootedDirs, common: &Path) -> BTreeSet<ObjectId> {
    let log = folders.read(&common.join("logs/refs/stash"), MAX_FILE).unwrap_or_default();
    let stored = reftable::logs(folders, common).into_iter().filter(|(name, _)| name == b"refs/stash");
    ids_in(&log).chain(stored.map(|(_, entry)| entry.ids[1])).collect()
}
