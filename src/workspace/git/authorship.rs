//! Tells the user's commits from those of guests, across sandboxes and runs.
//!
//! The record is a file in the git folder that no guest sees, so it goes wherever the repository does. A file server
//! adds to it before it lets a ref move. The user's commits are all others that the local branches lead to.

use super::refs::id_of;
use super::repository::Repository;
use super::store::Entry;
use super::walk::{MAX_COMMITS, Walk};
use crate::folders::Folders;
use crate::identity::Identity;
use gix::ObjectId;
use gix::bstr::{BStr, BString};
use rustix::fs::{Mode, OFlags, openat};
use sbx_base::sync::lock;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io::Write;
use std::sync::MutexGuard;

pub const RECORD: &str = "sbx-authorship";
const VERSION: u32 = 1;
/// Past this, or past [`MAX_COMMITS`] in one move, no commit counts as the user's.
const MAX_RECORD: u64 = 32 << 20;
/// Of the user's commits, so many of the newest are searched for a version of a file.
const MAX_SEARCHED: usize = 50_000;

fn heading() -> String {
    format!("version {VERSION}")
}

#[derive(Default)]
struct Record {
    /// `guest ID`: a guest brought this commit to a branch.
    guests: HashSet<ObjectId>,
    /// `missing ID`: one of those named this parent, which was not there, and which a guest could add later.
    missing: HashSet<ObjectId>,
    /// `left ID`: a guest took a branch off this commit, which is no less committed for that.
    left: BTreeSet<ObjectId>,
    /// `approved DIGEST`: the user has had this version of a guarded file in place, and no `withdrawn DIGEST` follows.
    approved: HashSet<String>,
    /// `overflow`, or a record that cannot be read.
    is_void: bool,
}

/// The user's commits, as far as they have been walked.
#[derive(Default)]
struct History {
    starts: BTreeSet<ObjectId>,
    walk: Walk,
    trees: Vec<ObjectId>,
    /// For each path, how many of `trees` were searched, and what they had.
    versions: HashMap<BString, (usize, HashSet<Entry>)>,
}

#[derive(Default)]
pub struct Authorship {
    read_as: Option<(Identity, u64)>,
    record: Record,
    history: History,
}

fn digest(name: &BStr, entry: Entry) -> String {
    sbx_base::hash::sha256(&[name, format!("\0{:o} {}", entry.mode(), entry.id).as_bytes()].concat())
}

impl Record {
    fn parse(text: &str) -> Self {
        let mut record =
            Self { is_void: text.lines().next().is_some_and(|first| first != heading()), ..Self::default() };
        // A line that a crash has torn announced what was never done.
        for line in text.lines() {
            match line.split_once(' ') {
                Some(("guest", id)) => record.guests.extend(id_of(id)),
                Some(("missing", id)) => record.missing.extend(id_of(id)),
                Some(("left", id)) => record.left.extend(id_of(id)),
                Some(("approved", digest)) => record.approved.extend([digest.into()]),
                Some(("withdrawn", digest)) => _ = record.approved.remove(digest),
                _ => record.is_void |= line == "overflow",
            }
        }
        record
    }
}

impl Repository {
    fn authorship(&self, folders: &Folders) -> MutexGuard<'_, Authorship> {
        let (mut authorship, path) = (lock(&self.authorship), self.common.join(RECORD));
        let now = folders.status(&path).ok().flatten().map(|found| (Identity::of(&found), found.size));
        if now != authorship.read_as {
            authorship.read_as = now;
            authorship.record = match folders.read(&path, MAX_RECORD) {
                Ok(bytes) => Record::parse(&String::from_utf8_lossy(&bytes)),
                Err(_) => Record { is_void: now.is_some(), ..Record::default() },
            };
        }
        authorship
    }

    fn append(&self, folders: &Folders, lines: &str) -> Option<()> {
        if lines.is_empty() {
            return Some(());
        }
        let flags =
            OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let opened = openat(folders.open(&self.common).ok()?.into_folder(), RECORD, flags, Mode::from_raw_mode(0o644));
        let mut file = std::fs::File::from(opened.ok()?);
        let start = if file.metadata().ok()?.len() == 0 { heading() } else { String::new() };
        file.write_all(format!("{start}\n{lines}").as_bytes()).ok()
    }

    /// To be called before a guest moves a branch or a `HEAD` from `old` to `new`, which it must not do if this fails.
    pub fn record_move(&self, folders: &Folders, old: Option<ObjectId>, new: Option<ObjectId>) -> Option<()> {
        let authorship = self.authorship(folders);
        let record = &authorship.record;
        if record.is_void {
            return Some(());
        }
        let tips = self.tips(folders, "refs/heads").into_iter().chain(record.left.iter().copied());
        let mut known = Walk::new(&self.store, tips, record.missing.clone());
        let (mut lines, mut seen, mut pending) = (String::new(), HashSet::new(), Vec::from_iter(new));
        while let Some(id) = pending.pop() {
            if !seen.insert(id)
                || record.guests.contains(&id)
                || record.missing.contains(&id)
                || known.reaches(&self.store, id)
            {
                continue;
            }
            if seen.len() > MAX_COMMITS {
                return self.append(folders, "overflow\n");
            }
            match self.store.commit(id) {
                Some(commit) => {
                    lines += &format!("guest {id}\n");
                    pending.extend(commit.parents);
                }
                None => lines += &format!("missing {id}\n"),
            }
        }
        if let Some(old) = old.filter(|old| !seen.contains(old) && !record.left.contains(old)) {
            lines += &format!("left {old}\n");
        }
        self.append(folders, &lines)
    }

    /// The commits that guests have taken branches off.
    pub fn left(&self, folders: &Folders) -> Vec<ObjectId> {
        self.authorship(folders).record.left.iter().copied().collect()
    }

    pub fn approve(&self, folders: &Folders, name: &BStr, entry: Entry) -> Option<()> {
        let digest = digest(name, entry);
        let is_known = self.authorship(folders).record.approved.contains(&digest);
        if is_known { Some(()) } else { self.append(folders, &format!("approved {digest}\n")) }
    }

    pub fn withdraw(&self, folders: &Folders, name: &BStr, entry: Entry) -> Option<()> {
        let digest = digest(name, entry);
        let is_known = self.authorship(folders).record.approved.contains(&digest);
        if is_known { self.append(folders, &format!("withdrawn {digest}\n")) } else { Some(()) }
    }

    fn first_of_the_user(&self, record: &Record, tips: Vec<ObjectId>) -> Vec<ObjectId> {
        let (mut found, mut seen, mut pending) = (Vec::new(), HashSet::new(), tips);
        while let Some(id) = pending.pop().filter(|_| !record.is_void) {
            if !seen.insert(id) || record.missing.contains(&id) {
                continue;
            }
            if record.guests.contains(&id) {
                pending.extend(self.store.commit(id).into_iter().flat_map(|commit| commit.parents).rev());
            } else {
                found.push(id);
            }
        }
        found
    }

    /// The user's commits on which guests have built `tip`, that by first parents first. `tip` is or was on a branch.
    pub fn bases(&self, folders: &Folders, tip: ObjectId) -> Vec<ObjectId> {
        self.first_of_the_user(&self.authorship(folders).record, vec![tip])
    }

    /// The same for a commit that a guest is about to put on a branch.
    pub fn bases_of_new(&self, folders: &Folders, tip: ObjectId) -> Vec<ObjectId> {
        let authorship = self.authorship(folders);
        let record = &authorship.record;
        let tips = self.tips(folders, "refs/heads").into_iter().chain(record.left.iter().copied());
        let (mut reached, mut seen, mut pending) = (Vec::new(), HashSet::new(), vec![tip]);
        self.store.walk_from(tips.collect(), &record.missing, |known| {
            while let Some(id) = pending.pop().filter(|_| seen.len() < MAX_COMMITS) {
                if !seen.insert(id) {
                    continue;
                }
                if known.reaches(&self.store, id) {
                    reached.insert(0, id);
                } else {
                    pending.extend(self.store.commit(id).into_iter().flat_map(|commit| commit.parents).rev());
                }
            }
        });
        self.first_of_the_user(record, reached)
    }

    pub fn is_approved(&self, folders: &Folders, name: &BStr, entry: Entry) -> bool {
        self.authorship(folders).record.approved.contains(&digest(name, entry))
            || self.is_committed(folders, name, entry)
    }

    /// Whether one of the user's commits has `entry` at `name`.
    pub fn is_committed(&self, folders: &Folders, name: &BStr, entry: Entry) -> bool {
        if !self.store.has(entry.id) {
            return false;
        }
        let mut authorship = self.authorship(folders);
        let Authorship { record, history, .. } = &mut *authorship;
        let tips = [self.tips(folders, "refs/heads"), record.left.iter().copied().collect()].concat();
        let starts = BTreeSet::from_iter(self.first_of_the_user(record, tips));
        if starts != history.starts {
            let walk = Walk::new(&self.store, starts.iter().copied(), record.missing.clone());
            *history = History { starts, walk, ..History::default() };
        }
        let History { walk, trees, versions, .. } = history;
        let (searched, found) = versions.entry(name.into()).or_default();
        while !found.contains(&entry) && *searched < MAX_SEARCHED {
            if let Some(tree) = trees.get(*searched) {
                found.extend(self.store.entry(*tree, name));
                *searched += 1;
                continue;
            }
            let Some((id, commit)) = walk.next(&self.store) else { break };
            trees.extend((!record.guests.contains(&id)).then_some(commit.tree));
        }
        found.contains(&entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_a_record_is_read_and_a_newer_one_trusts_nothing() {
        let text = include_str!("../../../tests/data/formats/sbx-authorship");
        let Record { guests, missing, left, approved, is_void } = Record::parse(text);
        assert_eq!((guests.len(), missing.len(), left.len(), approved.len(), is_void), (2, 1, 1, 1, false));
        assert!(Record::parse(&text.replace(&heading(), "version 2")).is_void);
    }
}
