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
use sbx_sandbox::{Environment, Name};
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
    /// Answer a sandbox that asked for a host or a package which no rule allows
    Approval(approval::Args),
    /// Show the rules for packages, or set their least age and what becomes of unknown ones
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
}

impl Scope {
    fn file(&self, environment: &Environment<'_>) -> Result<(PathBuf, String)> {
        Ok(match &self.sandbox {
            Some(name) => (environment.store.get(name)?.policy_path(), name.to_string()),
            None => (environment.home.policy(), "all sandboxes".into()),
        })
    }

    /// Prints a change that has been made, and records it.
    fn report(&self, ui: &Ui, change: String) {
        crate::record(ui, self.sandbox.as_ref(), [Event::new(Kind::Policy, "change").with("change", &change)]);
        // An error would say that nothing has changed.
        let _ = ui.line(format_args!("{change} for {}", self.sandbox.as_ref().map_or("all sandboxes", Name::as_str)));
    }
}

pub fn run(ui: &Ui, environment: &Environment<'_>, args: Args) -> Result<u8> {
    let announce = |()| environment.store.announce_change();
    match args.command {
        Command::Init(args) => edit::init(ui, environment, args).map(announce),
        Command::Allow(args) => edit::add(ui, environment, Effect::Allow, args).map(announce),
        Command::Deny(args) => edit::add(ui, environment, Effect::Deny, args).map(announce),
        Command::Rm(args) => edit::remove(ui, environment, args).map(announce),
        Command::Packages(args) => package::run(ui, environment, args).map(announce),
        Command::Org(args) => org::run(ui, args),
        Command::Ls(args) => ls::run(ui, environment, args),
        Command::Check(args) => return check::run(ui, environment, args),
        Command::Log(args) => log::run(ui, environment, args),
        Command::Approval(args) => approval::run(ui, environment, args),
    }
    .map(|()| 0)
}

/// With no `sandbox`, what a new one in this folder would have.
fn in_force(environment: &Environment<'_>, sandbox: Option<&Name>) -> Result<Policy> {
    if let Some(name) = sandbox {
        return environment.policy_of(&environment.store.get(name)?).map(|(policy, _)| policy);
    }
    environment.policy_of_new(std::env::current_dir().ok().as_deref())
}
