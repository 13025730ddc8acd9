//! Gives git the merge base that an earlier squash has hidden.
//!
//! A squash keeps no link to the commits in it. Merging from the older base would drop whatever the agent has taken back
//! since, and have its later edits conflict with its own. So, for one merge, git is told that they are parents of `HEAD`.

use super::Repository;
use super::merged::squashed_by;
use crate::git::Store;
use anyhow::{Context, Result};
use gix::ObjectId;
use sbx_base::error::hinted;
use std::collections::HashSet;
use std::io::Write;
use tempfile::NamedTempFile;

/// How many of the user's commits are searched for a squash's message.
const MAX_SEARCHED: usize = 20_000;
/// How many commits are tried by their content, each with a run of git.
const MAX_TRIED: usize = 10;

pub(super) struct Grafts {
    pub file: NamedTempFile,
    /// The guest's commits that the user's branch has as content.
    pub squashed: Vec<ObjectId>,
}

impl Repository {
    /// `commits` are the guest's that `head` lacks, the newest first. A squash whose message was rewritten is known by
    /// its content, if it is of one of those that were `taken` before.
    pub(super) fn find_grafts(
        &self,
        store: &Store,
        head: ObjectId,
        commits: &[ObjectId],
        taken: &HashSet<ObjectId>,
    ) -> Result<Option<Grafts>> {
        let Some(tip) = commits.first() else { return Ok(None) };
        let users = store.commits_beyond(head, vec![*tip], MAX_SEARCHED);
        if users.is_empty() {
            return Ok(None);
        }
        let named = HashSet::<_>::from_iter(users.iter().flat_map(|id| squashed_by(store, *id)));
        let mut squashed = Vec::from_iter(commits.iter().copied().filter(|id| named.contains(id)));
        let unnamed = commits.iter().take_while(|id| !named.contains(*id)).filter(|id| taken.contains(*id));
        for id in unnamed.take(MAX_TRIED) {
            let known = self.write_grafts(store, head, &squashed)?;
            let (tree, is_clean) = self.merged_tree(store, Some(head), *id, known.as_ref())?;
            if is_clean && Some(tree) == store.tree_of(Some(head)) {
                squashed.push(*id);
                break;
            }
        }
        self.write_grafts(store, head, &squashed)
    }

    fn write_grafts(&self, store: &Store, head: ObjectId, squashed: &[ObjectId]) -> Result<Option<Grafts>> {
        let Some(one) = squashed.first() else { return Ok(None) };
        let parents = &store.commit(head).context("cannot read your HEAD")?.parents;
        let mut file = NamedTempFile::new()?;
        writeln!(file, "{head}{}", String::from_iter(parents.iter().chain(squashed).map(|id| format!(" {id}"))))?;
        let grafts = Grafts { file, squashed: squashed.into() };
        let ran =
            self.run_grafted(&["merge-base", "--is-ancestor", &one.to_string(), &head.to_string()], Some(&grafts))?;
        if !ran.status.success() {
            let hint = "`sbx fetch`, and `git cherry-pick` the newer commits";
            return Err(hinted("part of that work was squashed before, and your git cannot merge from there", hint));
        }
        Ok(Some(grafts))
    }
}
