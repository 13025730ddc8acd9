//! `sbx stop`.

use crate::default_name::all_or_here;
use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_sandbox::model::{crash_record, disk};
use sbx_sandbox::{Name, StopMode, driver, removal};

/// Stop sandboxes. Their files stay
#[derive(clap::Args)]
pub struct Args {
    /// The sandboxes [default: this folder's]
    #[arg(value_name = "NAME", value_parser = parse::<Name>)]
    names: Vec<Name>,
    /// Stop every sandbox that is running or paused, in any folder
    #[arg(short, long, conflicts_with = "names")]
    all: bool,
    /// Stop even if the host's disk is too full for the guest to save its newest files
    #[arg(short, long)]
    force: bool,
}

pub fn run(ui: &Ui, args: Args) -> Result<u8> {
    let names = if args.all {
        let started = crate::store()?.list()?.into_iter().filter(|sandbox| !sandbox.is_stopped());
        started.map(|sandbox| sandbox.name).collect()
    } else {
        all_or_here(ui, args.names)?
    };
    let status = crate::batch::for_each(ui, &names, |sandbox| {
        let was_running = sandbox.is_running();
        if was_running && !args.force {
            disk::check_free_space(sandbox)?;
        }
        let _step = ui.wait(&format!("Stopping {}", sandbox.name));
        driver::stop(sandbox, StopMode::Graceful)?;
        if was_running && let Some(cause) = crash_record::unclean_stop(sandbox) {
            ui.notice(&crash_record::describe(sandbox, &cause));
        }
        crate::moved_folders::warn(ui, sandbox);
        Ok(())
    });
    removal::sweep(&crate::store()?);
    status
}
