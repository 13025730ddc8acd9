//! `sbx shell`.

use super::exec::Options;
use crate::{Ui, default_name, parse};
use anyhow::Result;
use sbx_sandbox::{Context, Name};

/// An image of the user's may have no bash.
const LOGIN_SHELL: [&str; 3] = ["sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l"];

/// Open a login shell in a sandbox, beside its agent
#[derive(clap::Args)]
pub struct Args {
    /// The sandbox [default: this folder's]
    #[arg(value_parser = parse::<Name>)]
    name: Option<Name>,
    /// Log in as USER or USER:GROUP, by name or number [default: agent]
    #[arg(short, long)]
    user: Option<String>,
}

pub fn run(ui: &Ui, ctx: &Context<'_>, args: Args) -> Result<u8> {
    let sandbox = default_name::sandbox(ui, args.name)?;
    Options::as_user(args.user).execute(ctx, &sandbox, LOGIN_SHELL.map(Into::into).into())
}
