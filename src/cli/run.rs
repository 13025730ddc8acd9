use super::terminal::{self, Input};
use crate::kit::Kit;
use crate::protocol::Exec;
use crate::sandbox::{Environment, Obtained, Purpose};
use anyhow::Result;
use std::io::{IsTerminal, stdin, stdout};

/// Run an agent in its sandbox for this folder, creating that if need be
#[derive(clap::Args)]
#[command(about = "Run an agent in its sandbox for this folder, creating that if need be", long_about = None)]
pub struct Args {
    #[command(flatten)]
    sandbox: super::create::Args,
    /// Added to the agent's command
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<String>,
}

pub fn run(environment: &Environment<'_>, args: Args) -> Result<u8> {
    let has_terminal = stdin().is_terminal() && stdout().is_terminal();
    let purpose = if has_terminal { Purpose::RunOnTerminal } else { Purpose::RunUnattended };
    let Obtained { sandbox, spec, tokens, owner } = args.sandbox.obtain(environment, purpose)?;
    let exec =
        Exec { command: [Kit::find(&spec.agent)?.command, args.arguments].concat(), env: tokens, ..Exec::default() };
    let status =
        terminal::attach(environment, &sandbox, exec, if has_terminal { Input::Terminal } else { Input::IfPiped });
    if owner.is_some() {
        environment.store.remove(&sandbox)?;
    }
    status
}
