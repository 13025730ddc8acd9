//! Brings a clone's work back.

use crate::client::exec_capture::MAX_DATA;
use crate::git::clone::{Cloning, Part};
use crate::{Environment, Sandbox, StopMode};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::versioned_file::{self, Format};
use sbx_workspace::clone::{Repository, Tip};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashSet};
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
    /// All that no lasting ref of the host's reaches, stashes and uncommitted files too.
    Everything,
}

#[derive(Default)]
pub struct Brought {
    /// Those of the top repository.
    pub tips: Vec<Tip>,
    pub moved: Vec<String>,
}

impl Sandbox {
    pub(crate) fn fetched_path(&self) -> PathBuf {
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
        repository.clear_abandoned_quarantines();
        let ids = tips.iter().map(|(_, id)| *id);
        // That the host has a commit does not make it safe: git deletes what no ref reaches.
        let unreached = if what == Fetch::Everything { repository.unreached(ids, &[])? } else { HashSet::new() };
        let lacking: Vec<Tip> = tips.iter().filter(|(_, id)| !repository.has_commit(*id)).cloned().collect();
        if !lacking.is_empty() {
            let haves = repository.haves(&remote)?.into_iter().chain(
                part.start.iter().filter_map(|start| start.parse().ok()).filter(|id| repository.has_commit(*id)),
            );
            let list: String =
                lacking.iter().map(|(_, id)| format!("{id}\n")).chain(haves.map(|id| format!("{id} ^\n"))).collect();
            // These come first, since a fetch that finds the commits here asks for nothing more.
            repository.import_large_files(self.git("large_files", &part.guest, &[], b"", MAX_DATA)?)?;
            repository.import(&mut BufReader::new(self.git("pack", &part.guest, &[], list.as_bytes(), MAX_DATA)?))?;
        }
        let mut fetched = self.fetched()?;
        if what == Fetch::Everything {
            tips.retain(|(_, id)| unreached.contains(id) || fetched.commits.contains(&id.to_string()));
        }
        let moved = if sets_refs {
            repository.set_tips(&remote, &tips)?
        } else {
            repository.keep_all_but(&remote, &tips)?;
            Vec::new()
        };
        if what == Fetch::Everything && !unreached.is_empty() {
            // The guest's copy is about to go.
            repository.sync()?;
        }
        fetched.commits.extend(tips.iter().map(|(_, id)| id.to_string()));
        fetched.save(&self.fetched_path())?;
        Ok(Brought { tips, moved })
    }

    /// The clone's branches that have commits which are nowhere else.
    pub fn unfetched(&self, spec: &crate::Spec) -> Result<Vec<String>> {
        let Some(cloning) = &spec.clone else { return Ok(Vec::new()) };
        let fetched = self.fetched()?.commits;
        let tips = Repository::parse_tips(&self.git_text("unpublished", &cloning.top, &["tips"])?)?;
        Ok(tips.into_iter().filter(|(_, id)| !fetched.contains(&id.to_string())).map(|(name, _)| name).collect())
    }

    /// A repository that the agent made inside the clone, with work that no fetch would bring.
    pub(crate) fn nested_work(&self, cloning: &Cloning) -> Result<Option<String>> {
        let folders = self.git_text("nested_work", &cloning.top, &[])?;
        Ok(String::from_utf8_lossy(&folders).lines().next().map(Into::into))
    }

    /// For a clone from the network: the name of some work of any kind that is nowhere else.
    pub(crate) fn unfetched_work(&self, cloning: &Cloning) -> Result<Option<String>> {
        let fetched = self.fetched()?.commits;
        let tips = Repository::parse_tips(&self.git_text("unpublished", &cloning.top, &[])?)?;
        Ok(tips.into_iter().find(|(_, id)| !fetched.contains(&id.to_string())).map(|(name, _)| name))
    }
}

impl Environment<'_> {
    /// A sandbox that was stopped is stopped again afterwards.
    pub fn while_running<T>(&self, sandbox: &Sandbox, work: impl FnMut() -> Result<T>) -> Result<T> {
        let was_running = sandbox.state() != "stopped";
        self.start(sandbox)?;
        let result = self.restart_for(sandbox, work);
        if !was_running && sandbox.attached() == Some(0) {
            sandbox.stop(StopMode::Graceful)?;
        }
        result
    }

    pub fn fetch(&self, sandbox: &Sandbox, what: Fetch) -> Result<Brought> {
        let direct = || {
            hinted(format!("{} works in your folder itself, so its commits are there already", sandbox.name), "git log")
        };
        let spec = sandbox.spec()?;
        sandbox.check_source(&spec)?;
        let cloning = spec.clone.ok_or_else(direct)?;
        let parts = if cloning.address().is_some() { vec![here(&cloning)?] } else { cloning.parts().into() };
        self.while_running(sandbox, || self.fetch_parts(sandbox, &parts, what))
    }

    /// From a running clone of a folder. Returns the refs that it set.
    pub(crate) fn fetch_all_work(&self, sandbox: &Sandbox, cloning: &Cloning) -> Result<Vec<String>> {
        Ok(self.fetch_parts(sandbox, cloning.parts(), Fetch::Everything)?.moved)
    }

    fn fetch_parts(&self, sandbox: &Sandbox, parts: &[Part], what: Fetch) -> Result<Brought> {
        let Some((top, submodules)) = parts.split_first() else { return Ok(Brought::default()) };
        let _lock = versioned_file::lock_folder(&sandbox.folder, || ())?;
        let _step = self.progress.wait("Fetching");
        let mut brought = sandbox.fetch_part(top, what, what != Fetch::ForGit)?;
        for part in submodules {
            let moved = sandbox.fetch_part(part, what, true)?.moved;
            brought.moved.extend(moved.into_iter().map(|name| format!("{name} in {}", part.host.display())));
        }
        Ok(brought)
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
        let fixtures = sbx_testing::Fixtures::new();
        let commits = crate::stored_formats::fixture_sandbox(&fixtures, "cloned").fetched().unwrap().commits;
        assert_eq!(Vec::from_iter(commits), ["6c9f6a50171ea3fccebd1eb94486bea91550ef3e"]);
    }
}
