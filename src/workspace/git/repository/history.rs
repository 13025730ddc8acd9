//! Tells the user's commits from those of guests, by the record of authorship, and adds to that record.

use super::Repository;
use crate::git::authorship::{Authorship, History, RECORD, Record, digest, heading};
use crate::git::store::{Entry, MAX_COMMITS, Walk};
use crate::identity::Identity;
use crate::rooted_dirs::RootedDirs;
use gix::ObjectId;
use gix::bstr::BStr;
use rustix::fs::{Mode, OFlags, openat};
use sbx_base::sync::lock;
use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::sync::MutexGuard;

/// Past this, or past [`MAX_COMMITS`] in one move, no commit counts as the user's.
const MAX_RECORD: u64 = 32 << 20;
/// Of the user's commits, so many of the newest are searched for a version of a file.
const MAX_SEARCHED: usize = 50_000;

impl Repository {
    fn authorship(&self, folders: &RootedDirs) -> MutexGuard<'_, Authorship> {
        let mut authorship = lock(&self.authorship);
        let path = self.common.join(RECORD);
        let now = folders.metadata(&path).ok().flatten().map(|found| (Identity::of(&found), found.size));
        if now != authorship.read_as {
            authorship.read_as = now;
            authorship.record = match folders.read(&path, MAX_RECORD) {
                Ok(bytes) => Record::parse(&String::from_utf8_lossy(&bytes)),
                Err(_) => Record { is_void: now.is_some(), ..Record::default() },
            };
        }
        authorship
    }

    /// A failure is logged, since some callers go on without the record.
    fn append(&self, folders: &RootedDirs, lines: &str) -> Option<()> {
        let appended = self.try_append(folders, lines);
        if let Err(error) = &appended {
            tracing::warn!(%error, git = ?self.common, "cannot add to the record of authorship and approvals");
        }
        appended.ok()
    }

    fn try_append(&self, folders: &RootedDirs, lines: &str) -> std::io::Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let flags =
            OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let folder = folders.open(&self.common)?.into_folder()?;
        let mut file = std::fs::File::from(openat(folder, RECORD, flags, Mode::from_raw_mode(0o644))?);
        let start = if file.metadata()?.len() == 0 { heading() } else { String::new() };
        file.write_all(format!("{start}\n{lines}").as_bytes())
    }

    /// To be called before a guest moves a branch or a `HEAD` from `old` to `new`, which it must not do if this fails.
    pub fn record_move(&self, folders: &RootedDirs, old: Option<ObjectId>, new: Option<ObjectId>) -> Option<()> {
        let authorship = self.authorship(folders);
        let record = &authorship.record;
        if record.is_void {
            return Some(());
        }
        let tips = self.tips(folders, "refs/heads").into_iter().chain(record.left.iter().copied());
        let mut known = Walk::new(&self.store, tips, record.missing.clone());
        let mut lines = String::new();
        let mut seen = HashSet::new();
        let mut pending = Vec::from_iter(new);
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
    pub fn left(&self, folders: &RootedDirs) -> Vec<ObjectId> {
        self.authorship(folders).record.left.iter().copied().collect()
    }

    pub fn approve(&self, folders: &RootedDirs, name: &BStr, entry: Entry) -> Option<()> {
        let digest = digest(name, entry);
        let is_known = self.authorship(folders).record.approved.contains(&digest);
        if is_known { Some(()) } else { self.append(folders, &format!("approved {digest}\n")) }
    }

    pub fn withdraw(&self, folders: &RootedDirs, name: &BStr, entry: Entry) -> Option<()> {
        let digest = digest(name, entry);
        let is_known = self.authorship(folders).record.approved.contains(&digest);
        if is_known { self.append(folders, &format!("withdrawn {digest}\n")) } else { Some(()) }
    }

    fn first_of_the_user(&self, record: &Record, tips: Vec<ObjectId>) -> Vec<ObjectId> {
        let mut found = Vec::new();
        let mut seen = HashSet::new();
        let mut pending = tips;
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
    pub fn bases(&self, folders: &RootedDirs, tip: ObjectId) -> Vec<ObjectId> {
        self.first_of_the_user(&self.authorship(folders).record, vec![tip])
    }

    /// The same for a commit that a guest is about to put on a branch.
    pub fn bases_of_new(&self, folders: &RootedDirs, tip: ObjectId) -> Vec<ObjectId> {
        let authorship = self.authorship(folders);
        let record = &authorship.record;
        let tips = self.tips(folders, "refs/heads").into_iter().chain(record.left.iter().copied());
        let mut reached = Vec::new();
        let mut seen = HashSet::new();
        let mut pending = vec![tip];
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

    pub fn is_approved(&self, folders: &RootedDirs, name: &BStr, entry: Entry) -> bool {
        self.authorship(folders).record.approved.contains(&digest(name, entry))
            || self.is_committed(folders, name, entry)
    }

    /// Whether one of the user's commits has `entry` at `name`.
    pub fn is_committed(&self, folders: &RootedDirs, name: &BStr, entry: Entry) -> bool {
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
            if !record.guests.contains(&id) {
                trees.push(commit.tree);
            }
        }
        found.contains(&entry)
    }
}
