//! How far the agents that work in a repository have taken its branch.

use super::Repository;
use crate::git::authorship::{RECORD, Record};
use gix::ObjectId;
use gix::revision::walk::Sorting;
use sbx_base::time::Timestamp;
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

    /// How many of the commits that `HEAD` gained between those times a guest brought there.
    pub fn guest_commits(&self, from: Timestamp, until: Option<Timestamp>) -> Option<usize> {
        let seconds = |time: Timestamp| time.since(Timestamp::from_unix_seconds(0)).as_secs() as i64;
        let (commit, guests) = self.commit.zip(self.guests.as_ref())?;
        let recent = Sorting::ByCommitTimeCutoff { order: Default::default(), seconds: seconds(from) };
        // The walk is short, and would open the commit graph each time.
        let commits = self.git.rev_walk([commit]).sorting(recent).use_commit_graph(false).all().ok()?;
        let by_guests = commits.map_while(Result::ok).take(MAX_COMMITS).filter(|commit| guests.contains(&commit.id));
        Some(by_guests.filter(|commit| until.is_none_or(|until| commit.commit_time <= Some(seconds(until)))).count())
    }
}
