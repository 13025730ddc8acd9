//! `sbx fetch`.

use crate::{Ui, parse};
use anyhow::{Context as _, Result};
use sbx_base::progress::Progress;
use sbx_sandbox::{Context, Fetch, Name, transfer};
use std::io::{Read, Write};
use std::path::PathBuf;

/// Bring a clone's branches to refs/remotes/sandbox-NAME/*
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let moved = transfer::fetch_commits(ctx, &ctx.store.get(&args.name)?, Fetch::Branches)?.moved;
    if moved.is_empty() {
        ui.notice("nothing new");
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
