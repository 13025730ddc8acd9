//! `sbx policy`.

mod approval;
mod check;
mod edit;
mod log;
mod ls;
mod org;
pub mod package;

use crate::{Ui, parse};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_policy::{Effect, Policy};
use sbx_sandbox::access::project_rules::ProjectRoot;
use sbx_sandbox::{Context, Name, access, client, create};
use std::path::PathBuf;

/// Decide which hosts and packages sandboxes may have, and see what they tried
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Choose the preset that your own rules add to
    Init(edit::Init),
    /// Allow hosts or packages. Running sandboxes follow at once
    Allow(edit::Add),
    /// Deny hosts or packages. A deny always wins
    #[command(mut_arg("private", |flag| flag.hide(true)), mut_arg("handler", |flag| flag.hide(true)))]
    #[command(mut_arg("read_only", |flag| flag.hide(true)))]
    Deny(edit::Add),
    /// Remove the rules about some hosts or packages
    Rm(edit::Remove),
    /// List the rules in force
    #[command(alias = "list")]
    Ls(ls::Args),
    /// Say whether a host, a request or a package would be allowed, and by which rule
    Check(check::Args),
    /// Show what was blocked and allowed
    Log(log::Args),
    /// Approve or deny requests for hosts and packages that no rule allows
    Approval(approval::Args),
    /// Show the rules for packages, or set their minimum age and what becomes of unknown ones
    Packages(package::Args),
    /// List the rules of your organisation, which no rule of yours can loosen
    #[command(aliases = ["organisation", "organization"])]
    Org(org::Args),
}

#[derive(clap::Args)]
struct Scope {
    /// For this sandbox only [default: for all]
    #[arg(long, value_name = "NAME", value_parser = parse::<Name>)]
    sandbox: Option<Name>,
    /// For every sandbox of the project in this folder
    #[arg(long, conflicts_with = "sandbox")]
    project: bool,
}

/// The file that has the rules of a [`Scope`].
struct RuleFile {
    path: PathBuf,
    /// Whose they are, in words.
    whom: String,
    sandbox: Option<Name>,
    project: Option<String>,
}

impl Scope {
    fn file(&self, ctx: &Context<'_>) -> Result<RuleFile> {
        let all = RuleFile { path: ctx.home.policy(), whom: "all sandboxes".into(), sandbox: None, project: None };
        if self.project {
            let root = ProjectRoot::here(ctx)?;
            let folder = root.0.display().to_string();
            let whom = format!("the project {folder}");
            return Ok(RuleFile { path: root.policy_path(&ctx.home), whom, project: Some(folder), ..all });
        }
        let Some(name) = &self.sandbox else { return Ok(all) };
        Ok(RuleFile {
            path: ctx.store.get(name)?.policy_path(),
            whom: name.to_string(),
            sandbox: Some(name.clone()),
            ..all
        })
    }
}

impl RuleFile {
    /// Prints a change that has been made, and records it.
    fn report(&self, ui: &Ui, change: String) {
        let event = Event::new(Kind::Policy, "change").with("change", &change).with("project", &self.project);
        crate::audit_log::record(ui, self.sandbox.as_ref(), [event]);
        // The change is made, and failing here would suggest that it was not.
        let _ = ui.line(format_args!("{change} for {}", self.whom));
    }
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let announce = |()| client::announce_change(&ctx.store);
    match args.command {
        Command::Init(args) => edit::init(ui, ctx, args).map(announce),
        Command::Allow(args) => edit::add(ui, ctx, Effect::Allow, args).map(announce),
        Command::Deny(args) => edit::add(ui, ctx, Effect::Deny, args).map(announce),
        Command::Rm(args) => edit::remove(ui, ctx, args).map(announce),
        Command::Packages(args) => package::run(ui, ctx, args).map(announce),
        Command::Org(args) => org::run(ui, args),
        Command::Ls(args) => ls::run(ui, ctx, args),
        Command::Check(args) => return check::run(ui, ctx, args),
        Command::Log(args) => log::run(ui, ctx, args),
        Command::Approval(args) => approval::run(ui, ctx, args),
    }?;
    Ok(0)
}

/// With no `sandbox`, what a new one in this folder would have.
fn in_force(ctx: &Context<'_>, sandbox: Option<&Name>) -> Result<Policy> {
    if let Some(name) = sandbox {
        return access::policy_of(ctx, &ctx.store.get(name)?).map(|(policy, _)| policy);
    }
    create::policy_of_new(ctx, crate::env().current_dir.as_deref())
}
