//! Walks commits from the newest to the oldest, only as far as a query needs.

use super::{Commit, Store};
use gix::ObjectId;
use sbx_base::sync::lock;
use std::collections::{BinaryHeap, HashMap, HashSet, VecDeque};

/// No walk goes further.
pub const MAX_COMMITS: usize = 200_000;

const MAX_KEPT_WALKS: usize = 2;

/// The last ones, by their tips. A fetch asks of the same branches once for each ref that it brings.
pub type Walks = VecDeque<(Vec<ObjectId>, Walk)>;

#[derive(Default)]
pub struct Walk {
    by_time: BinaryHeap<(i64, ObjectId)>,
    pending: HashMap<ObjectId, Commit>,
    seen: HashSet<ObjectId>,
    /// Neither these nor their ancestors are walked.
    ends: HashSet<ObjectId>,
}

impl Walk {
    pub fn new(store: &Store, tips: impl IntoIterator<Item = ObjectId>, ends: HashSet<ObjectId>) -> Self {
        let mut walk = Self { ends, ..Self::default() };
        for tip in tips {
            walk.add(store, tip);
        }
        walk
    }

    fn add(&mut self, store: &Store, id: ObjectId) {
        if self.seen.len() < MAX_COMMITS
            && !self.ends.contains(&id)
            && self.seen.insert(id)
            && let Some(commit) = store.commit(id)
        {
            self.by_time.push((commit.time, id));
            self.pending.insert(id, commit);
        }
    }

    pub fn next(&mut self, store: &Store) -> Option<(ObjectId, Commit)> {
        let (_, id) = self.by_time.pop()?;
        let commit = self.pending.remove(&id)?;
        for parent in &commit.parents {
            self.add(store, *parent);
        }
        Some((id, commit))
    }

    /// It may miss a commit that claims to be newer than its child.
    pub fn reaches(&mut self, store: &Store, id: ObjectId) -> bool {
        let time = store.commit(id).map_or(i64::MAX, |commit| commit.time);
        while !self.seen.contains(&id) && self.by_time.peek().is_some_and(|(newest, _)| *newest >= time) {
            self.next(store);
        }
        self.seen.contains(&id)
    }
}

impl Store {
    /// Puts `question` to a walk from `tips`, which goes on where an earlier one from there stopped.
    pub(in crate::git) fn walk_from<T>(
        &self,
        tips: Vec<ObjectId>,
        ends: &HashSet<ObjectId>,
        query: impl FnOnce(&mut Walk) -> T,
    ) -> T {
        let mut walks = lock(&self.walks);
        let place = walks.iter().position(|(kept_tips, walk)| *kept_tips == tips && walk.ends == *ends);
        let kept = place.and_then(|place| walks.remove(place));
        let mut walk = kept.map_or_else(|| Walk::new(self, tips.iter().copied(), ends.clone()), |(_, walk)| walk);
        let result = query(&mut walk);
        walks.push_front((tips, walk));
        walks.truncate(MAX_KEPT_WALKS);
        result
    }

    /// A commit counts as its own ancestor.
    pub fn is_ancestor(&self, old: ObjectId, new: ObjectId) -> bool {
        Walk::new(self, [new], HashSet::new()).reaches(self, old)
    }

    /// Up to `limit` commits that `tip` leads to and none of `known` does, the newest first.
    pub fn commits_beyond(&self, tip: ObjectId, known: Vec<ObjectId>, limit: usize) -> Vec<ObjectId> {
        let mut pending = VecDeque::from([tip]);
        let mut seen = HashSet::new();
        let mut found = Vec::new();
        self.walk_from(known, &HashSet::new(), |known| {
            while let Some(id) = pending.pop_front().filter(|_| found.len() < limit) {
                if seen.insert(id) && !known.reaches(self, id) {
                    pending.extend(self.commit(id).into_iter().flat_map(|commit| commit.parents));
                    found.push(id);
                }
            }
        });
        found
    }
}
