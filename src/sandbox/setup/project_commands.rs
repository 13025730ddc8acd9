//! A project's set-up commands. They run once, in a new guest, and their wider rules are gone before its agent starts.

use crate::client;
use crate::client::exec_capture::MAX_TEXT;
use crate::context::Context;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::unreachable::Unreachable;
use crate::rpc::Call;
use anyhow::Context as _;
use anyhow::Result;
use sbx_base::error::{Hinted, causes};
use sbx_base::runtime::block_on;
use sbx_base::versioned_file;
use std::io::Read;
use std::net::Shutdown;

const SCRIPT: &str = r#"cd "$WORKSPACE_DIR"; exec >&2; eval "$0""#;

pub(super) fn is_set_up_due(sandbox: &Sandbox, spec: &Spec) -> bool {
    (!spec.setup.commands.is_empty() || !spec.on_create.is_empty()) && !sandbox.set_up_mark().exists()
}

/// Until this has succeeded, no other command gets into the guest. The caller has the lock of the sandbox's folder.
pub(super) fn run_set_up(ctx: &Context<'_>, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
    if !is_set_up_due(sandbox, spec) {
        return Ok(());
    }
    // The rules last as long as this connection does, so they also go if this process is killed.
    let mut widened = block_on(async {
        let (status, connection) = client::call(sandbox, Call::SetUp(spec.setup.allow_network.clone())).await?;
        Ok(status.and(Ok(connection))?.into_std()?)
    })?;
    widened.set_nonblocking(false)?;
    let log_hint = format!("`sbx policy log {}` shows any host that it lacked", sandbox.name);
    match spec.on_create.iter().try_for_each(|command| run_command(ctx, sandbox, command)) {
        Err(error) if !error.is::<Unreachable>() => ctx.progress.notice(&format!("{}\n{log_hint}", causes(&error))),
        other => other?,
    }
    for command in &spec.setup.commands {
        run_command(ctx, sandbox, command).hint(format!("correct [setup] in sbx.toml; {log_hint}"))?;
    }
    widened.shutdown(Shutdown::Write).and_then(|()| widened.read_to_end(&mut Vec::new()))?;
    client::flush_disk(sandbox)?;
    versioned_file::write(&sandbox.set_up_mark(), b"")
}

fn run_command(ctx: &Context<'_>, sandbox: &Sandbox, command: &str) -> Result<()> {
    let first_line = command.trim().lines().next().unwrap_or_default();
    let _step = ctx.progress.step(&format!("Setting up: {first_line}"), None);
    let ran = client::capture(sandbox, &["bash", "-lec", SCRIPT, command], std::io::empty(), MAX_TEXT);
    ran.map(drop).with_context(|| format!("the set-up command `{first_line}` failed"))
}
