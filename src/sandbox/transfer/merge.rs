//! Merges a clone's work, uncommitted files included, into the branch that the user has checked out.

use super::fetch::{cloning_of, fetch_submodules, fetched_commits, note_fetched, parts_of, receive};
use super::left_out::LeftOut;
use crate::context::Context;
use crate::model::clone_spec::{Origin, Part};
use crate::model::sandbox::Sandbox;
use crate::provision::git_config::HostGit;
use crate::{client, driver, provision, shares};
use anyhow::{Context as _, Result};
use gix::ObjectId;
use sbx_audit::{Event, Kind};
use sbx_base::error::{causes, hinted};
use sbx_base::versioned_file;
use sbx_secrets::CommandEnv;
use sbx_workspace::changes::Changes;
use sbx_workspace::clone::{MergeOutcome, MergePlan, MergeStyle, Repository, Trigger};
use std::path::Path;

/// A merge whose objects the host has, and which has changed nothing else yet.
pub struct Merge<'a> {
    sandbox: &'a Sandbox,
    part: Part,
    /// The clone's `HEAD`, of which the plan's commit is a child if there were uncommitted files.
    guest_head: Option<ObjectId>,
    pub repository: Repository,
    pub plan: MergePlan,
    pub triggers: Vec<Trigger>,
    /// What the clone began on, if the user's branch lacks that, and so would gain more than the agent's work.
    pub other_start: Option<String>,
    /// In words.
    pub left_out: Option<String>,
}

/// The worktree that the user is in, if it is one of the repository's, and else the one that was cloned.
fn checkout(ctx: &Context<'_>, part: &Part) -> Result<Repository> {
    let cloned = Repository::open(&part.host)?;
    let [_, history] = cloned.git_folders()?;
    let here = ctx.env.current_dir.as_deref().and_then(|folder| Repository::around(folder).ok()?);
    let is_sibling = |here: &Repository| here.is_rightful() && here.git_folders().is_ok_and(|[_, its]| its == history);
    Ok(here.filter(is_sibling).unwrap_or(cloned))
}

/// The user's `PATH`, without the folders in which a guest or the merge itself could plant a program.
fn search_path(ctx: &Context<'_>, repository: &Repository) -> Result<Option<String>> {
    let shares = ctx.store.list()?.into_iter().filter_map(|it| it.spec().ok()).flat_map(|spec| spec.direct_shares());
    let writable = Vec::from_iter(shares.filter(|share| !share.read_only).map(|share| share.host));
    let folders = Vec::from_iter(writable.iter().map(Path::new).chain([repository.top.as_path()]));
    Ok(CommandEnv::new(ctx.env, &folders).get("PATH").map(Into::into))
}

/// While the result lives, no guest can write to the repository, so the host's git may run there. Their guards have
/// held any change to its config, and to the programs that it names.
fn block_writers(ctx: &Context<'_>, repository: &Repository, tip: ObjectId) -> Result<Vec<Changes>> {
    let [own, history] = repository.git_folders()?;
    let overlaps = |share: &Path| {
        [&repository.top, &own, &history].iter().any(|ours| ours.starts_with(share) || share.starts_with(ours))
    };
    let mut blocked = Vec::new();
    for other in ctx.store.list()? {
        let spec = match other.spec() {
            Err(_) if !other.is_running() => continue,
            spec => spec?,
        };
        if !spec.direct_shares().iter().any(|share| !share.read_only && overlaps(Path::new(&share.host))) {
            continue;
        }
        if !spec.guard.guard {
            let name = &other.name;
            return Err(hinted(
                format!(
                    "{name} shares this repository with --no-guard, so its git config may run the guest's programs"
                ),
                format!("check .git/config and the hooks; then `sbx rm {name}` and merge again, or `git merge {tip}`"),
            ));
        }
        // A sandbox whose folder has gone cannot start.
        let mut changes = match shares::changes_to_edit(&other, ctx.progress) {
            Err(_) if !other.is_running() => continue,
            changes => changes?,
        };
        changes.recorder.lock().with_context(|| format!("cannot hold off the writes of {}", other.name))?;
        blocked.push(changes);
    }
    Ok(blocked)
}

/// The clone's `HEAD`, and the commit that has all its files.
fn snapshot(sandbox: &Sandbox, part: &Part) -> Result<(Option<ObjectId>, ObjectId)> {
    let message = format!("Uncommitted work of {}", sandbox.name);
    let tips = Repository::parse_tips(&client::run_git_text(sandbox, "snapshot", &part.guest, &[&message])?)?;
    let named = |wanted: &str| tips.iter().find(|(name, _)| name == wanted).map(|(_, id)| *id);
    let head = named("head");
    let tip = named("uncommitted").or(head).with_context(|| format!("{} has no files and no commit", sandbox.name))?;
    Ok((head, tip))
}

impl<'a> Merge<'a> {
    /// The sandbox must be running.
    pub fn prepare(ctx: &Context<'_>, sandbox: &'a Sandbox, style: MergeStyle) -> Result<Self> {
        let spec = sandbox.spec()?;
        let cloning = cloning_of(sandbox)?;
        let parts = parts_of(ctx, &cloning)?;
        let (part, submodules) = parts.split_first().context("it has no repository")?;
        let mut repository = checkout(ctx, part)?;
        repository.search_path = search_path(ctx, &repository)?;

        let _step = ctx.progress.wait("Fetching");
        let fetching = versioned_file::lock_folder(&sandbox.folder, || ())?;
        let (guest_head, tip) = snapshot(sandbox, part)?;
        receive(sandbox, &repository, part, &[tip])?;
        fetch_submodules(sandbox, submodules, super::fetch::Fetch::Branches)?;
        drop(fetching);
        let mut left_out = LeftOut::of(sandbox, part)?;
        left_out.files = 0;

        let blocked = block_writers(ctx, &repository, tip)?;
        let plan = repository.plan_merge(tip, style, &fetched_commits(sandbox)?)?;
        drop(blocked);
        let mut triggers = Vec::new();
        if spec.guard.guard && !plan.is_empty() {
            let outside = provision::scan_context(ctx, &HostGit::default(), &[]);
            triggers = repository.triggers_of(&plan, spec.guard.clone(), outside)?;
        }
        let mut other_start = None;
        if let (Origin::Host { branch, .. }, Some(start)) = (&cloning.origin, &part.start)
            && !repository.is_built_on(start.parse()?)?
        {
            let commit = start.chars().take(10).collect::<String>();
            other_start = Some(branch.as_ref().map_or(commit.clone(), |branch| format!("{branch} at {commit}")));
        }
        let left_out = left_out.in_words();
        Ok(Self { sandbox, part: part.clone(), guest_head, repository, plan, triggers, other_start, left_out })
    }

    /// `None` if the user has it all already.
    pub fn perform(&self, ctx: &Context<'_>) -> Result<Option<MergeOutcome>> {
        let name = &self.sandbox.name;
        let mut outcome = None;
        if !self.plan.is_empty() {
            let blocked = block_writers(ctx, &self.repository, self.plan.tip)?;
            outcome = Some(self.repository.merge(&self.plan, &format!("the work of sandbox {name}"))?);
            drop(blocked);
            let event = Event::new(Kind::Lifecycle, "merge")
                .with("commit", self.plan.tip.to_string())
                .with("into", self.repository.checkout_name())
                .with("triggers", Vec::from_iter(self.triggers.iter().take(100).map(|trigger| &trigger.path)))
                .with("finished", matches!(outcome, Some(MergeOutcome::Merged(_))));
            ctx.store.note(name, event);
        }
        let is_done = !matches!(outcome, Some(MergeOutcome::Unfinished { .. }));
        if let Err(error) = driver::while_running(ctx, self.sandbox, || self.settle(is_done)) {
            ctx.progress.notice(&format!("{name} still counts those files as uncommitted: {}", causes(&error)));
        }
        Ok(outcome)
    }

    /// Moves the clone to the commit that was merged, so that a later merge, diff or removal starts from there.
    fn settle(&self, is_done: bool) -> Result<()> {
        let _fetching = versioned_file::lock_folder(&self.sandbox.folder, || ())?;
        if is_done {
            note_fetched(self.sandbox, &self.part, [self.plan.tip])?;
        }
        let head = self.guest_head.map(|id| id.to_string()).unwrap_or_default();
        let arguments = [&*self.plan.tip.to_string(), &head, if is_done { "merged" } else { "" }];
        client::run_git_text(self.sandbox, "settle", &self.part.guest, &arguments).map(drop)
    }
}
