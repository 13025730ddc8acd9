//! Finds the files of a merge that the guard would hold, had the guest written them to a share.

use super::merge::{MergePlan, MergeStyle};
use super::{Repository, as_path};
use crate::changes::Shown;
use crate::git::{Difference, Entry, Store};
use crate::guard::{Guarded, Rules, Scan, ScanContext, Settings, references};
use crate::rooted_dirs::RootedDirs;
use anyhow::{Context, Result};
use gix::bstr::ByteSlice;
use gix::objs::tree::EntryKind;
use rustix::fs::FileType;
use std::collections::HashSet;
use std::path::Path;

const MAX_SHOWN: usize = 1 << 20;

pub struct Trigger {
    /// From the repository's top.
    pub path: String,
    /// The commit that has this version, if the merged files do not.
    pub only_in: Option<String>,
    /// Before and after.
    pub sides: [Option<Shown>; 2],
}

struct Review<'a> {
    top: &'a Path,
    store: Store,
    folders: RootedDirs,
    rules: Rules,
}

impl Review<'_> {
    fn content(&self, entry: Option<Entry>) -> Vec<u8> {
        entry.and_then(|entry| self.store.blob(entry.id)).unwrap_or_default()
    }

    /// Whether a `.gitattributes` has git run one of the user's filters or merge drivers on more files.
    fn selects_a_program(&self, change: &Difference) -> bool {
        let [old, new] = [change.old, change.new].map(|side| self.content(side));
        let known = HashSet::<_>::from_iter(old.lines());
        let is_too_large = new.is_empty() && change.new.is_some_and(|new| !new.id.is_empty_blob());
        is_too_large
            || new
                .lines()
                .any(|line| !known.contains(line) && ["filter=", "merge="].iter().any(|it| line.contains_str(it)))
    }

    fn is_trigger(&self, change: &Difference) -> bool {
        let path = self.top.join(as_path(&change.path));
        let is_named = |name: &str| path.file_name().is_some_and(|found| found.eq_ignore_ascii_case(name));
        // Like a link, a submodule can stand in for a folder that has triggers.
        let leads_on = |side: &Entry| matches!(side.kind, EntryKind::Link | EntryKind::Commit);
        let kind = if change.new.as_ref().is_some_and(leads_on) { FileType::Symlink } else { FileType::RegularFile };
        match self.rules.guards(&self.folders, &path, kind) {
            Some(Guarded::Manifest) => {
                let hooks = |side| references::hook_settings(&String::from_utf8_lossy(&self.content(side)));
                kind.is_symlink() || hooks(change.old) != hooks(change.new)
            }
            Some(_) => true,
            // A `HEAD` makes a git folder of one whose config arrives with it.
            None => {
                (is_named("HEAD") && change.old.is_none())
                    || (is_named(".gitattributes") && self.selects_a_program(change))
            }
        }
    }

    /// Guards the scripts that the merged triggers run.
    fn follow_triggers(&mut self, plan: &MergePlan) {
        let read = |path: &Path| {
            let name = path.strip_prefix(self.top).ok().map(|name| name.as_os_str().as_encoded_bytes().as_bstr());
            self.content(name.and_then(|name| self.store.entry(plan.tree, name)))
        };
        let mut run = Vec::new();
        for change in plan.changes.iter().filter(|change| self.is_trigger(change)) {
            let trigger = self.top.join(as_path(&change.path));
            run.extend(references::follow(&trigger, self.top, self.rules.scan.outside.home(), &read).files);
        }
        self.rules.add_references(&run);
    }

    /// What a commit has that none of its parents has.
    fn made_by(&self, id: gix::ObjectId) -> Option<Vec<Difference>> {
        let commit = self.store.commit(id)?;
        let parents = Vec::from_iter(commit.parents.iter().filter_map(|parent| self.store.tree_of(Some(*parent))));
        let mut changes = self.store.diff(parents.first().copied().or(self.store.tree_of(None))?, commit.tree)?;
        changes.retain(|change| parents.iter().all(|tree| self.store.entry(*tree, change.path.as_ref()) != change.new));
        Some(changes)
    }

    fn describe(&self, change: &Difference, only_in: Option<String>) -> Trigger {
        let show = |entry: Entry| Shown {
            mode: entry.mode(),
            bytes: self.store.blob(entry.id).filter(|bytes| bytes.len() <= MAX_SHOWN),
        };
        Trigger { path: change.path.to_string(), only_in, sides: [change.old.map(show), change.new.map(show)] }
    }
}

impl Repository {
    /// Unless it squashes, that includes a version that a later commit reverts, since a rebase or a bisect checks it out.
    pub fn triggers_of(&self, plan: &MergePlan, settings: Settings, outside: ScanContext) -> Result<Vec<Trigger>> {
        let folders = RootedDirs::at(&self.top)?;
        // A commit can have files in a folder that would be guest-only.
        let settings = Settings { guest_only: Vec::new(), mask: Vec::new(), ..settings };
        let (scan, _) = Scan::take(&folders, Scan { settings, outside, ..Scan::default() }, &|_| false);
        let mut review = Review { top: &self.top, store: self.store()?, folders, rules: Rules::new(scan) };
        review.follow_triggers(plan);
        let merged = plan.changes.iter().filter(|change| review.is_trigger(change));
        let mut triggers = Vec::from_iter(merged.map(|change| review.describe(change, None)));
        let mut seen = HashSet::new();
        for id in plan.commits.iter().rev().filter(|_| plan.style == MergeStyle::Merge) {
            let changes = review.made_by(*id).with_context(|| format!("cannot read the commit {id}"))?;
            for change in changes.iter().filter(|change| change.new.is_some() && review.is_trigger(change)) {
                let is_final = review.store.entry(plan.tree, change.path.as_ref()) == change.new;
                if !is_final && seen.insert((change.path.clone(), change.new)) {
                    triggers.push(review.describe(change, Some(id.to_hex_with_len(10).to_string())));
                }
            }
        }
        Ok(triggers)
    }
}
