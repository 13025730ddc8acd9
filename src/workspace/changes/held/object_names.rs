//! Says whether the host's git may be told of an object, in any of the places where git keeps names.

use crate::changes::Recorder;
use crate::changes::state::State;
use crate::git::refs::{LogEntry, branch_of, id_of, ids_in, parse_ref};
use crate::git::{MAX_FILE, Repository};
use crate::guard::{Guarded, rebase_todo};
use gix::ObjectId;
use gix::bstr::ByteSlice;
use gix::objs::Kind;
use sbx_base::path_patterns::folded;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

pub(super) const REF_FOLDERS: [&str; 3] = ["refs/heads", "refs/remotes", "refs/tags"];
/// What git goes back to when an operation is taken back, by folded name.
const STARTING_POINTS: [&str; 5] = ["orig-head", "head", "bisect_start", "autostash", "merge_autostash"];

/// Whether git checks out or merges what this file of an operation names, such as `ORIG_HEAD` or `FETCH_HEAD`.
pub(super) fn names_commits(path: &Path) -> bool {
    folded(path).last().is_some_and(|name| name.ends_with("_head") || STARTING_POINTS.contains(&&**name))
}

impl Recorder {
    /// Whether the host has a ref at `path`, or had one until the guest deleted it.
    pub(super) fn was_ref(&self, path: &Path) -> bool {
        self.ref_value(path).is_some() || self.event_log.steps.contains_key(path)
    }

    /// Whether the host's ref has this value, or had it until the guest changed it.
    pub(super) fn has_had(&self, path: &Path, value: &str) -> bool {
        let mut steps = self.event_log.steps.get(path).into_iter().flatten();
        self.ref_value(path).as_deref() == Some(value)
            || steps.any(|step| matches!(&step.before, State::Ref(before) if before == value))
    }

    /// Whether a ref on the host may name this object. It may not name a missing one, which the guest could write
    /// later.
    pub(super) fn admits_object(&self, repository: &Repository, id: ObjectId) -> bool {
        match repository.store.peel(id) {
            Some((commit, Kind::Commit)) => self.admits_aside(repository, commit),
            Some((_, Kind::Blob)) => true,
            _ => false,
        }
    }

    /// Whether a ref that is no branch may have this value.
    pub(super) fn admits_value(&self, repository: &Repository, value: &str) -> bool {
        match branch_of(value) {
            Some(target) => REF_FOLDERS.iter().any(|folder| target.starts_with(folder)),
            None => id_of(value).is_some_and(|id| self.admits_object(repository, id)),
        }
    }

    /// `known` has the objects that the host's reflog names already, and gains those that are admitted.
    pub(super) fn admits_id(&self, repository: &Repository, id: ObjectId, known: &mut HashSet<ObjectId>) -> bool {
        id.is_null() || known.contains(&id) || (self.admits_object(repository, id) && known.insert(id))
    }

    pub(super) fn admits_entry(
        &self,
        repository: &Repository,
        entry: &LogEntry,
        known: &mut HashSet<ObjectId>,
        is_branch: impl Fn(&Path) -> bool,
    ) -> bool {
        let mut admits_id = |id| self.admits_id(repository, id, known);
        // `git checkout -` takes that word for any kind of revision.
        entry.ids.into_iter().all(&mut admits_id)
            && entry.left().all(|name| match ObjectId::from_hex(name) {
                Ok(id) => admits_id(id),
                Err(_) => branch_named(name).is_some_and(|branch| is_branch(&branch)),
            })
    }

    /// Whether a file that keeps the state of a merge, a rebase or a fetch may have this text.
    pub(super) fn admits_operation(&self, repository: &Repository, path: &Path, text: &[u8]) -> bool {
        if !names_commits(path) {
            let mut commits = ids_in(text).filter(|id| repository.store.commit(*id).is_some());
            return commits.all(|commit| self.admits_aside(repository, commit));
        }
        if let Some(value) = parse_ref(text).filter(|value| branch_of(value).is_some()) {
            return self.admits_value(repository, &value);
        }
        let admits_line = |(number, line): (usize, &[u8])| {
            let (name, rest) = line.split_once_str("\t").unwrap_or((line, b""));
            match ObjectId::from_hex(name) {
                // Git takes the first line, and those that it is to merge.
                Ok(_) if path.ends_with("FETCH_HEAD") && number > 0 && rest.starts_with(b"not-for-merge\t") => true,
                Ok(id) => id.is_null() || self.admits_object(repository, id),
                Err(_) => {
                    let branch = branch_named(line).filter(|_| path.ends_with("BISECT_START"));
                    branch.is_some_and(|branch| self.was_ref(&repository.common.join(branch)))
                }
            }
        };
        text.lines().enumerate().all(admits_line)
    }

    /// Git shortens the ids in a todo list, and a short one could come to mean another commit.
    pub(super) fn with_whole_ids(&self, why: Option<&Guarded<'_>>, text: Vec<u8>) -> Vec<u8> {
        let repository = match why {
            Some(Guarded::InGitFolder(git, names)) if rebase_todo::is_list(names) => {
                self.repositories.open(&self.folders, git)
            }
            _ => None,
        };
        repository.map(|it| rebase_todo::expanded(&text, |start| it.store.find(start))).unwrap_or(text)
    }

    /// Whether the commits that the todo list at `path` gains with this text may be picked.
    pub(super) fn admits_picks(&self, git: &Path, path: &Path, text: &[u8]) -> bool {
        let hosts = self.folders.read(path, MAX_FILE).unwrap_or_default();
        let repository = self.repositories.open(&self.folders, git);
        let known = HashSet::<_>::from_iter(rebase_todo::picks(&hosts));
        let is_admitted = |id| known.contains(&id) || repository.as_ref().is_some_and(|it| self.admits_object(it, id));
        !self.checks_names_in(git) || rebase_todo::picks(text).all(is_admitted)
    }
}

fn branch_named(name: &[u8]) -> Option<PathBuf> {
    gix::validate::reference::name_partial(name.as_bstr()).ok()?;
    Some(Path::new("refs/heads").join(name.to_path().ok()?))
}
