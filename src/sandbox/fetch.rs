//! Brings a clone's work back, and sees to it that removing a sandbox loses none.

use super::cloning::{Cloning, Part};
use super::transfer::MAX_DATA;
use super::{Environment, Sandbox, Urgency};
use crate::error::{causes, hinted};
use crate::stored::{self, Format};
use crate::workspace::clone::{Repository, Tip};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;
use std::io::BufReader;
use std::path::PathBuf;

/// `fetched.json`: the commits that have reached the host.
#[derive(Default, Serialize, Deserialize)]
struct Fetched {
    commits: BTreeSet<String>,
}

impl Format for Fetched {
    const VERSION: u32 = 1;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fetch {
    Branches,
    /// The same, but the top repository's refs are left for `git fetch` to set.
    ForGit,
    /// All that the host lacks, stashes and uncommitted files too.
    Everything,
}

#[derive(Default)]
pub struct Brought {
    /// Those of the top repository.
    pub tips: Vec<Tip>,
    pub moved: Vec<String>,
}

impl Sandbox {
    pub(super) fn fetched_path(&self) -> PathBuf {
        self.folder.join("fetched.json")
    }

    fn fetched(&self) -> Result<Fetched> {
        Ok(Fetched::load(&self.fetched_path())?.unwrap_or_default())
    }

    fn fetch_part(&self, part: &Part, what: Fetch, sets_refs: bool) -> Result<Brought> {
        let (repository, remote) = (Repository::open(&part.host)?, self.remote());
        let mut tips = Repository::parse_tips(&self.git_text(
            if what == Fetch::Everything { "all_work" } else { "tips" },
            &part.guest,
            &[],
        )?)?;
        let lacking: Vec<Tip> = tips.iter().filter(|(_, id)| !repository.has_commit(*id)).cloned().collect();
        if !lacking.is_empty() {
            let haves = repository.haves(&remote)?.into_iter().chain(
                part.start.iter().filter_map(|start| start.parse().ok()).filter(|id| repository.has_commit(*id)),
            );
            let list: String =
                lacking.iter().map(|(_, id)| format!("{id}\n")).chain(haves.map(|id| format!("{id} ^\n"))).collect();
            repository.import(&mut BufReader::new(self.git("pack", &part.guest, &[], list.as_bytes(), MAX_DATA)?))?;
            repository.import_large_files(self.git("large_files", &part.guest, &[], b"", MAX_DATA)?)?;
        }
        let mut fetched = self.fetched()?;
        if what == Fetch::Everything {
            // One whose objects came, but whose ref was never set, is not safe yet.
            tips.retain(|tip| lacking.contains(tip) || fetched.commits.contains(&tip.1.to_string()));
        }
        let moved = if sets_refs { repository.set_tips(&remote, &tips)? } else { Vec::new() };
        fetched.commits.extend(tips.iter().map(|(_, id)| id.to_string()));
        fetched.save(&self.fetched_path())?;
        Ok(Brought { tips, moved })
    }

    /// The clone's branches that have commits which are nowhere else.
    pub fn unfetched(&self, spec: &super::Spec) -> Result<Vec<String>> {
        let Some(cloning) = &spec.clone else { return Ok(Vec::new()) };
        let fetched = self.fetched()?.commits;
        let tips = Repository::parse_tips(&self.git_text("unpublished", &cloning.top, &["tips"])?)?;
        Ok(tips.into_iter().filter(|(_, id)| !fetched.contains(&id.to_string())).map(|(name, _)| name).collect())
    }

    pub(super) fn has_held_changes(&self) -> Result<bool> {
        Ok(self.changes()?.list(crate::workspace::changes::Runs::Current)?.iter().any(|change| change.held))
    }
}

impl Environment<'_> {
    /// A sandbox that was stopped is stopped again afterwards.
    pub fn while_running<T>(&self, sandbox: &Sandbox, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let was_running = sandbox.state() != "stopped";
        self.start(sandbox)?;
        let result = work();
        if !was_running && sandbox.attached() == Some(0) {
            sandbox.stop(Urgency::Gently)?;
        }
        result
    }

    pub fn fetch(&self, sandbox: &Sandbox, what: Fetch) -> Result<Brought> {
        let direct = || {
            hinted(format!("{} works in your folder itself, so its commits are there already", sandbox.name), "git log")
        };
        let cloning = sandbox.spec()?.clone.ok_or_else(direct)?;
        let parts = if cloning.address().is_some() { vec![here(&cloning)?] } else { cloning.parts().into() };
        self.while_running(sandbox, || {
            let (_lock, _step) = (stored::lock_folder(&sandbox.folder, || ())?, self.progress.wait("Fetching"));
            if !sandbox.fetched_path().exists() {
                parts.iter().try_for_each(|part| Repository::open(&part.host)?.keep_leftovers(&sandbox.remote()))?;
            }
            let mut brought = sandbox.fetch_part(&parts[0], what, what != Fetch::ForGit)?;
            for part in &parts[1..] {
                let moved = sandbox.fetch_part(part, what, true)?.moved;
                brought.moved.extend(moved.into_iter().map(|name| format!("{name} in {}", part.host.display())));
            }
            Ok(brought)
        })
    }

    /// Saves what only the sandbox has, or says why it must not be removed.
    pub fn save_work(&self, sandbox: &Sandbox) -> Result<()> {
        let name = &sandbox.name;
        let refuse = |why: String, how: String| hinted(why, format!("{how}; or drop it all with `sbx rm -f {name}`"));
        let unsure = |error: anyhow::Error| {
            refuse(format!("cannot save the work in {name}: {}", causes(&error)), "fix that".into())
        };
        if sandbox.has_held_changes().map_err(unsure)? {
            return Err(refuse(
                format!("{name} has held changes"),
                format!("look with `sbx diff {name}`, then `sbx apply {name}`"),
            ));
        }
        let Some(cloning) = sandbox.spec()?.clone.filter(|_| sandbox.cloned_mark().exists()) else { return Ok(()) };
        if cloning.address().is_none() {
            let moved = self.fetch(sandbox, Fetch::Everything).map_err(unsure)?.moved;
            moved.iter().for_each(|saved| self.progress.notice(&format!("saved as {saved}")));
            return Ok(());
        }
        let tips = self
            .while_running(sandbox, || Repository::parse_tips(&sandbox.git_text("unpublished", &cloning.top, &[])?))
            .map_err(unsure)?;
        let fetched = sandbox.fetched()?;
        match tips.iter().find(|(_, id)| !fetched.commits.contains(&id.to_string())) {
            Some((work, _)) => Err(refuse(
                format!("{name} has work that is nowhere else ({work})"),
                format!("commit it, and run `sbx fetch {name}` in a repository"),
            )),
            None => Ok(()),
        }
    }

    /// Removes an ephemeral sandbox. If that would lose work, it is stopped and kept instead, and the reason is returned.
    pub fn remove_or_keep(&self, sandbox: &Sandbox) -> Result<Option<anyhow::Error>> {
        if !sandbox.folder.exists() {
            return Ok(None);
        }
        match self.save_work(sandbox) {
            Ok(()) => self.store.remove(sandbox).map(|()| None),
            Err(reason) => sandbox.keep().and_then(|()| sandbox.stop(Urgency::Gently)).map(|()| Some(reason)),
        }
    }
}

/// A clone from the network has no repository on the host, so its commits go to the one that the user is in.
fn here(cloning: &Cloning) -> Result<Part> {
    let nowhere = || {
        hinted(
            "that sandbox was cloned from the network, and this folder is in no git repository",
            "`git init` an empty folder, and fetch there",
        )
    };
    Ok(Part {
        host: Repository::around(&std::env::current_dir()?)?.ok_or_else(nowhere)?.top,
        guest: cloning.top.clone(),
        start: None,
    })
}

#[cfg(test)]
mod tests {

    #[test]
    fn the_fixture_of_what_was_fetched_opens() {
        let fixtures = crate::fixtures::Fixtures::new();
        let commits = fixtures.sandbox("cloned").fetched().unwrap().commits;
        assert_eq!(Vec::from_iter(commits), ["6c9f6a50171ea3fccebd1eb94486bea91550ef3e"]);
    }
}
