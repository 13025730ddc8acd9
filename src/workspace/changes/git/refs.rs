//! Reads a ref's value, which is in its own file or else in `packed-refs`.

use crate::changes::state::Checkout;
use crate::changes::{Recorder, Stamp};
use crate::git::refs::{MAX_REF, Packed, branch_of, head_commit, parse_packed, parse_ref};
use crate::git::{MAX_FILE, git_folders};
use crate::guard::git_file::{GitFile, classify};
use crate::identity::Identity;
use rustix::fs::FileType;
use sbx_host::fs::Metadata;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// The `packed-refs` that was last read.
#[derive(Default)]
pub struct PackedCache(Mutex<Option<(Identity, Stamp, Arc<Packed>)>>);

impl Recorder {
    /// `None` unless `path` is where a repository has its `packed-refs`.
    pub(in crate::changes) fn packed_refs_at(&self, path: &Path) -> Option<Arc<Packed>> {
        if !path.ends_with("packed-refs") || classify(&self.rules, path)?.1 != GitFile::PackedRefs {
            return None;
        }
        let Ok(Some(found)) = self.folders.metadata(path) else { return Some(Arc::default()) };
        let identity = Identity::of(&found);
        let stamp = Stamp::of(&found);
        let mut cache = sbx_base::sync::lock(&self.packed.0);
        if cache.as_ref().is_none_or(|cached| (cached.0, cached.1) != (identity, stamp)) {
            let refs = parse_packed(&self.folders.read(path, MAX_FILE).unwrap_or_default());
            *cache = Some((identity, stamp, Arc::new(refs)));
        }
        cache.as_ref().map(|(.., refs)| refs.clone())
    }

    /// The value of the ref whose own file would be `path`, and has the metadata `loose`.
    pub(in crate::changes) fn ref_at(&self, path: &Path, loose: Option<&Metadata>) -> Option<String> {
        let (git, GitFile::Ref) = classify(&self.rules, path)? else { return None };
        match loose.map(Metadata::kind) {
            None => self.packed_refs_at(&git.join("packed-refs"))?.get(path.strip_prefix(git).ok()?).cloned(),
            Some(FileType::RegularFile) => parse_ref(&self.folders.read(path, MAX_REF).ok()?),
            Some(_) => None,
        }
    }

    pub(in crate::changes) fn ref_value(&self, path: &Path) -> Option<String> {
        self.ref_at(path, self.folders.metadata(path).ok()?.as_ref())
    }

    /// Where `HEAD` stands, if that bears on undoing a change to `path`.
    pub(in crate::changes) fn checkout(&self, path: &Path) -> Option<Checkout> {
        let (git, file) = classify(&self.rules, path)?;
        let name = path.strip_prefix(git).ok()?;
        let now =
            || Some(Checkout { commit_before: head_commit(git, |path| self.ref_value(path)), ..Checkout::default() });
        match file {
            GitFile::Ref if name.starts_with("refs/heads") => {
                let is_on_it = |git: &PathBuf| {
                    self.ref_value(&git.join("HEAD")).is_some_and(|head| branch_of(&head) == Some(name))
                };
                Some(Checkout {
                    was_on_branch: git_folders(&self.folders, git).iter().any(is_on_it),
                    ..Checkout::default()
                })
            }
            GitFile::Ref if name != Path::new("HEAD") => None,
            GitFile::Ref => now(),
            GitFile::Cache if name == Path::new("index.lock") => now(),
            // `git commit -a` moves the branch between locking the index and replacing it.
            GitFile::Index => {
                let lock = self.event_log.last_step(&git.join("index.lock")).filter(|lock| lock.is_open);
                lock.and_then(|lock| lock.checkout.as_deref().cloned()).or_else(now)
            }
            _ => None,
        }
    }
}
