//! Brings a clone's work back.

use crate::client;
use crate::client::exec_capture::MAX_DATA;
use crate::context::Context;
use crate::driver::while_running;
use crate::model::clone_spec::{Cloning, Part};
use crate::model::folder_ids;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::versioned_file::{self, Format};
use sbx_workspace::clone::{Repository, Tip};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashSet};
use std::io::BufReader;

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
    /// Like `Branches`, but the top repository's refs are left for `git fetch` to set.
    ForGit,
    /// All that no lasting ref of the host's reaches, stashes and uncommitted files too.
    Everything,
}

#[derive(Default)]
pub struct FetchOutcome {
    /// The branches of the top repository.
    pub tips: Vec<Tip>,
    /// The refs that were set.
    pub moved: Vec<String>,
}

fn fetched(sandbox: &Sandbox) -> Result<Fetched> {
    Ok(Fetched::load(&sandbox.fetched_path())?.unwrap_or_default())
}

fn fetch_part(sandbox: &Sandbox, part: &Part, what: Fetch, sets_refs: bool) -> Result<FetchOutcome> {
    let repository = Repository::open(&part.host)?;
    let remote = sandbox.remote();
    let mut tips = Repository::parse_tips(&client::run_git_text(
        sandbox,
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
        let haves = repository
            .haves(&remote)?
            .into_iter()
            .chain(part.start.iter().filter_map(|start| start.parse().ok()).filter(|id| repository.has_commit(*id)));
        let list: String =
            lacking.iter().map(|(_, id)| format!("{id}\n")).chain(haves.map(|id| format!("{id} ^\n"))).collect();
        // These come first, since a fetch that finds the commits here asks for nothing more.
        repository.import_large_files(client::run_git(sandbox, "large_files", &part.guest, &[], b"", MAX_DATA)?)?;
        repository.import(&mut BufReader::new(client::run_git(
            sandbox,
            "pack",
            &part.guest,
            &[],
            list.as_bytes(),
            MAX_DATA,
        )?))?;
    }
    let mut fetched = fetched(sandbox)?;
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
    fetched.save(&sandbox.fetched_path())?;
    Ok(FetchOutcome { tips, moved })
}

/// The clone's branches that have commits which are nowhere else.
pub fn unfetched(sandbox: &Sandbox, spec: &Spec) -> Result<Vec<String>> {
    let Some(cloning) = &spec.clone else { return Ok(Vec::new()) };
    let fetched = fetched(sandbox)?.commits;
    let tips = Repository::parse_tips(&client::run_git_text(sandbox, "unpublished", &cloning.top, &["tips"])?)?;
    Ok(tips.into_iter().filter(|(_, id)| !fetched.contains(&id.to_string())).map(|(name, _)| name).collect())
}

/// A repository that the agent made inside the clone, with work that no fetch would bring.
pub(crate) fn nested_work(sandbox: &Sandbox, cloning: &Cloning) -> Result<Option<String>> {
    let folders = client::run_git_text(sandbox, "nested_work", &cloning.top, &[])?;
    Ok(String::from_utf8_lossy(&folders).lines().next().map(Into::into))
}

/// For a clone from the network: the name of some work of any kind that is nowhere else.
pub(crate) fn unfetched_work(sandbox: &Sandbox, cloning: &Cloning) -> Result<Option<String>> {
    let fetched = fetched(sandbox)?.commits;
    let tips = Repository::parse_tips(&client::run_git_text(sandbox, "unpublished", &cloning.top, &[])?)?;
    Ok(tips.into_iter().find(|(_, id)| !fetched.contains(&id.to_string())).map(|(name, _)| name))
}

pub fn fetch_commits(ctx: &Context<'_>, sandbox: &Sandbox, what: Fetch) -> Result<FetchOutcome> {
    let direct =
        || hinted(format!("{} works in your folder itself, so its commits are there already", sandbox.name), "git log");
    let spec = sandbox.spec()?;
    folder_ids::check_source(sandbox, &spec)?;
    let cloning = spec.clone.ok_or_else(direct)?;
    let parts = if cloning.address().is_some() { vec![here(ctx, &cloning)?] } else { cloning.parts().into() };
    while_running(ctx, sandbox, || fetch_parts(ctx, sandbox, &parts, what))
}

/// From a running clone of a folder. Returns the refs that it set.
pub(crate) fn fetch_all_work(ctx: &Context<'_>, sandbox: &Sandbox, cloning: &Cloning) -> Result<Vec<String>> {
    Ok(fetch_parts(ctx, sandbox, cloning.parts(), Fetch::Everything)?.moved)
}

fn fetch_parts(ctx: &Context<'_>, sandbox: &Sandbox, parts: &[Part], what: Fetch) -> Result<FetchOutcome> {
    let Some((top, submodules)) = parts.split_first() else { return Ok(FetchOutcome::default()) };
    let _lock = versioned_file::lock_folder(&sandbox.folder, || ())?;
    let _step = ctx.progress.wait("Fetching");
    let mut outcome = fetch_part(sandbox, top, what, what != Fetch::ForGit)?;
    for part in submodules {
        let moved = fetch_part(sandbox, part, what, true)?.moved;
        outcome.moved.extend(moved.into_iter().map(|name| format!("{name} in {}", part.host.display())));
    }
    Ok(outcome)
}

/// A clone from the network has no repository on the host, so its commits go to the one that the user is in.
fn here(ctx: &Context<'_>, cloning: &Cloning) -> Result<Part> {
    let nowhere = || {
        hinted(
            "that sandbox was cloned from the network, and this folder is in no git repository",
            "`git init` an empty folder, and fetch there",
        )
    };
    Ok(Part {
        host: Repository::around(ctx.env.current_dir.as_deref().ok_or_else(nowhere)?)?.ok_or_else(nowhere)?.top,
        guest: cloning.top.clone(),
        start: None,
    })
}

#[cfg(test)]
mod tests {

    #[test]
    fn the_fixture_of_what_was_fetched_opens() {
        let fixtures = sbx_testing::Fixtures::new();
        let commits = super::fetched(&crate::stored_formats::fixture_sandbox(&fixtures, "cloned")).unwrap().commits;
        assert_eq!(Vec::from_iter(commits), ["6c9f6a50171ea3fccebd1eb94486bea91550ef3e"]);
    }
}
