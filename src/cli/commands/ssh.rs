//! `sbx ssh`.

use crate::Ui;
use crate::name_and_command::NameAndCommand;
use crate::terminal::{self, Input, Output, Sink};
use anyhow::{Context as _, Result};
use sbx_base::error::Hinted;
use sbx_base::progress::Progress;
use sbx_base::runtime::block_on;
use sbx_sandbox::client::ssh::{NO_CLIENT, SUFFIX, Ssh};
use sbx_sandbox::{Command, Context, driver};
use std::process::Stdio;
use tokio::io::{AsyncRead, AsyncReadExt};

/// Connect to a sandbox with SSH, or let your editor do so. No port is opened
#[derive(clap::Args)]
#[command(mut_arg("command", |words| words.help("A command for the guest's shell, as with ssh [default: a login shell]")))]
// That moves it to the end, where clap needs this one to be.
#[command(mut_arg("last_command", |words| words))]
pub struct Args {
    #[command(flatten)]
    target: NameAndCommand,
    /// Print the entry for ~/.ssh/config that makes each sandbox the host NAME.sbx
    #[arg(long, conflicts_with_all = ["name", "last_command", "install"])]
    config: bool,
    /// Add that entry to ~/.ssh/config
    #[arg(long, conflicts_with_all = ["name", "last_command"])]
    install: bool,
    /// What ssh runs
    #[arg(long, hide = true, requires = "name")]
    stdio: bool,
}

/// Stops at the first error on either side. The exit status of ssh reports a failure.
async fn show(mut source: impl AsyncRead + Unpin, sink: &mut Sink) {
    let mut data = Vec::with_capacity(32 << 10);
    while source.read_buf(&mut data).await.is_ok_and(|count| count > 0) && sink.write(data.clone()).await.is_ok() {
        data.clear();
    }
}

pub fn run(ui: &Ui, ctx: &Context<'_>, mut args: Args) -> Result<u8> {
    if args.config || args.install {
        let ssh = Ssh::open(&ctx.home)?;
        if args.config {
            ui.line(ssh.entry(crate::env())?.trim_end())?;
            return Ok(0);
        }
        ui.notice(&format!("{} now has each sandbox as the host NAME{SUFFIX}", ssh.install(crate::env())?.display()));
        return Ok(0);
    }
    if let Some(name) = args.target.name.as_ref().and_then(|host| host.strip_suffix(SUFFIX)).filter(|_| args.stdio) {
        args.target.name = Some(name.into());
    }
    let (sandbox, command) = args.target.resolve(ui, "ssh")?;
    let name = &sandbox.name;
    let ssh = Ssh::open(&ctx.home)?;
    driver::start(ctx, &sandbox)?;
    if args.stdio {
        return terminal::attach(ctx, &sandbox, Command::Tied(ssh.server()?), Input::Always);
    }
    let mut client = tokio::process::Command::new("ssh");
    client.arg("-F").arg(ssh.write_entry(crate::env())?).args(["--", &format!("{name}{SUFFIX}")]).args(command);
    block_on(async {
        let started = client.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
        let mut child = started.context("cannot run ssh").hint(NO_CLIENT)?;
        let (standard, errors) =
            child.stdout.take().zip(child.stderr.take()).context("cannot read the output of ssh")?;
        let mut output = Output::new(ctx.config.clipboard);
        tokio::join!(show(standard, &mut output.standard), show(errors, &mut output.errors));
        Ok(child.wait().await?.code().map_or(255, |code| code as u8))
    })
}
