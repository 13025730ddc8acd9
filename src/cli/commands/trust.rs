//! `sbx trust`.

use crate::Ui;
use anyhow::{Context as _, Result};
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::access::effective_policy::PolicySources;
use sbx_sandbox::create::needs_of;
use sbx_sandbox::project::{self, Trust};
use sbx_sandbox::{Context, client};
use sbx_workspace::Share;
use std::path::{Path, PathBuf};

/// Show what a project asks for, in sbx.toml or devcontainer.json, and let that apply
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
    let folder = path.parent().filter(|_| path.is_file()).unwrap_or(&path);
    let file = project::locate(folder);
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
    let answer = if args.force { Answer::Yes } else { Answer::Ask };
    review(ui, ctx, folder, if args.check { Answer::No } else { answer })
}

#[derive(PartialEq)]
pub enum Answer {
    Yes,
    No,
    /// Without a terminal, running the command is the yes.
    Ask,
}

/// Shows what waits for trust in the project, and grants it. Returns the exit status.
pub fn review(ui: &Ui, ctx: &Context<'_>, folder: &Path, answer: Answer) -> Result<u8> {
    let file = project::locate(folder);
    let sources = PolicySources::shared(&ctx.home, Some(&file))?;
    let share = folder.to_str().map(|path| Share { host: path.into(), target: path.into(), read_only: true });
    let detected = needs_of(ctx, share.as_ref(), &sources, &Default::default(), false).waiting;
    let project = sources.project;
    let asking = if detected.is_empty() && file.exists() { file.as_path() } else { folder }.display();
    if project.waiting.is_empty() && detected.is_empty() {
        if !file.exists() && !project.has_accepted_any() && answer != Answer::No {
            return Err(hinted(format!("{} does not exist", file.display()), "the folder of a project that has one"));
        }
        ui.line(format_args!("nothing in {asking} waits for your trust"))?;
        return Ok(0);
    }
    ui.line(format_args!("{asking} asks for:"))?;
    for line in project.waiting.iter().chain(&detected) {
        ui.line(format_args!("  {line}"))?;
    }
    if answer == Answer::No || (answer == Answer::Ask && ui.confirm("Trust it?") == Some(false)) {
        return Ok(1);
    }
    Trust::grant(&ctx.home, &file, &project, &detected)?;
    crate::audit_log::record(ui, None, [Event::new(Kind::Policy, "trust").with("path", file.to_string_lossy())]);
    ui.notice("trusted, until any of this changes");
    client::announce_change(&ctx.store);
    Ok(0)
}
