//! Tells which of a sandbox's commits the user has merged, and drops the refs to those.

use super::Repository;
use crate::git::Store;
use anyhow::Result;
use gix::ObjectId;
use gix::bstr::ByteSlice;
use gix::objs::Kind;
use std::collections::HashSet;

/// So many of a sandbox's commits are looked for in so many of the user's newest. Any other counts as unmerged.
const MAX_TIPS: usize = 100;
const MAX_SEARCHED: usize = 500;

/// What shows that the user has a commit.
#[derive(Clone, Copy, PartialEq)]
pub enum Proof {
    /// A lasting ref reaches it. A submodule's commits need that, since the repository above names them by id.
    Ancestry,
    /// That, or a commit on a local branch is a squash of it.
    AncestryOrSquash,
}

/// The commits that this one's message names, if `git merge --squash` wrote it.
pub(super) fn squashed_by(store: &Store, commit: ObjectId) -> Vec<ObjectId> {
    let text = store.read(commit, Kind::Commit).filter(|text| text.contains_str("Squashed commit of the following:"));
    let named = |line: &[u8]| ObjectId::from_hex(line.strip_prefix(b"commit ")?).ok();
    Vec::from_iter(text.iter().flat_map(|text| text.lines()).filter_map(named))
}

impl Repository {
    /// A squash names it as `git merge --squash` does, or else has each file that it changed just as it left it.
    fn is_squashed(&self, store: &Store, tip: ObjectId, branches: &[ObjectId]) -> Option<bool> {
        // A stash keeps its index and its untracked files in further parents.
        let commit = store.commit(tip)?;
        let base = self.git.merge_bases_many(tip, branches).ok()?.first()?.detach();
        let changes = match commit.parents[..] {
            [_] => store.diff(store.tree_of(Some(base))?, commit.tree)?,
            _ => Vec::new(),
        };
        let is_squash = |id: &ObjectId| {
            let has_all = |tree| changes.iter().all(|change| store.entry(tree, change.path.as_ref()) == change.new);
            squashed_by(store, *id).contains(&tip)
                || (!changes.is_empty()
                    && store.tree_of(Some(*id)).is_some_and(has_all)
                    && store.is_ancestor(base, *id))
        };
        let later = self.git.rev_walk(branches.iter().copied()).with_hidden([base]);
        let later = later.sorting(gix::revision::walk::Sorting::ByCommitTime(Default::default())).all().ok()?;
        Some(later.take(MAX_SEARCHED).flatten().any(|commit| is_squash(&commit.id)))
    }

    /// Those of `commits` that would be lost without a ref of their own.
    pub fn unmerged(&self, commits: impl Iterator<Item = ObjectId>, proof: Proof) -> Result<HashSet<ObjectId>> {
        let mut unmerged = self.unreached(commits, &[])?;
        if proof == Proof::AncestryOrSquash && !unmerged.is_empty() {
            let store = self.store()?;
            let branches = Vec::from_iter(self.refs("refs/heads/")?.into_iter().map(|(_, id)| id));
            for tip in Vec::from_iter(unmerged.iter().copied().take(MAX_TIPS)) {
                if self.has_commit(tip) && self.is_squashed(&store, tip, &branches) == Some(true) {
                    unmerged.remove(&tip);
                }
            }
        }
        Ok(unmerged)
    }

    /// Deletes those of a sandbox's refs that are merged, among them the ones that a fetch has set aside.
    pub fn drop_merged_refs(&self, remote: &str, proof: Proof) -> Result<()> {
        let refs =
            [self.refs(&format!("refs/remotes/{remote}/"))?, self.refs(&format!("refs/sbx/{remote}/"))?].concat();
        let unmerged = self.unmerged(refs.iter().map(|(_, id)| *id), proof)?;
        let merged = Vec::from_iter(refs.into_iter().filter(|(_, id)| !unmerged.contains(id)));
        if merged.is_empty() {
            return Ok(());
        }
        self.edit(merged.into_iter().map(|(name, _)| (name, None)))
    }
}
