mod check;
mod edit;
mod log;
mod ls;

use super::{Ui, parse};
use crate::policy::{Effect, Policy};
use crate::sandbox::{Environment, Name, access};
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
}

#[derive(clap::Args)]
struct Scope {
    /// For this sandbox only [default: for all]
    #[arg(long, value_name = "NAME", value_parser = parse::<Name>)]
    sandbox: Option<Name>,
}

pub fn run(ui: &Ui, environment: &Environment<'_>, args: Args) -> Result<u8> {
    match args.command {
        Command::Init(args) => edit::init(ui, environment, args),
        Command::Allow(args) => edit::add(ui, environment, Effect::Allow, args),
        Command::Deny(args) => edit::add(ui, environment, Effect::Deny, args),
        Command::Rm(args) => edit::remove(ui, environment, args),
        Command::Ls(args) => ls::run(ui, environment, args),
        Command::Check(args) => return check::run(ui, environment, args),
        Command::Log(args) => log::run(ui, environment, args),
    }
    .map(|()| 0)
}

fn in_force(environment: &Environment<'_>, sandbox: Option<&Name>) -> Result<Policy> {
    match sandbox.map(|name| environment.store.get(name)).transpose()? {
        Some(sandbox) => {
            access::policy(&environment.home, Some((&sandbox, &sandbox.spec()?)), &environment.registries_of(&sandbox)?)
        }
        None => access::policy(&environment.home, None, &environment.registries(&environment.cache.base())?),
    }
}
