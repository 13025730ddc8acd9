use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_sandbox::{Name, StopMode};

/// Stop sandboxes. Their files stay
#[derive(clap::Args)]
pub struct Args {
    /// The sandboxes
    #[arg(required = true, value_name = "NAME", value_parser = parse::<Name>)]
    names: Vec<Name>,
    /// Stop even if the host's disk is too full for the guest to save its newest files
    #[arg(short, long)]
    force: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let status = crate::for_each(ui, &args.names, |sandbox| {
        let was_running = sandbox.is_running();
        if was_running && !args.force {
            sandbox.check_room()?;
        }
        let _step = ui.wait(&format!("Stopping {}", sandbox.name));
        sandbox.stop(StopMode::Graceful)?;
        if was_running && let Some(cause) = sandbox.unclean_stop() {
            ui.notice(&sandbox.describe_crash(&cause));
        }
        crate::warn_of_moves(ui, sandbox);
        Ok(())
    });
    crate::store()?.sweep();
    status
}
