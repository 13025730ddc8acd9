//! Reads a ref's value, which is in its own file or else in `packed-refs`.

use super::{GitFile, MAX_FILE, classify, common_folder};
use crate::workspace::changes::state::Checkout;
use crate::workspace::changes::{Journal, Stamp};
use crate::workspace::folders::kind;
use crate::workspace::identity::Identity;
use crate::workspace::key::normalise;
use gix::bstr::ByteSlice;
use rustix::fs::{FileType, Statx};
use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, Mutex};

const MAX_REF: u64 = 4096;

/// Each value by its ref's full name.
pub type Packed = BTreeMap<PathBuf, String>;

/// The `packed-refs` that was last read.
#[derive(Default)]
pub struct PackedCache(Mutex<Option<(Identity, Stamp, Arc<Packed>)>>);

/// An object's id, or `ref: NAME`.
pub fn parse_ref(bytes: &[u8]) -> Option<String> {
    let value = std::str::from_utf8(bytes).ok()?.strip_suffix('\n')?;
    let is_valid = branch_of(value).is_some() || gix::ObjectId::from_hex(value.as_bytes()).is_ok();
    is_valid.then(|| value.into())
}

/// It cannot lead out of `refs/`.
fn ref_name(bytes: &[u8]) -> Option<&Path> {
    let name = Path::new(OsStr::from_bytes(bytes));
    let is_plain = name.components().all(|part| matches!(part, Component::Normal(_)));
    (is_plain && bytes.starts_with(b"refs/") && !bytes.contains(&b'\n')).then_some(name)
}

/// The ref that a symbolic one names.
pub fn branch_of(value: &str) -> Option<&Path> {
    ref_name(value.strip_prefix("ref: ")?.as_bytes())
}

fn packed_line(line: &[u8]) -> Option<(&Path, String)> {
    let (id, name) = line.trim_end().split_once_str(" ")?;
    Some((ref_name(name)?, gix::ObjectId::from_hex(id).ok()?.to_string()))
}

pub fn parse_packed(bytes: &[u8]) -> Packed {
    bytes.lines().filter_map(packed_line).map(|(name, id)| (name.into(), id)).collect()
}

/// A `packed-refs` without these refs, or the lines that peel them.
pub fn without_refs(bytes: &[u8], names: &HashSet<&Path>) -> Vec<u8> {
    let (mut kept, mut is_dropped) = (Vec::new(), false);
    for line in bytes.lines_with_terminator() {
        if !line.starts_with(b"^") {
            is_dropped = packed_line(line).is_some_and(|(name, _)| names.contains(name));
        }
        if !is_dropped {
            kept.extend(line);
        }
    }
    kept
}

impl Journal {
    /// `None` unless `path` is where a repository has its `packed-refs`.
    pub(in crate::workspace::changes) fn packed_refs_at(&self, path: &Path) -> Option<Arc<Packed>> {
        if !path.ends_with("packed-refs") || classify(&self.rules, path)?.1 != GitFile::PackedRefs {
            return None;
        }
        let Ok(Some(found)) = self.folders.status(path) else { return Some(Arc::default()) };
        let (identity, stamp) = (Identity::of(&found), Stamp::of(&found));
        let mut cache = crate::sync::lock(&self.packed.0);
        if cache.as_ref().is_none_or(|cached| (cached.0, cached.1) != (identity, stamp)) {
            let refs = parse_packed(&self.folders.read(path, MAX_FILE).unwrap_or_default());
            *cache = Some((identity, stamp, Arc::new(refs)));
        }
        cache.as_ref().map(|(.., refs)| refs.clone())
    }

    /// The value of the ref whose own file would be `path`, and has the status `loose`.
    pub(in crate::workspace::changes) fn ref_at(&self, path: &Path, loose: Option<&Statx>) -> Option<String> {
        let (git, GitFile::Ref) = classify(&self.rules, path)? else { return None };
        match loose.map(kind) {
            None => self.packed_refs_at(&git.join("packed-refs"))?.get(path.strip_prefix(git).ok()?).cloned(),
            Some(FileType::RegularFile) => parse_ref(&self.folders.read(path, MAX_REF).ok()?),
            Some(_) => None,
        }
    }

    pub(super) fn ref_value(&self, path: &Path) -> Option<String> {
        self.ref_at(path, self.folders.status(path).ok()?.as_ref())
    }

    /// The git folders of all of a repository's worktrees, its own among them.
    pub(super) fn worktrees(&self, common: &Path) -> Vec<PathBuf> {
        let list = common.join("worktrees");
        let linked = self.folders.list(&list).unwrap_or_default().into_iter().map(|(name, _)| list.join(name));
        linked.chain([common.into()]).collect()
    }

    /// Where `HEAD` stands, if that bears on undoing a change to `path`.
    pub(in crate::workspace::changes) fn checkout(&self, path: &Path) -> Option<Checkout> {
        let (git, file) = classify(&self.rules, path)?;
        let name = path.strip_prefix(git).ok()?;
        let now =
            || Some(Checkout { commit_before: head_commit(git, |path| self.ref_value(path)), ..Checkout::default() });
        match file {
            GitFile::Ref if name.starts_with("refs/heads") => {
                let is_on_it = |git: &PathBuf| {
                    self.ref_value(&git.join("HEAD")).is_some_and(|head| branch_of(&head) == Some(name))
                };
                Some(Checkout { was_on_branch: self.worktrees(git).iter().any(is_on_it), ..Checkout::default() })
            }
            GitFile::Ref if name != Path::new("HEAD") => None,
            GitFile::Ref => now(),
            GitFile::Cache if name == Path::new("index.lock") => now(),
            // `git commit -a` moves the branch between locking the index and replacing it.
            GitFile::Index => {
                let lock = self.ledger.last_step(&git.join("index.lock")).filter(|lock| lock.is_open);
                lock.and_then(|lock| lock.checkout.as_deref().cloned()).or_else(now)
            }
            _ => None,
        }
    }
}

/// The commit that the worktree of `git` is on, if each ref has the value that `value_of` gives for its path.
pub fn head_commit(git: &Path, value_of: impl Fn(&Path) -> Option<String>) -> Option<String> {
    let head = value_of(&git.join("HEAD"))?;
    match branch_of(&head) {
        Some(branch) => value_of(&common_folder(git).join(branch)),
        None => Some(head),
    }
}

pub fn work_tree(journal: &Journal, git: &Path) -> Option<PathBuf> {
    if git.ends_with(".git") {
        return git.parent().map(Into::into);
    }
    let named = match journal.folders.read(&git.join("gitdir"), libc::PATH_MAX as u64) {
        Ok(pointer) => Path::new(OsStr::from_bytes(pointer.trim_ascii_end())).parent()?.to_owned(),
        Err(_) => OsStr::from_bytes(&journal.git_setting(git, "core.worktree")?).into(),
    };
    Some(normalise(&git.join(named)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packed_ref_goes_with_its_peeled_line_and_no_name_leads_out() {
        let id = "a".repeat(40);
        let text = format!("# pack-refs\n{id} refs/../../x\n{id} refs/tags/a\n^{id}\n{id} refs/tags/b\n^{id}\n");
        assert_eq!(
            Vec::from_iter(parse_packed(text.as_bytes()).into_keys()),
            ["refs/tags/a", "refs/tags/b"].map(PathBuf::from)
        );
        let rest = without_refs(text.as_bytes(), &HashSet::from([Path::new("refs/tags/a")]));
        assert_eq!(rest, text.replace(&format!("{id} refs/tags/a\n^{id}\n"), "").as_bytes());
        assert_eq!(
            [&b"ref: refs/heads/a\n"[..], b"ref: refs/../a\n", b"a\n"].map(|text| parse_ref(text).is_some()),
            [true, false, false]
        );
    }
}
