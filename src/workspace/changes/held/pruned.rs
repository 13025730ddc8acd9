//! Takes what the user's `git gc` has pruned out of the guest's held index and reflogs, which that cannot see.
//!
//! A held commit has a ref on the host. A file that was only staged counts as not staged yet.

use super::aux_refs::AuxRef;
use crate::changes::{Recorder, beneath};
use crate::git::refs::ids_in;
use crate::git::{Difference, Worktree};
use crate::identity::Fingerprint;
use crate::mask::GuestWork;
use gix::bstr::ByteSlice;
use gix::objs::tree::EntryKind;
use rustix::io::Result;

impl Recorder {
    pub(super) fn forget_pruned(&mut self, worktree: &Worktree) -> Result<()> {
        let packs = self.folders.metadata(&worktree.store().folder.join("pack"))?.as_ref().map(Fingerprint::of);
        if self.held_at(&worktree.git.join("HEAD")).is_none()
            || self.packs_seen.insert(worktree.git.clone(), packs) == Some(packs)
        {
            return Ok(());
        }
        if let Some(unstaged) = self.pruned_entries(worktree).filter(|entries| !entries.is_empty()) {
            self.edit_guests_index(worktree, |index| {
                for change in &unstaged {
                    index.stage(change);
                }
                Some(())
            })?;
        }
        let held =
            beneath(&self.event_log.overlay_entries, &worktree.repository.common).map(|(path, _)| path.0.clone());
        for log in Vec::from_iter(held.filter(|path| matches!(self.aux_ref(path), Some((_, AuxRef::Reflog))))) {
            let text = self.held_content(&log).filter(|_| !self.being_written.contains(&*log)).unwrap_or_default();
            let is_whole = |line: &&[u8]| ids_in(line).all(|id| worktree.store().has(id));
            let rest = Vec::from_iter(text.lines_with_terminator().filter(is_whole)).concat();
            if rest != text {
                self.hold_anew(&log, Some(&rest), 0o644)?;
            }
        }
        Ok(())
    }

    /// For each staged file whose blob has gone, the change back to what the guest has committed.
    fn pruned_entries(&self, worktree: &Worktree) -> Option<Vec<Difference>> {
        let store = worktree.store();
        let path = worktree.git.join("index");
        let bytes = self.held_content(&path).filter(|_| !self.being_written.contains(&*path))?;
        let index = worktree.parse_index(&self.folders, &bytes)?;
        let tree = store.tree_of(self.guests_commit(worktree, None))?;
        let pruned = index.files.keys().filter_map(|name| {
            let old = index.entry(name.as_ref()).filter(|it| it.kind != EntryKind::Commit && !it.id.is_empty_blob())?;
            let new = (!store.has(old.id)).then(|| store.entry(tree, name.as_ref()))?;
            // A partial clone lacks some of what is committed too.
            (new != Some(old)).then(|| Difference { path: name.clone(), old: Some(old), new })
        });
        Some(pruned.collect())
    }
}
