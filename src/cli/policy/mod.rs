mod approval;
mod check;
mod edit;
mod log;
mod ls;

use super::{Ui, parse};
use crate::policy::{Effect, Policy};
use crate::sandbox::access::Sources;
use crate::sandbox::{Environment, Name};
use anyhow::Result;

/// Decide which hosts sandboxes may reach, and see what they tried
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Choose the preset that your own rules add to
    Init(edit::Init),
    /// Allow hosts. Running sandboxes follow at once
    Allow(edit::Add),
    /// Deny hosts. A deny always wins
    Deny(edit::Add),
    /// Remove the rules about some hosts
    Rm(edit::Remove),
    /// List the rules in force
    #[command(alias = "list")]
    Ls(ls::Args),
    /// Say whether a host or a request would be allowed, and by which rule
    Check(check::Args),
    /// Show what was blocked and allowed
    Log(log::Args),
    /// Answer a sandbox that asked for a host which no rule allows
    Approval(approval::Args),
}

#[derive(clap::Args)]
struct Scope {
    /// For this sandbox only [default: for all]
    #[arg(long, value_name = "NAME", value_parser = parse::<Name>)]
    sandbox: Option<Name>,
}

pub fn run(ui: &Ui, environment: &Environment<'_>, args: Args) -> Result<u8> {
    let announce = |()| environment.store.announce_change();
    match args.command {
        Command::Init(args) => edit::init(ui, environment, args).and_then(announce),
        Command::Allow(args) => edit::add(ui, environment, Effect::Allow, args).and_then(announce),
        Command::Deny(args) => edit::add(ui, environment, Effect::Deny, args).and_then(announce),
        Command::Rm(args) => edit::remove(ui, environment, args).and_then(announce),
        Command::Ls(args) => ls::run(ui, environment, args),
        Command::Check(args) => return check::run(ui, environment, args),
        Command::Log(args) => log::run(ui, environment, args),
        Command::Approval(args) => approval::run(ui, environment, args),
    }
    .map(|()| 0)
}

/// With no `sandbox`, what a new one in this folder would have.
fn in_force(environment: &Environment<'_>, sandbox: Option<&Name>) -> Result<Policy> {
    let Some(sandbox) = sandbox.map(|name| environment.store.get(name)).transpose()? else {
        let project = std::env::current_dir().ok().map(|folder| crate::project::locate(&folder));
        return Sources::shared(&environment.home, project.as_deref())?.policy(
            None,
            &environment.registries(&environment.cache.base())?,
            &[],
        );
    };
    let spec = sandbox.spec()?;
    let sources = Sources::of(&environment.home, &sandbox, &spec);
    let sources = sources.map_err(|error| {
        if sandbox.is_running() { error.context(format!("{} keeps its old rules", sandbox.name)) } else { error }
    })?;
    sources.policy(Some(&spec), &environment.registries_of(&sandbox)?, &[])
}
