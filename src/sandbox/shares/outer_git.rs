//! Shares the git folder of a repository that lies around the working folder.

use crate::context::Context;
use crate::model::spec::{OuterGit, Spec};
use sbx_workspace::Share;
use sbx_workspace::clone::{self, Repository};
use std::path::Path;

/// Notes the repository around a working folder that `spec` has and `old` had not, before a guest can have a say in it.
pub(crate) fn update_outer_git(ctx: &Context<'_>, spec: &mut Spec, old: Option<&Spec>) {
    // An API caller gets no more than it was offered.
    if spec.is_for_api_caller() {
        return;
    }
    let is_new = |share: &Share| old.is_none_or(|old| old.workspaces.iter().all(|known| known.host != share.host));
    match (spec.workspaces.first().filter(|_| spec.clone.is_none()), &mut spec.outer_git) {
        (Some(first), _) if is_new(first) => spec.outer_git = find_outer_git(ctx, first, &spec.workspaces),
        (Some(first), Some(outer)) => outer.share.read_only = first.read_only,
        _ => {}
    }
}

fn find_outer_git(ctx: &Context<'_>, first: &Share, all: &[Share]) -> Option<OuterGit> {
    let folder = Path::new(&first.host);
    let repository = Repository::around(folder).ok()?.filter(|_| first.target == first.host)?;
    let [own_folder, common] =
        repository.git_folders().ok().filter(|[_, common]| all.iter().all(|share| !common.starts_with(&share.host)))?;
    // A folder that merely lies beneath some repository, such as one of dotfiles, is not part of it.
    if repository.top != folder && clone::tracked_files(folder).next().is_none() {
        return None;
    }
    let share = Share { host: common.to_str()?.into(), target: common.to_str()?.into(), read_only: first.read_only };
    let is_allowed = share
        .check(&ctx.home)
        .and(Share { host: repository.top.to_str()?.into(), ..share.clone() }.check(&ctx.home))
        .is_ok();
    if !is_allowed || !repository.is_rightful() {
        ctx.progress.notice(&format!(
            "git will not work in the guest, since {} is not shared; add that path to share it",
            share.host
        ));
        return None;
    }
    ctx.progress
        .notice(&format!("also sharing {}, so that git works; the guest can read all of its history", share.host));
    Some(OuterGit { share, top: repository.top, own_folder })
}
