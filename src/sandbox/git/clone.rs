//! Clone mode: what is cloned, and how it gets into the guest.

use crate::client;
use crate::context::Context;
use crate::file_ops::sync_parent;
use crate::model::clone_spec::{Cloning, Origin, Part, SOURCE, text};
use crate::model::folder_ids;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use anyhow::Context as _;
use anyhow::Result;
use sbx_base::error::{Hinted, causes, with_hint};
use sbx_base::text::shell_word;
use sbx_base::versioned_file;
use sbx_packages::registries::seen_from_guest;
use sbx_workspace::clone::Repository;
use std::path::{Path, PathBuf};

fn source_of(root: &Path, index: usize) -> PathBuf {
    if index == 0 { root.into() } else { root.join(format!("modules/{index}")) }
}

/// The changes in the clone, as `git diff-tree` gives them with these options and paths.
pub fn clone_changes(sandbox: &Sandbox, spec: &Spec, options: &[&str]) -> Result<Vec<u8>> {
    client::run_git_text(sandbox, "changes", &spec.clone.as_ref().context("it has no clone")?.top, options)
}

/// For when the user comes back to a running clone: says if the branch that it began on has commits that it lacks.
pub fn report_if_behind(ctx: &Context<'_>, sandbox: &Sandbox) {
    let name = &sandbox.name;
    let Some(cloning) = sandbox.spec().ok().and_then(|spec| spec.clone) else { return };
    let Origin::Host { parts, branch: Some(branch) } = &cloning.origin else { return };
    let count = || {
        let part = parts.first()?;
        let tip = Repository::open(&part.host).ok()?.branch_tip(branch)?.to_string();
        if part.start.as_ref() == Some(&tip) {
            return None;
        }
        let printed = client::run_git_text(sandbox, "behind", &part.guest, &[&tip]).ok()?;
        String::from_utf8_lossy(&printed).trim().parse::<usize>().ok()
    };
    if let Some(count @ 1..) = count() {
        let commits = sbx_base::text::count(count, "commit");
        ctx.progress.notice(&format!(
            "your {branch} has moved on, by {commits} that {name} lacks: \
             `sbx exec {name} git pull --rebase --autostash origin {}` catches up, and --new starts afresh",
            shell_word(branch)
        ));
    }
}

/// Exports the host's commits before a start. Once the guest has its clone, a failure is only a notice.
pub(crate) fn update_source(ctx: &Context<'_>, sandbox: &Sandbox, cloning: &Cloning) -> Result<()> {
    let _step = ctx.progress.wait("Copying the history");
    match export(sandbox, cloning) {
        Err(error) if sandbox.cloned_mark().exists() => {
            ctx.progress.notice(&format!("newer commits cannot be pulled: {}", with_hint(&error)));
            Ok(())
        }
        other => other,
    }
}

/// Makes the clone in the guest, after its first start.
pub(crate) fn make_clone(ctx: &Context<'_>, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
    let Some(cloning) = spec.clone.as_ref().filter(|_| !sandbox.cloned_mark().exists()) else { return Ok(()) };
    let _lock = versioned_file::lock_folder(&sandbox.folder, || ())?;
    let _step = ctx.progress.wait("Cloning");
    if sandbox.cloned_mark().exists() {
        return Ok(());
    }
    // No command gets into the guest before its clone is whole, so an attempt that was cut short holds no work.
    let begun = sandbox.folder.join("cloning");
    if begun.exists() {
        client::run_git_text(sandbox, "from_scratch", &cloning.top, &[])
            .context("cannot remove an unfinished clone")?;
    }
    versioned_file::write(&begun, b"")?;
    match &cloning.origin {
        Origin::Network(address) => {
            let url = seen_from_guest(&address.url);
            let arguments = [
                url.as_str(),
                cloning.wanted.as_deref().unwrap_or_default(),
                address.request.as_deref().unwrap_or_default(),
            ];
            let cloned = client::run_git_text(sandbox, "from_url", &cloning.top, &arguments)
                .with_context(|| format!("cannot clone {address}"));
            cloned.hint("check the URL; for a private repository, clone it here and use --clone in that folder")?;
        }
        Origin::Host { parts, branch } => {
            for (index, part) in parts.iter().enumerate() {
                clone_part(ctx, sandbox, cloning, index, part, branch.as_deref().filter(|_| index == 0))?;
            }
            add_remote(ctx, sandbox, &parts[0])?;
        }
    }
    client::flush_disk(sandbox)?;
    std::fs::rename(begun, sandbox.cloned_mark())?;
    sync_parent(&sandbox.cloned_mark())
}

fn clone_part(
    ctx: &Context<'_>,
    sandbox: &Sandbox,
    cloning: &Cloning,
    index: usize,
    part: &Part,
    branch: Option<&str>,
) -> Result<()> {
    let repository = Repository::open(&part.host)?;
    if !repository.is_rightful() {
        ctx.progress.notice(&format!("the history comes from {}", repository.git_folders()?[1].display()));
    }
    match repository.uncommitted()? {
        changed if changed.is_empty() || cloning.wanted.is_some() => {}
        changed if cloning.include_changes => {
            let (secret, harmless): (Vec<_>, Vec<_>) =
                changed.into_iter().partition(|name| repository.adds_secret(name));
            if let Some(names) = sbx_base::text::some_of(secret.iter().map(|name| name.display().to_string()), 5) {
                ctx.progress.notice(&format!("your changes to {names} are not in the clone, since they hold a secret"));
            }
            repository.export_uncommitted(&harmless, &source_of(&sandbox.source(), index))?
        }
        changed => {
            let files = sbx_base::text::count(changed.len(), "file");
            ctx.progress.notice(&format!(
                "uncommitted changes to {files} in {} are not in the clone; --include-changes brings them",
                part.host.display()
            ));
        }
    }
    let source = text(&source_of(Path::new(SOURCE), index));
    let remotes = repository.remotes();
    let inside = cloning.working_folder.strip_prefix(&cloning.top).filter(|_| index == 0).unwrap_or_default();
    let mut arguments = vec![&source, branch.unwrap_or_default(), part.start.as_deref().unwrap_or_default(), inside];
    arguments.extend(remotes.iter().flat_map(|(name, url)| [name.as_str(), url]));
    client::run_git_text(sandbox, "from_source", &part.guest, &arguments)
        .context("cannot make the clone")
        .hint("sbx doctor")
        .map(drop)
}

/// Git runs the command through a shell, with the URL after it.
pub(crate) fn add_remote(ctx: &Context<'_>, sandbox: &Sandbox, part: &Part) -> Result<()> {
    let quoted = |path: &Path| shell_word(path.display());
    let variables = [("SBX_HOME", &ctx.home.state), ("SBX_CACHE_DIR", &ctx.home.cache)]
        .into_iter()
        .filter(|(name, _)| ctx.env.non_empty(name).is_some());
    let variables: String = variables.map(|(name, path)| format!("{name}={} ", quoted(path))).collect();
    let command = format!("{variables}\"$(command -v {} || echo sbx)\" upload-pack", quoted(ctx.env.executable()?));
    if let Err(error) =
        Repository::open(&part.host)?.set_remote(&sandbox.remote(), Some((&text(&sandbox.folder), &command)))
    {
        ctx.progress.notice(&format!("`git fetch {}` will not work: {}", sandbox.remote(), causes(&error)));
    }
    Ok(())
}

/// Copies the host's newer commits to where the guest can pull them.
pub fn export(sandbox: &Sandbox, cloning: &Cloning) -> Result<()> {
    folder_ids::check_source(sandbox, &sandbox.spec()?)?;
    cloning.parts().iter().enumerate().try_for_each(|(index, part)| {
        Repository::open(&part.host)?.export(&source_of(&sandbox.source(), index), part.start.as_deref())
    })
}

/// Takes the sandbox's remote out of the repository that it was cloned from.
pub(crate) fn remove_remote(sandbox: &Sandbox) -> Result<()> {
    if !sandbox.cloned_mark().exists() {
        return Ok(());
    }
    let spec = sandbox.spec()?;
    match spec.clone.as_ref().and_then(|cloning| cloning.parts().first()) {
        Some(part) => Repository::open(&part.host)?.set_remote(&sandbox.remote(), None),
        None => Ok(()),
    }
}
