//! What a new list of tables needs before it lands, beyond the checking of its refs.

use crate::changes::{Intent, Recorder};
use crate::copy::write_file;
use crate::git::refs::{Packed, branch_of, id_of};
use crate::git::{MAX_FILE, common_folder, ref_store, reftable};
use gix::ObjectId;
use gix::bstr::ByteSlice;
use rustix::io::Result;
use sbx_base::path_patterns::folded;
use std::collections::HashSet;
use std::path::Path;

impl Recorder {
    /// A reftable moves `HEAD` in the same step as the branch, so the files that its checkout deleted are applied
    /// first.
    pub(super) fn prepare_stack(&mut self, git: &Path, list: &[u8]) -> Result<()> {
        self.restore_tables(git, list)?;
        if let Some((worktree, commit)) = self.masks().worktree_at(git).zip(self.commit_in_stack(git, list))
            && let Err(error) = self.auto_apply_worktree(&worktree, Some(commit))
        {
            // They are checked with the refs.
            tracing::warn!(%error, top = ?worktree.top, "cannot check a worktree's held files, so they stay held");
        }
        Ok(())
    }

    /// Git merges the tables that it was shown into new ones, which must not cost the user their stashes.
    fn restore_tables(&mut self, git: &Path, list: &[u8]) -> Result<()> {
        let tables = list.lines().filter_map(|name| reftable::table_path(git, name));
        for table in Vec::from_iter(tables.filter(|table| !self.is_live_table(table))) {
            if let Some(whole) = self.masks().restore_table(git, &table) {
                let write = |folders: &_| write_file(folders, &table, &whole, 0o100644);
                self.around_unseen(&[(&table, Intent::Destroy)], true, write)?;
            }
        }
        Ok(())
    }

    fn commit_in_stack(&self, git: &Path, list: &[u8]) -> Option<ObjectId> {
        let stack = reftable::read_stack(&self.folders, git, list)?;
        let head = stack.get(Path::new("HEAD"))?;
        let shared = |branch: &Path| ref_store::value(&self.folders, common_folder(git), branch);
        match branch_of(head) {
            Some(branch) => id_of(&stack.get(branch).cloned().or_else(|| shared(branch))?),
            None => id_of(head),
        }
    }

    /// Whether the reflogs in the tables that a reftable gains with this list may be the host's.
    pub(super) fn admits_tables(&self, git: &Path, list: &[u8]) -> Option<bool> {
        let old = self.folders.read(&git.join("reftable/tables.list"), MAX_FILE).unwrap_or_default();
        let logs_only_in = |list: &[u8], other: &[u8]| {
            let other = HashSet::<_>::from_iter(other.lines());
            reftable::read_logs(&self.folders, git, list.lines().filter(|table| !other.contains(table)))
        };
        // Git merges tables into one, and renames a reflog by writing it again.
        let mut added = logs_only_in(list, &old)?;
        let merged = logs_only_in(&old, list).unwrap_or_default();
        let merged = HashSet::<_>::from_iter(&merged);
        added.retain(|entry| !merged.contains(entry) && entry.0 != b"AUTO_MERGE");
        if added.is_empty() || !self.checks_names_in(git) {
            return Some(true);
        }
        let repository = self.repositories.open(&self.folders, git)?;
        let stacks = [&old[..], list].map(|list| reftable::read_stack(&self.folders, git, list).unwrap_or_default());
        let shared = if repository.common == git {
            Packed::new()
        } else {
            ref_store::list(&self.folders, &repository.common, "refs")
        };
        let is_branch = |name: &Path| stacks.iter().chain([&shared]).any(|refs| refs.contains_key(name));
        // The new values of the other refs are checked as such.
        let is_checked = |name: &Path| !name.starts_with("refs/sbx") && folded(name) != ["auto_merge"];
        let named = stacks.iter().chain([&shared]).flatten().filter(|(name, _)| is_checked(name));
        let mut known = HashSet::from_iter(named.filter_map(|(_, value)| id_of(value)));
        added.retain(|(_, entry)| !self.admits_entry(&repository, entry, &mut known, is_branch));
        let hosts = if added.is_empty() { Vec::new() } else { reftable::logs(&self.folders, git) };
        known.extend(hosts.iter().flat_map(|(_, entry)| entry.ids));
        let hosts = HashSet::<_>::from_iter(hosts.iter().map(|(_, entry)| entry));
        let mut is_admitted =
            |entry| hosts.contains(entry) || self.admits_entry(&repository, entry, &mut known, is_branch);
        Some(added.iter().all(|(_, entry)| is_admitted(entry)))
    }
}
