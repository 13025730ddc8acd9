//! `sbx exec`.

use crate::parse;
use crate::terminal::{self, Input};
use anyhow::Result;
use sbx_protocol::Exec;
use sbx_sandbox::model::env_vars;
use sbx_sandbox::model::jobs::JobOptions;
use sbx_sandbox::{Command, Context, Name, driver};
use std::io::{IsTerminal, stderr, stdin, stdout};
use std::path::PathBuf;

/// Run a command in a sandbox, starting that if need be
#[derive(clap::Args)]
pub struct Args {
    /// Pass on what you type, even when the output is redirected. Piped input always is
    #[arg(short, long)]
    interactive: bool,
    /// Give the command a terminal [default: if sbx is on one]
    #[arg(short, long)]
    tty: bool,
    /// Leave the command running, and return at once
    #[arg(short, long)]
    detach: bool,
    /// Run it as USER or USER:GROUP, by name or number [default: agent]
    #[arg(short, long)]
    user: Option<String>,
    /// Run it in this folder [default: the workspace]
    #[arg(short, long, value_name = "DIR")]
    workdir: Option<String>,
    /// Set an environment variable for the command. A bare name takes its value from yours
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,
    /// Set the environment variables in this file
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
    /// The sandbox
    #[arg(value_parser = parse::<Name>)]
    name: Name,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<String>,
}

pub fn run(ctx: &Context<'_>, args: Args) -> Result<u8> {
    let sandbox = ctx.store.get(&args.name)?;
    let mut variables = sbx_sandbox::exported_tokens(crate::env(), &sandbox.spec()?)?;
    variables.extend(env_vars::collect(crate::env(), &args.env_file, &args.env)?);
    driver::start(ctx, &sandbox)?;
    let input = match args {
        Args { detach: true, .. } => Input::None,
        Args { tty, .. } if tty || (stdin().is_terminal() && stdout().is_terminal() && stderr().is_terminal()) => {
            Input::Terminal
        }
        Args { interactive: true, .. } => Input::Always,
        _ => Input::IfPiped,
    };
    let mut exec =
        Exec { command: args.command, env: variables, user: args.user, folder: args.workdir, ..Exec::default() };
    if input == Input::Terminal || args.tty {
        terminal::request_terminal(&mut exec);
    }
    let command = if args.detach {
        Command::Job(exec, JobOptions { is_detached: true, is_agent: false })
    } else {
        Command::Tied(exec)
    };
    terminal::attach(ctx, &sandbox, command, input)
}
