//! The owners that the guest sees. On the host every file is the user's, and in the guest the agent's, unless it is
//! recorded here: a database refuses a data folder that is not its own user's.

use super::event_log::MAX_EVENT_LOG;
use super::{Event, Recorder, beneath};
use crate::guard::ignore;
use crate::path_key::PathKey;
use gix::bstr::BString;
use rustix::io::{Errno, Result};
use sbx_protocol::AGENT_ID;
use serde::{Deserialize, Serialize};
use std::path::Path;

/// Past this, further paths keep the owner of their folder.
const MAX_OWNERS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    pub const AGENT: Self = Self { uid: AGENT_ID, gid: AGENT_ID };

    /// Root needs to own nothing, and the agent must be able to edit what it made with `sudo`.
    fn without_root(self) -> Self {
        match self {
            Self { uid: 0, gid: 0 } => Self::AGENT,
            Self { uid: 0, gid } => Self { uid: AGENT_ID, gid },
            other => other,
        }
    }
}

impl Recorder {
    pub fn has_owners(&self) -> bool {
        !self.event_log.owners.is_empty()
    }

    pub fn owner_of(&self, path: &Path) -> Owner {
        if !self.has_owners() {
            return Owner::AGENT;
        }
        path.ancestors().find_map(|step| self.event_log.owners.get(step)).copied().unwrap_or(Owner::AGENT)
    }

    /// For `chown`. The project's source stays the agent's, or one `chown -R` in a container would lock it out.
    pub fn change_owner(&mut self, path: &Path, is_folder: bool, owner: Owner) -> Result<()> {
        let owner = owner.without_root();
        if owner == self.owner_of(path) || (owner != Owner::AGENT && self.is_source(path, is_folder)) {
            return Ok(());
        }
        self.set_owner(path, owner)
    }

    /// What another user than root or the agent makes is theirs.
    pub fn note_maker(&mut self, path: &Path, maker: Owner) -> Result<()> {
        self.take_owners(path)?;
        let is_usual = [0, AGENT_ID, self.owner_of(path).uid].contains(&maker.uid);
        if is_usual || self.rules.git_folder_of(path).is_some() { Ok(()) } else { self.set_owner(path, maker) }
    }

    /// Forgets the owners at and beneath `path`, and returns them.
    pub fn take_owners(&mut self, path: &Path) -> Result<Vec<(PathKey, Owner)>> {
        let taken = Vec::from_iter(beneath(&self.event_log.owners, path).map(|(path, owner)| (path.clone(), *owner)));
        for (path, _) in &taken {
            self.record(&Event::Owner(path.clone(), None))?;
        }
        Ok(taken)
    }

    /// After a rename.
    pub fn move_owners(&mut self, from: &Path, to: &Path, is_exchange: bool) -> Result<()> {
        let moved = self.take_owners(from)?;
        let mut displaced = self.take_owners(to)?;
        displaced.retain(|_| is_exchange);
        for (owners, old, new) in [(moved, from, to), (displaced, to, from)] {
            for (path, owner) in owners {
                let path = new.components().chain(path.components().skip(old.components().count())).collect();
                self.record(&Event::Owner(PathKey(path), Some(owner)))?;
            }
        }
        Ok(())
    }

    fn set_owner(&mut self, path: &Path, owner: Owner) -> Result<()> {
        if self.event_log.length > MAX_EVENT_LOG {
            return Err(Errno::DQUOT);
        }
        // `chown -R` comes to a folder after what is in it.
        let implied =
            beneath(&self.event_log.owners, path).filter(|(inner, known)| **known == owner || ***inner == *path);
        for inner in Vec::from_iter(implied.map(|(inner, _)| inner.clone())) {
            self.record(&Event::Owner(inner, None))?;
        }
        if self.owner_of(path) != owner && self.event_log.owners.len() < MAX_OWNERS {
            self.record(&Event::Owner(path.into(), Some(owner)))?;
        }
        Ok(())
    }

    /// Whether it is a whole share, git's own, or tracked and not ignored. A folder is tracked if a file in it is.
    fn is_source(&self, path: &Path, is_folder: bool) -> bool {
        let masks = self.masks();
        let is_tracked = || {
            let worktree = masks.worktree_of(path)?;
            let name = worktree.name_of(path)?;
            let index = masks.hosts_index(&worktree)?;
            let inside = BString::from(format!("{name}/"));
            let first_inside = index.files.range(inside.clone()..).next();
            Some(index.files.contains_key(name) || first_inside.is_some_and(|(file, _)| file.starts_with(&inside)))
        };
        self.folders.0.iter().any(|(root, _)| root == path)
            || self.rules.git_folder_of(path).is_some()
            || (is_folder && !self.folders.is_absent(&path.join(".git")))
            || (is_tracked() == Some(true)
                && !ignore::is_ignored(&self.folders, &self.rules.scan.outside, path, is_folder))
    }
}
