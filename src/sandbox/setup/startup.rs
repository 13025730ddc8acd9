//! The kits' and the project's start-up commands. They run after each boot, and not after a resume.

use super::project_commands::{is_set_up_due, run_set_up};
use crate::client;
use crate::context::Context;
use crate::file_ops::delete;
use crate::model::env_vars::Variables;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use crate::model::unreachable::Unreachable;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_kit::{KitStack, Step};
use sbx_protocol::Exec;
use std::time::Duration;

/// A project's command may well be a server, which would keep everybody out of the guest.
const PROJECT_STEP_WAIT: Duration = Duration::from_secs(30);
/// What a command leaves running must neither hold its output open nor be hung up on.
const FOREGROUND: &str = r#"log=$(mktemp /tmp/sbx-startup-XXXXXX); setsid -w true 2>/dev/null && alone='setsid -w'
    $alone "$@" >"$log" 2>&1 </dev/null || { status=$?; tail -n 20 "$log" >&2; exit $status; }"#;
const BACKGROUND: &str = r#"trap '' HUP; setsid "$@" >>"/tmp/sbx-startup-$(id -u).log" 2>&1 </dev/null &"#;
/// Init does not wait for it.
const SERVER: &str = r#"exec "$@" >>"/tmp/sbx-startup-$0.log" 2>&1 </dev/null"#;

/// The kits' commands come first, so that the project's set-up finds their services, and the project's own come last.
pub(crate) fn run_startup(ctx: &Context<'_>, sandbox: &Sandbox, spec: &Spec, kits: &KitStack) -> Result<()> {
    let kit = kits.merged()?;
    let has_steps = !kit.startup.is_empty() || !spec.startup.is_empty();
    let is_due = || has_steps && !sandbox.startup_mark().exists();
    if !is_due() && !is_set_up_due(sandbox, spec) && !sandbox.moved_mark().exists() {
        return Ok(());
    }
    let _lock = sbx_base::versioned_file::lock_folder(&sandbox.folder, || ())?;
    if let Some(old) = sbx_base::text::read(&sandbox.moved_mark())? {
        run_steps(ctx, sandbox, &kit.on_move, &[("OLD_WORKSPACE_DIR".into(), old)].into(), Duration::MAX)?;
        delete(&sandbox.moved_mark())?;
    }
    if !is_due() {
        return run_set_up(ctx, sandbox, spec);
    }
    run_steps(ctx, sandbox, &kit.startup, &Variables::new(), Duration::MAX)?;
    run_set_up(ctx, sandbox, spec)?;
    run_steps(ctx, sandbox, &spec.startup, &Variables::new(), PROJECT_STEP_WAIT)?;
    Ok(std::fs::write(sandbox.startup_mark(), "")?)
}

/// A command that fails is only reported, since otherwise nobody could get in to mend it.
fn run_steps(ctx: &Context<'_>, sandbox: &Sandbox, steps: &[Step], env: &Variables, wait: Duration) -> Result<()> {
    for step in steps {
        let exec = step.exec("1000");
        let _step = ctx.progress.wait(&format!("Starting up: {}", step.label()));
        let (wrapper, name) = match step.port {
            Some(port) => (SERVER, format!("port-{port}")),
            None => (if step.background { BACKGROUND } else { FOREGROUND }, "sh".into()),
        };
        let command = [&["sh".into(), "-c".into(), wrapper.into(), name], &exec.command[..]].concat();
        let exec = Exec { command, env: env.clone(), holds_port: step.port.map(Into::into), ..exec };
        match client::run_within(sandbox, exec, wait) {
            Ok(true) => {}
            Ok(false) => ctx.progress.notice(&format!(
                "the start-up command `{}` has not ended after {} s, and goes on in the background",
                step.label(),
                wait.as_secs()
            )),
            Err(error) if error.is::<Unreachable>() => return Err(error),
            Err(error) => {
                ctx.progress.notice(&format!("the start-up command `{}` failed {}", step.label(), causes(&error)))
            }
        }
    }
    Ok(())
}
