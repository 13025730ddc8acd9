//! `sbx trust`.

use crate::Ui;
use anyhow::{Context as _, Result};
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::access::effective_policy::PolicySources;
use sbx_sandbox::project::{self, Trust};
use sbx_sandbox::{Context, client};
use std::path::PathBuf;

/// Show what a project's sbx.toml asks for, and let that apply
#[derive(clap::Args)]
pub struct Args {
    /// The project's folder
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Revoke the trust
    #[arg(long, conflicts_with = "check")]
    revoke: bool,
    /// Only show it. Exits with 1 if anything awaits approval
    #[arg(long)]
    check: bool,
    /// Do not ask on a terminal
    #[arg(short, long, short_alias = 'y', alias = "yes")]
    force: bool,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let path = args.path.canonicalize().with_context(|| format!("cannot open {}", args.path.display()))?;
    let home = &ctx.home;
    let file = project::locate(path.parent().filter(|_| path.is_file()).unwrap_or(&path));
    if args.revoke {
        Trust::revoke(home, &file)?;
        crate::audit_log::record(ui, None, [Event::new(Kind::Policy, "distrust").with("path", file.to_string_lossy())]);
        ui.notice(&format!(
            "{} is no longer trusted; existing sandboxes keep their paths, environment variables and ports",
            file.display()
        ));
        client::announce_change(&ctx.store);
        return Ok(0);
    }
    let trust = PolicySources::shared(home, Some(&file))?.project;
    if trust.waiting.is_empty() {
        if !file.exists() {
            return Err(hinted(format!("{} does not exist", file.display()), "the folder of a project that has one"));
        }
        ui.line(format_args!("nothing in {} waits for your trust", file.display()))?;
        return Ok(0);
    }
    ui.line(format_args!("{} asks for:", file.display()))?;
    for line in &trust.waiting {
        ui.line(format_args!("  {line}"))?;
    }
    if args.check || (!args.force && ui.confirm("Trust it?") == Some(false)) {
        return Ok(1);
    }
    Trust::grant(home, &file, &trust)?;
    crate::audit_log::record(ui, None, [Event::new(Kind::Policy, "trust").with("path", file.to_string_lossy())]);
    ui.notice("trusted, until this part of the file changes");
    client::announce_change(&ctx.store);
    Ok(0)
}
