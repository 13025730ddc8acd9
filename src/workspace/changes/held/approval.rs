//! Says whether a version of a file needs the user's approval to reach the host: in its folder, an index or a commit.

use crate::changes::{Event, OverlayEntry, OverlayKind, Recorder};
use crate::git::{Difference, Entry, Worktree};
use crate::guard::git_hazards::{MAX_CHECKED, Proposal};
use crate::guard::{Guarded, ignore, rebase_todo, references};
use crate::mask::{Visibility, is_checkout_of};
use gix::bstr::ByteSlice;
use gix::objs::Kind;
use gix::objs::tree::EntryKind;
use rustix::fs::FileType;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// A larger guarded file is held even if it is committed.
pub const MAX_COMMITTED: u64 = 64 << 20;

/// Whether the host's worktree is going to be on a commit.
#[derive(Clone, Copy, PartialEq)]
pub enum Placement {
    CheckedOut,
    Aside,
}

/// A file's content or a link's target, with its mode.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub mode: u16,
    pub bytes: &'a [u8],
}

impl Candidate<'_> {
    fn kind(&self) -> FileType {
        sbx_host::fs::file_type(self.mode)
    }

    fn entry_kind(&self) -> Option<EntryKind> {
        match self.kind() {
            FileType::Symlink => Some(EntryKind::Link),
            FileType::RegularFile if self.mode & 0o100 != 0 => Some(EntryKind::BlobExecutable),
            FileType::RegularFile => Some(EntryKind::Blob),
            _ => None,
        }
    }
}

impl Recorder {
    /// Why a change to anything but a folder at `path` is checked, if the guard is on.
    pub fn guards<'a>(&self, path: &'a Path, kind: FileType) -> Option<Guarded<'a>> {
        if !self.rules.scan.settings.guard {
            return None;
        }
        self.rules.guards(&self.folders, path, kind).or_else(|| {
            let folder = ignore::folder_ruled_by(path)?;
            (!self.masks().concealed_beneath(folder).is_empty()).then_some(Guarded::IgnoreRules)
        })
    }

    /// Whether git would still ignore the hidden files that it ignores now, with `rules` at `path`.
    pub(super) fn keeps_ignored(&self, path: &Path, rules: &[u8]) -> bool {
        let folders = &self.folders;
        let outside = &self.rules.scan.outside;
        let read = |file: PathBuf| if file == path { rules.into() } else { ignore::rules_in(folders, &file) };
        let hidden = ignore::folder_ruled_by(path).map(|folder| self.masks().concealed_beneath(folder));
        hidden.iter().flatten().all(|file| {
            ignore::is_ignored_by(folders, outside, file, false, &read)
                || !ignore::is_ignored(folders, outside, file, false)
        })
    }

    /// Whether the user has committed this version at this very path, or has had it in place there.
    pub(super) fn is_approved(&self, path: &Path, version: Candidate<'_>) -> bool {
        let worktree = self.masks().worktree_of(path).filter(|_| self.rules.git_folder_of(path).is_none());
        let Some((worktree, kind)) = worktree.zip(version.entry_kind()) else { return false };
        let Some(name) = worktree.name_of(path) else { return false };
        // On some file systems every file is executable.
        let keeps_mode =
            matches!(self.folders.metadata(path), Ok(Some(host)) if (host.mode ^ version.mode) & 0o170100 == 0);
        let other_kind = (kind == EntryKind::BlobExecutable && keeps_mode).then_some(EntryKind::Blob);
        let blobs = BTreeSet::from([version.bytes.to_vec(), version.bytes.replace("\r\n", "\n")]);
        let ids = blobs.iter().filter_map(|blob| worktree.store().id_of(Kind::Blob, blob));
        let mut entries = ids.flat_map(|id| [kind].into_iter().chain(other_kind).map(move |kind| Entry { kind, id }));
        entries.any(|entry| worktree.repository.is_approved(&self.folders, name, entry))
    }

    /// The user is undoing the version that `path` has now, so it needs their approval again. `None` if nothing was
    /// done.
    pub(in crate::changes) fn withdraw_approval(&self, path: &Path) -> Option<()> {
        let host = self.folders.metadata(path).ok()??;
        self.guards(path, host.kind()).filter(|_| self.rules.git_folder_of(path).is_none())?;
        let worktree = self.masks().worktree_of(path)?;
        let bytes = self.folders.read(path, MAX_COMMITTED).ok()?;
        let kind = Candidate { mode: host.mode, bytes: &bytes }.entry_kind()?;
        let entry = Entry { kind, id: worktree.store().id_of(Kind::Blob, &bytes)? };
        worktree.repository.withdraw(&self.folders, worktree.name_of(path)?, entry)
    }

    pub(super) fn has_approved_file(&self, path: &Path) -> bool {
        let host = self.folders.metadata(path).ok().flatten().zip(self.folders.read(path, MAX_COMMITTED).ok());
        host.is_some_and(|(host, bytes)| self.is_approved(path, Candidate { mode: host.mode, bytes: &bytes }))
    }

    /// What would become a trigger if `path` had this version, and is not guarded yet.
    pub(in crate::changes) fn newly_run_by(&self, path: &Path, version: Candidate<'_>) -> Vec<PathBuf> {
        let Some(top) =
            self.masks().worktree_of(path).map(|it| it.top).or_else(|| Some(self.folders.root_of(path)?.0.clone()))
        else {
            return Vec::new();
        };
        let mut run = Vec::new();
        if version.kind().is_symlink() {
            run.push(sbx_base::path::normalise(&path.with_file_name(OsStr::from_bytes(version.bytes))));
            run.extend(self.folders.files_beneath(&run[0]));
        } else if self.rules.is_run(&self.folders, path) {
            let read = |file: &Path| {
                if file == path {
                    version.bytes.into()
                } else {
                    self.folders.read(file, MAX_CHECKED).unwrap_or_default()
                }
            };
            let found = references::follow(path, &top, self.rules.scan.outside.home(), &read);
            run.extend(found.folders.iter().flat_map(|folder| self.folders.files_beneath(folder)).chain(found.files));
        }
        run.retain(|file| {
            self.folders.root_of(file).is_some()
                && self.rules.guards(&self.folders, file, FileType::RegularFile).is_none()
        });
        run
    }

    /// For a trigger that the user has just let through. The next scan would come too late for a guest that is waiting.
    pub(in crate::changes) fn guard_what_it_runs(&mut self, path: &Path) -> rustix::io::Result<()> {
        let (Some(host), Ok(bytes)) = (self.folders.metadata(path)?, self.folders.read(path, MAX_CHECKED)) else {
            return Ok(());
        };
        let is_trigger = self.guards(path, host.kind()).is_some();
        let run = is_trigger.then(|| self.newly_run_by(path, Candidate { mode: host.mode, bytes: &bytes }));
        let Some(run) = run.filter(|run| !run.is_empty()) else { return Ok(()) };
        let mut scan = self.rules.scan.clone();
        scan.referenced.extend(run.iter().map(Into::into));
        self.record(&Event::Survey(scan.into()))
    }

    /// The `files` that exist, that a guest could have written, and that the user has not approved as they are.
    pub(in crate::changes) fn unapproved_among(&self, files: &[PathBuf]) -> Vec<PathBuf> {
        let is_open_to_guests = |file: &Path| {
            let folders = file.ancestors().skip(1).take_while(|folder| self.folders.root_of(folder).is_some());
            !folders.into_iter().any(|folder| self.rules.is_guest_only(&self.folders, folder, true))
        };
        let is_there = |file: &Path| matches!(self.folders.metadata(file), Ok(Some(found)) if !found.kind().is_dir());
        let unapproved =
            files.iter().filter(|file| is_there(file) && is_open_to_guests(file) && !self.has_approved_file(file));
        unapproved.cloned().collect()
    }

    /// Whether `path`, which is guarded for the reason `why`, may have this version unasked.
    pub(super) fn is_harmless(&self, path: &Path, why: &Guarded<'_>, new: Candidate<'_>) -> bool {
        let Ok(host) = self.folders.metadata(path) else { return false };
        let is_plain =
            new.kind().is_file() && new.bytes.len() as u64 <= MAX_CHECKED && host.is_none_or(|it| it.kind().is_file());
        let by_content = || {
            let old = host.map_or(Ok(Vec::new()), |_| self.folders.read(path, MAX_CHECKED)).ok()?;
            let proposal = Proposal {
                old: old.to_str().ok()?,
                new: new.bytes.to_str().ok()?,
                is_executable: new.mode & 0o111 != 0,
                is_guests_own: host.is_none() || self.is_guests_own(path),
            };
            Some(self.rules.is_harmless(&self.folders, path, why, &proposal))
        };
        let is_harmless = match why {
            Guarded::IgnoreRules => is_plain && self.keeps_ignored(path, new.bytes),
            Guarded::Pointer => is_plain && by_content() == Some(true) && self.admits_worktree(path, new.bytes),
            Guarded::InGitFolder(git, names) if rebase_todo::is_list(names) => {
                is_plain && by_content() == Some(true) && self.admits_picks(git, path, new.bytes)
            }
            _ => is_plain && by_content() == Some(true),
        };
        is_harmless || (self.is_approved(path, new) && self.unapproved_among(&self.newly_run_by(path, new)).is_empty())
    }

    /// Taking away the user's hook or setting is theirs to allow. One that the guest made, and git does not have, may
    /// go.
    pub fn is_harmless_to_remove(&self, path: &Path, why: &Guarded<'_>) -> bool {
        let is_tracked = |worktree: Worktree| {
            let index = self.masks().hosts_index(&worktree);
            index.zip(worktree.name_of(path)).is_none_or(|(index, name)| index.files.contains_key(name))
        };
        let is_own = self.is_guests_own(path);
        match why {
            Guarded::IgnoreRules => self.keeps_ignored(path, b""),
            Guarded::Listed | Guarded::Manifest if is_own && self.is_as_left(path) => {
                !self.masks().worktree_of(path).is_some_and(is_tracked)
                    || self.rules.is_harmless_to_remove(&self.folders, path, why, is_own)
            }
            _ => self.rules.is_harmless_to_remove(&self.folders, path, why, is_own),
        }
    }

    /// Whether the host's file is what git would write for `entry`.
    pub(super) fn has_checked_out(&self, worktree: &Worktree, path: &Path, entry: Entry) -> bool {
        let Ok(Some(host)) = self.folders.metadata(path) else { return false };
        let has_its_mode = host.kind() == sbx_host::fs::file_type(entry.mode())
            && (entry.kind != EntryKind::BlobExecutable || host.mode & 0o100 != 0);
        let both = || self.folders.read(path, MAX_COMMITTED).ok().zip(worktree.store().blob(entry.id));
        has_its_mode && both().is_some_and(|(file, blob)| is_checkout_of(&file, &blob))
    }

    /// Whether the host's git may be given this change. From it, any checkout could write the new version, and any
    /// commit would take the work file for an edit of it.
    pub(super) fn admits(&self, worktree: &Worktree, change: &Difference, placement: Placement) -> bool {
        if change.path.split_str("/").any(|name| matches!(name, b"" | b"." | b"..")) {
            return false;
        }
        let path = worktree.path_of(change.path.as_ref());
        let overlaid = self.event_log.overlay_entries.get(&*path).filter(|overlaid| overlaid.kind != OverlayKind::View);
        let visibility = self.visibility(&path);
        let Some(new) = change.new else {
            let is_deletion_held = matches!(overlaid, Some(OverlayEntry { kind: OverlayKind::Held, object: None, .. }));
            let is_file_there = matches!(self.folders.metadata(&path), Ok(Some(host)) if !host.kind().is_dir());
            return placement == Placement::Aside
                || !is_file_there
                || !(is_deletion_held || visibility == Visibility::Hidden);
        };
        if new.kind == EntryKind::Commit && overlaid.is_none() {
            return true;
        }
        let is_placeholder = overlaid.is_some_and(|overlaid| overlaid.kind == OverlayKind::Private);
        if visibility != Visibility::Shown || is_placeholder {
            return placement == Placement::Aside
                && worktree.repository.is_approved(&self.folders, change.path.as_ref(), new);
        }
        let why = self.guards(&path, sbx_host::fs::file_type(new.mode()));
        if overlaid.is_none() && why.is_none() {
            return true;
        }
        if self.has_checked_out(worktree, &path, new) {
            return true;
        }
        let is_harmless = |why: Guarded<'_>| {
            let blob = worktree.store().blob(new.id);
            blob.is_some_and(|bytes| self.is_harmless(&path, &why, Candidate { mode: new.mode(), bytes: &bytes }))
        };
        (overlaid.is_none() || placement == Placement::Aside) && why.is_none_or(is_harmless)
    }

    /// Notes that the host has had both versions of each trigger among `changes`, so that either may come back.
    pub(super) fn approve(&self, worktree: &Worktree, changes: &[Difference]) {
        for change in changes {
            let path = worktree.path_of(change.path.as_ref());
            let name = change.path.as_ref();
            for entry in [change.old, change.new].into_iter().flatten() {
                let is_trigger =
                    matches!(self.guards(&path, sbx_host::fs::file_type(entry.mode())), Some(Guarded::Listed));
                if is_trigger && !worktree.repository.is_committed(&self.folders, name, entry) {
                    // Without the note, that version is only held once more.
                    worktree.repository.approve(&self.folders, name, entry);
                }
            }
        }
    }
}
