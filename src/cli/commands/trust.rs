use crate::Ui;
use anyhow::{Context as _, Result};
use sbx_audit::{Event, Kind};
use sbx_base::error::hinted;
use sbx_base::progress::Progress;
use sbx_sandbox::access::effective_policy::Sources;
use sbx_sandbox::project::{self, Trust};
use sbx_sandbox::{Context, client};
use std::path::PathBuf;

/// Show what a project's sbx.toml asks for, and let that apply
#[derive(clap::Args)]
pub struct Args {
    /// The project's folder
    #[arg(default_value = ".")]
    path: PathBuf,
    /// Take the trust back
    #[arg(long, conflicts_with = "check")]
    revoke: bool,
    /// Only show it. Ends with 1 if anything waits for a yes
    #[arg(long)]
    check: bool,
    /// Do not ask on a terminal
    #[arg(short, long, short_alias = 'y', alias = "yes")]
    force: bool,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let path = args.path.canonicalize().with_context(|| format!("cannot open {}", args.path.display()))?;
    let (home, file) = (&ctx.home, project::locate(path.parent().filter(|_| path.is_file()).unwrap_or(&path)));
    if args.revoke {
        Trust::revoke(home, &file)?;
        crate::audit_log::record(ui, None, [Event::new(Kind::Policy, "distrust").with("path", file.to_string_lossy())]);
        ui.notice(&format!(
            "{} is no longer trusted; existing sandboxes keep their paths, variables and ports",
            file.display()
        ));
        client::announce_change(&ctx.store);
        return Ok(0);
    }
    let standing = Sources::shared(home, Some(&file))?.project;
    match (standing.waiting.is_empty(), file.exists()) {
        (true, false) => {
            return Err(hinted(format!("{} does not exist", file.display()), "the folder of a project that has one"));
        }
        (true, true) => return ui.line(format_args!("nothing in {} waits for your trust", file.display())).map(|()| 0),
        (false, _) => ui.line(format_args!("{} asks for:", file.display()))?,
    }
    standing.waiting.iter().try_for_each(|line| ui.line(format_args!("  {line}")))?;
    if args.check || (!args.force && ui.confirm("Trust it?") == Some(false)) {
        return Ok(1);
    }
    Trust::grant(home, &file, &standing)?;
    crate::audit_log::record(ui, None, [Event::new(Kind::Policy, "trust").with("path", file.to_string_lossy())]);
    ui.notice("trusted, until this part of the file changes");
    client::announce_change(&ctx.store);
    Ok(0)
}
