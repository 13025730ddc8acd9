//! How far the agents that work in a repository have taken its branch.

use super::Repository;
use crate::git::authorship::{RECORD, Record};
use gix::ObjectId;
use gix::revision::walk::Sorting;
use std::collections::HashSet;

/// Older commits are not looked at.
const MAX_COMMITS: usize = 1000;

/// What a repository had checked out when this was read.
pub struct CheckedOut {
    pub branch: Option<String>,
    git: gix::Repository,
    commit: Option<ObjectId>,
    /// The commits that guests made, unless that record cannot be read.
    guests: Option<HashSet<ObjectId>>,
}

impl CheckedOut {
    pub fn read(repository: Repository) -> Self {
        let record = sbx_base::text::read(&repository.git.common_dir().join(RECORD));
        Self {
            branch: repository.branch().map(|name| name.shorten().to_string()),
            commit: repository.head().ok().flatten(),
            guests: record.ok().map(|text| Record::parse(&text.unwrap_or_default()).guests),
            git: repository.git,
        }
    }

    /// How many of the commits that `HEAD` has gained since then, in Unix seconds, a guest brought there.
    pub fn guest_commits_since(&self, seconds: i64) -> Option<usize> {
        let (commit, guests) = self.commit.zip(self.guests.as_ref())?;
        let recent = Sorting::ByCommitTimeCutoff { order: Default::default(), seconds };
        // The walk is short, and would open the commit graph each time.
        let commits = self.git.rev_walk([commit]).sorting(recent).use_commit_graph(false).all().ok()?;
        Some(commits.map_while(Result::ok).take(MAX_COMMITS).filter(|commit| guests.contains(&commit.id)).count())
    }
}
