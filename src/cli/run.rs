use super::terminal::{self, Input};
use super::{Ui, summary};
use crate::kit::Kit;
use crate::moment::Moment;
use crate::progress::Progress;
use crate::protocol::Exec;
use crate::sandbox::{Environment, Obtained, Purpose, Urgency};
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

pub fn run(ui: &Ui, environment: &Environment<'_>, args: Args) -> Result<u8> {
    let has_terminal = stdin().is_terminal() && stdout().is_terminal();
    let purpose = if has_terminal { Purpose::RunOnTerminal } else { Purpose::RunUnattended };
    let Obtained { sandbox, spec, tokens, owner } = args.sandbox.obtain(environment, purpose)?;
    let exec = Exec {
        command: [Kit::find(&spec.agent)?.command(spec.mode()), args.arguments].concat(),
        env: tokens,
        ..Exec::default()
    };
    let started = Moment::now().to_string();
    let status =
        terminal::attach(environment, &sandbox, exec, if has_terminal { Input::Terminal } else { Input::IfPiped });
    // The command's own status matters more than a report about it.
    let _ = summary::show(ui, environment, &sandbox, &spec, &started, owner.is_some());
    match owner.as_ref().filter(|_| sandbox.folder.exists()).map(|_| environment.save_work(&sandbox)) {
        Some(Ok(())) => environment.store.remove(&sandbox)?,
        Some(Err(reason)) => {
            sandbox.keep().and_then(|()| sandbox.stop(Urgency::Gently))?;
            let crate::error::Report { message, hint } = (&reason).into();
            ui.notice(&format!("not removed: {message}; {}", hint.unwrap_or_default()));
        }
        None => {}
    }
    status
}
