//! How far the agents that work in a repository have taken its branch.

use super::Repository;
use crate::git::authorship::{RECORD, Record};
use gix::revision::walk::Sorting;

/// Older commits are not looked at.
const MAX_COMMITS: usize = 1000;

impl Repository {
    /// How many of the commits that `HEAD` has gained since then, in Unix seconds, a guest brought there.
    pub fn guest_commits_since(&self, seconds: i64) -> Option<usize> {
        let record = sbx_base::text::read(&self.git.common_dir().join(RECORD)).ok()?;
        let guests = Record::parse(&record.unwrap_or_default()).guests;
        let recent = Sorting::ByCommitTimeCutoff { order: Default::default(), seconds };
        let commits = self.git.head_id().ok()?.ancestors().sorting(recent).all().ok()?;
        Some(commits.map_while(Result::ok).take(MAX_COMMITS).filter(|commit| guests.contains(&commit.id)).count())
    }
}
