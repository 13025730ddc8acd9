//! A project's set-up commands. They run once, in a new sandbox, and their wider rules are gone before its agent starts.

use crate::client;
use crate::client::exec_capture::MAX_TEXT;
use crate::context::Context;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::rpc::Call;
use anyhow::Context as _;
use anyhow::Result;
use sbx_base::error::Hinted;
use sbx_base::runtime::block_on;
use sbx_base::versioned_file;
use std::io::Read;
use std::net::Shutdown;

const SCRIPT: &str = r#"cd "$WORKSPACE_DIR"; exec >&2; eval "$0""#;

/// Until this has succeeded, no other command gets into the guest.
pub(crate) fn run_project_setup(ctx: &Context<'_>, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
    let mark = sandbox.folder.join("set-up");
    if spec.setup.commands.is_empty() || mark.exists() {
        return Ok(());
    }
    let _lock = versioned_file::lock_folder(&sandbox.folder, || ())?;
    if mark.exists() {
        return Ok(());
    }
    // The rules last as long as this connection does, so they also go if this process is killed.
    let mut widened = block_on(async {
        let (status, connection) = client::call(sandbox, Call::SetUp(spec.setup.allow_network.clone())).await?;
        Ok(status.and(Ok(connection))?.into_std()?)
    })?;
    widened.set_nonblocking(false)?;
    for command in &spec.setup.commands {
        let first_line = command.trim().lines().next().unwrap_or_default();
        let _step = ctx.progress.step(&format!("Setting up: {first_line}"), None);
        let ran = client::capture(sandbox, &["bash", "-lec", SCRIPT, command], std::io::empty(), MAX_TEXT);
        ran.with_context(|| format!("the set-up command `{first_line}` failed")).hint(format!(
            "correct [setup] in sbx.toml; `sbx policy log {}` shows any host that it lacked",
            sandbox.name
        ))?;
    }
    widened.shutdown(Shutdown::Write).and_then(|()| widened.read_to_end(&mut Vec::new()))?;
    client::flush_disk(sandbox)?;
    versioned_file::write(&mark, b"")
}
