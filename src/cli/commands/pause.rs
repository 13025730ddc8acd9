//! `pause` and `resume`.

use crate::default_name::all_or_here;
use crate::{Ui, parse};
use anyhow::Result;
use sbx_base::progress::Progress;
use sbx_sandbox::{Context, Name, driver};

/// Save sandboxes' memory to disk and end their VMs. The guest's processes continue at the next command
#[derive(clap::Args)]
pub struct Pause {
    /// The sandboxes [default: this folder's]
    #[arg(value_name = "NAME", value_parser = parse::<Name>)]
    names: Vec<Name>,
    /// Pause even if a command is attached
    #[arg(short, long)]
    force: bool,
}

/// Resume paused sandboxes, as any command that needs one does
#[derive(clap::Args)]
pub struct Resume {
    /// The sandboxes [default: this folder's]
    #[arg(value_name = "NAME", value_parser = parse::<Name>)]
    names: Vec<Name>,
}

pub fn pause(ui: &Ui, args: Pause) -> Result<u8> {
    crate::batch::for_each(ui, &all_or_here(ui, args.names)?, |sandbox| {
        crate::moved_folders::warn(ui, sandbox);
        let _step = ui.wait(&format!("Pausing {}", sandbox.name));
        if args.force { driver::pause(sandbox) } else { driver::pause_if_unused(sandbox) }
    })
}

pub fn resume(ui: &Ui, ctx: &Context<'_>, args: Resume) -> Result<u8> {
    crate::batch::for_each(ui, &all_or_here(ui, args.names)?, |sandbox| driver::start(ctx, sandbox))
}
