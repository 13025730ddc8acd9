//! `sbx fetch`.

use crate::{Ui, parse};
use anyhow::{Context as _, Result};
use sbx_base::progress::Progress;
use sbx_sandbox::create::here::sandboxes_here;
use sbx_sandbox::{Context, Fetch, Name, transfer};
use std::io::{Read, Write};
use std::path::PathBuf;

/// Bring a clone's branches to refs/remotes/sandbox-NAME/*
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox [default: this folder's only clone]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
}

/// Like [`crate::default_name::or_here`], but a sandbox that works in the folder itself does not make it ambiguous.
pub fn clone_or_here(ui: &Ui, ctx: &Context<'_>, given: Option<Name>) -> Result<Name> {
    if given.is_none() {
        let mut clones = sandboxes_here(ctx)?;
        clones.retain(|sandbox| sandbox.spec().is_ok_and(|spec| spec.clone.is_some()));
        if let [only] = &clones[..] {
            return Ok(only.name.clone());
        }
    }
    crate::default_name::or_here(ui, given)
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let sandbox = ctx.store.get(&clone_or_here(ui, ctx, args.name)?)?;
    let moved = transfer::fetch_commits(ctx, &sandbox, Fetch::Branches)?.moved;
    if moved.is_empty() {
        ui.notice("no new commits");
    }
    for name in &moved {
        ui.line(name)?;
    }
    Ok(0)
}

/// What `git fetch sandbox-NAME` runs
#[derive(clap::Args)]
pub struct UploadPackArgs {
    /// The sandbox's folder, which is the remote's URL
    folder: PathBuf,
}

/// The objects are checked and stored first. Git is then only told the branches, finds that it has them, and asks for nothing.
pub fn serve(ctx: &Context<'_>, args: UploadPackArgs) -> Result<u8> {
    let name =
        args.folder.file_name().and_then(|name| name.to_str()).context("that is not a sandbox's folder")?.parse()?;
    let tips = transfer::fetch_commits(ctx, &ctx.store.get(&name)?, Fetch::ForGit)?.tips;
    let mut output = std::io::stdout().lock();
    for (index, (branch, id)) in tips.iter().enumerate() {
        let capabilities = if index == 0 { format!("\0object-format={}", id.kind()) } else { String::new() };
        let line = format!("{id} refs/heads/{branch}{capabilities}\n");
        write!(output, "{:04x}{line}", line.len() + 4)?;
    }
    output.write_all(b"0000").and_then(|()| output.flush())?;
    let mut reply = *b"0000";
    // Git may hang up without a final flush packet, which also means that it wants nothing.
    let _ = std::io::stdin().read_exact(&mut reply);
    anyhow::ensure!(
        reply == *b"0000",
        "this remote only serves a plain `git fetch`, in the repository that was cloned"
    );
    Ok(0)
}
