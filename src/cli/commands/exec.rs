//! `sbx exec`.

use crate::Ui;
use crate::name_and_command::NameAndCommand;
use crate::terminal::{self, Input};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_protocol::Exec;
use sbx_sandbox::model::env_vars;
use sbx_sandbox::model::jobs::JobOptions;
use sbx_sandbox::{Command, Context, Sandbox, driver};
use std::io::{IsTerminal, stderr, stdin, stdout};
use std::path::PathBuf;

/// Run a command in a sandbox, starting that if need be
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    target: NameAndCommand,
}

#[derive(clap::Args, Default)]
pub struct Options {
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
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let (sandbox, command) = args.target.resolve(ui, "exec")?;
    if command.is_empty() {
        let name = &sandbox.name;
        return Err(hinted("no command was given", format!("sbx exec {name} -- COMMAND, or sbx shell {name}")));
    }
    args.options.execute(ctx, &sandbox, command)
}

impl Options {
    pub fn as_user(user: Option<String>) -> Self {
        Self { user, ..Self::default() }
    }

    pub fn execute(self, ctx: &Context<'_>, sandbox: &Sandbox, command: Vec<String>) -> Result<u8> {
        let mut variables = sbx_sandbox::exported_tokens(crate::env(), &sandbox.spec()?)?;
        variables.extend(env_vars::collect(crate::env(), &self.env_file, &self.env)?);
        driver::start(ctx, sandbox)?;
        let input = match self {
            Self { detach: true, .. } => Input::None,
            Self { tty, .. } if tty || (stdin().is_terminal() && stdout().is_terminal() && stderr().is_terminal()) => {
                Input::Terminal
            }
            Self { interactive: true, .. } => Input::Always,
            _ => Input::IfPiped,
        };
        let mut exec = Exec { command, env: variables, user: self.user, folder: self.workdir, ..Exec::default() };
        if input == Input::Terminal || self.tty {
            terminal::request_terminal(&mut exec);
        }
        let command = if self.detach {
            Command::Job(exec, JobOptions { is_detached: true, is_agent: false })
        } else {
            Command::Tied(exec)
        };
        terminal::attach(ctx, sandbox, command, input)
    }
}
