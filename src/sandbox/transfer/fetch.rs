//! Brings a clone's work back.

use super::left_out::LeftOut;
use crate::client;
use crate::client::exec_capture::MAX_DATA;
use crate::context::Context;
use crate::driver::while_running;
use crate::model::clone_spec::{Cloning, Part};
use crate::model::folder_ids;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use anyhow::Result;
use gix::ObjectId;
use sbx_base::error::{causes, hinted};
use sbx_base::versioned_file::{self, Format};
use sbx_workspace::clone::{Proof, Repository, Tip};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeSet, HashSet};
use std::io::BufReader;
use std::path::PathBuf;

/// `fetched.json`: the commits that have reached the host.
#[derive(Default, Serialize, Deserialize)]
struct Fetched {
    commits: BTreeSet<String>,
    /// Where they went, if it is a clone from the network.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    repositories: BTreeSet<PathBuf>,
}

impl Format for Fetched {
    const VERSION: u32 = 1;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fetch {
    Branches,
    /// Like `Branches`, but the top repository's refs are left for `git fetch` to set.
    ForGit,
    /// All that the user has not merged, stashes and uncommitted files too.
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

pub(super) fn fetched_commits(sandbox: &Sandbox) -> Result<HashSet<ObjectId>> {
    Ok(fetched(sandbox)?.commits.iter().filter_map(|id| id.parse().ok()).collect())
}

/// Records that the host has these commits.
pub(super) fn note_fetched(sandbox: &Sandbox, part: &Part, commits: impl IntoIterator<Item = ObjectId>) -> Result<()> {
    let mut fetched = fetched(sandbox)?;
    fetched.commits.extend(commits.into_iter().map(|id| id.to_string()));
    if sandbox.spec()?.clone.is_some_and(|cloning| cloning.address().is_some()) {
        fetched.repositories.insert(part.host.clone());
    }
    fetched.save(&sandbox.fetched_path())
}

/// Gets the objects of `commits`, and sets no ref.
pub(super) fn receive(sandbox: &Sandbox, repository: &Repository, part: &Part, commits: &[ObjectId]) -> Result<()> {
    repository.clear_abandoned_quarantines();
    let mut list: String =
        commits.iter().filter(|id| !repository.has_commit(**id)).map(|id| format!("{id}\n")).collect();
    if list.is_empty() {
        return Ok(());
    }
    let start = part.start.iter().filter_map(|start| start.parse().ok()).filter(|id| repository.has_commit(*id));
    list.extend(repository.haves(&sandbox.remote())?.into_iter().chain(start).map(|id| format!("{id} ^\n")));
    // These come first, since a fetch that finds the commits here asks for nothing more.
    repository.import_large_files(client::run_git(sandbox, "large_files", &part.guest, &[], b"", MAX_DATA)?)?;
    let pack = client::run_git(sandbox, "pack", &part.guest, &[], list.as_bytes(), MAX_DATA)?;
    repository.import(&mut BufReader::new(pack))
}

fn fetch_part(sandbox: &Sandbox, part: &Part, what: Fetch, proof: Proof) -> Result<FetchOutcome> {
    let repository = Repository::open(&part.host)?;
    let remote = sandbox.remote();
    let function = if what == Fetch::Everything { "all_work" } else { "tips" };
    let mut tips = Repository::parse_tips(&client::run_git_text(sandbox, function, &part.guest, &[])?)?;
    let commits = Vec::from_iter(tips.iter().map(|(_, id)| *id));
    receive(sandbox, &repository, part, &commits)?;
    if what == Fetch::Everything {
        // That the host has a commit does not make it safe: git deletes what no ref reaches.
        let unmerged = repository.unmerged(commits.into_iter(), proof)?;
        tips.retain(|(_, id)| unmerged.contains(id));
    }
    let moved = if what == Fetch::ForGit {
        repository.keep_all_but(&remote, &tips)?;
        Vec::new()
    } else {
        repository.set_tips(&remote, &tips)?
    };
    if what == Fetch::Everything && !tips.is_empty() {
        // The guest's copy is about to go.
        repository.sync()?;
    }
    note_fetched(sandbox, part, tips.iter().map(|(_, id)| *id))?;
    Ok(FetchOutcome { tips, moved })
}

/// Returns the refs that it set.
pub(super) fn fetch_submodules(sandbox: &Sandbox, submodules: &[Part], what: Fetch) -> Result<Vec<String>> {
    let what = if what == Fetch::ForGit { Fetch::Branches } else { what };
    let mut all = Vec::new();
    for part in submodules {
        let moved = fetch_part(sandbox, part, what, Proof::Ancestry)?.moved;
        all.extend(moved.into_iter().map(|name| format!("{name} in {}", part.host.display())));
    }
    Ok(all)
}

/// For a sandbox that goes: deletes its merged refs from each repository that has any.
pub(crate) fn drop_merged_refs(sandbox: &Sandbox) -> Result<()> {
    let Some(cloning) = sandbox.spec()?.clone else { return Ok(()) };
    let of_a_url = fetched(sandbox)?.repositories.into_iter().map(|top| (top, Proof::AncestryOrSquash));
    let proof = |index| if index == 0 { Proof::AncestryOrSquash } else { Proof::Ancestry };
    let parts = cloning.parts().iter().enumerate().map(|(index, part)| (part.host.clone(), proof(index)));
    let mut outcome = Ok(());
    for (top, proof) in parts.chain(of_a_url) {
        outcome = outcome.and(Repository::open(&top).and_then(|it| it.drop_merged_refs(&sandbox.remote(), proof)));
    }
    outcome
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

/// Fails for a sandbox that has no clone, or whose repository has moved.
pub fn cloning_of(sandbox: &Sandbox) -> Result<Cloning> {
    let name = &sandbox.name;
    let spec = sandbox.spec()?;
    folder_ids::check_source(sandbox, &spec)?;
    spec.clone.ok_or_else(|| {
        let message = format!("{name} works in your folder itself, so its work is there already");
        hinted(message, format!("`sbx diff {name}`; `sbx apply {name}` brings what is held"))
    })
}

/// Where each of the clone's repositories is fetched to, the top one first.
pub(super) fn parts_of(ctx: &Context<'_>, cloning: &Cloning) -> Result<Vec<Part>> {
    Ok(if cloning.address().is_some() { vec![here(ctx, cloning)?] } else { cloning.parts().into() })
}

/// Also tells the user what the clone has besides.
pub fn fetch_commits(ctx: &Context<'_>, sandbox: &Sandbox, what: Fetch) -> Result<FetchOutcome> {
    let parts = parts_of(ctx, &cloning_of(sandbox)?)?;
    while_running(ctx, sandbox, || {
        let outcome = fetch_parts(ctx, sandbox, &parts, what)?;
        if let Some(top) = parts.first() {
            report_left_out(ctx, sandbox, top);
        }
        Ok(outcome)
    })
}

fn report_left_out(ctx: &Context<'_>, sandbox: &Sandbox, top: &Part) {
    let name = &sandbox.name;
    let mut left_out = match LeftOut::of(sandbox, top) {
        Ok(left_out) => left_out,
        Err(error) => return ctx.progress.notice(&format!("cannot tell what was left out: {}", causes(&error))),
    };
    left_out.branches.clear();
    if let Some(words) = left_out.in_words() {
        let hint = if left_out.files > 0 {
            format!("`sbx merge {name}` takes its uncommitted files too")
        } else {
            "a fetch brings only branches".into()
        };
        ctx.progress.notice(&format!("left out: {words} ({hint})"));
    }
}

/// From a running clone of a folder. Returns the refs that it set.
pub(crate) fn fetch_all_work(ctx: &Context<'_>, sandbox: &Sandbox, cloning: &Cloning) -> Result<Vec<String>> {
    Ok(fetch_parts(ctx, sandbox, cloning.parts(), Fetch::Everything)?.moved)
}

fn fetch_parts(ctx: &Context<'_>, sandbox: &Sandbox, parts: &[Part], what: Fetch) -> Result<FetchOutcome> {
    let Some((top, submodules)) = parts.split_first() else { return Ok(FetchOutcome::default()) };
    let _lock = versioned_file::lock_folder(&sandbox.folder, || ())?;
    let _step = ctx.progress.wait("Fetching");
    let mut outcome = fetch_part(sandbox, top, what, Proof::AncestryOrSquash)?;
    outcome.moved.extend(fetch_submodules(sandbox, submodules, what)?);
    Ok(outcome)
}

/// A clone from the network has no repository on the host, so its commits go to the one that the user is in.
fn here(ctx: &Context<'_>, cloning: &Cloning) -> Result<Part> {
    let nowhere = || {
        hinted(
            "that sandbox was cloned from the network, and this folder is in no git repository",
            "`git init` an empty folder, and run this there",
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
