//! A cache of a test's own, which starts with links to some entries of the shared one.

use super::rig;
use std::path::Path;

fn link_tree(from: &Path, to: &Path) {
    if from.is_symlink() || !from.is_dir() {
        return std::fs::hard_link(from, to).unwrap();
    }
    std::fs::create_dir(to).unwrap();
    for entry in from.read_dir().unwrap().map(Result::unwrap) {
        link_tree(&entry.path(), &to.join(entry.file_name()));
    }
}

/// It has the base images, and the entries of `kinds`: `qemu`, or an agent.
pub fn private_cache(kinds: &[&str]) -> tempfile::TempDir {
    let cache = tempfile::tempdir_in(rig::cache().parent().unwrap()).unwrap();
    for entry in rig::cache().read_dir().unwrap().map(Result::unwrap) {
        let name = entry.file_name().into_string().unwrap();
        if name.split_once('-').is_some_and(|(kind, _)| kind == "base" || kinds.contains(&kind)) {
            link_tree(&entry.path(), &cache.path().join(name));
        }
    }
    cache
}
