//! The kits' start-up commands. They run after each boot, and not after a resume.

use crate::client;
use crate::client::exec_capture::MAX_TEXT;
use crate::context::Context;
use crate::model::sandbox::Sandbox;
use crate::model::unreachable::Unreachable;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_protocol::Exec;

/// What a command leaves running must neither hold its output open nor be hung up on.
const FOREGROUND: &str = r#"log=$(mktemp); setsid -w true 2>/dev/null && alone='setsid -w'
    $alone "$@" >"$log" 2>&1 </dev/null || { status=$?; tail -n 20 "$log" >&2; exit $status; }"#;
const BACKGROUND: &str = r#"trap '' HUP; setsid "$@" >>"/tmp/sbx-startup-$(id -u).log" 2>&1 </dev/null &"#;

/// A command that fails is only reported, since otherwise nobody could get in to mend it.
pub(crate) fn run_kit_startup(ctx: &Context<'_>, sandbox: &Sandbox, kits: &sbx_kit::KitStack) -> Result<()> {
    let steps = if sandbox.startup_mark().exists() { Vec::new() } else { kits.merged()?.startup.clone() };
    if steps.is_empty() {
        return Ok(());
    }
    let _lock = sbx_base::versioned_file::lock_folder(&sandbox.folder, || ())?;
    for step in steps.iter().take_while(|_| !sandbox.startup_mark().exists()) {
        let exec = step.exec("1000");
        let _step = ctx.progress.wait(&format!("Starting up: {}", step.label()));
        let wrapper = ["sh", "-c", if step.background { BACKGROUND } else { FOREGROUND }, "sh"].map(String::from);
        let exec = Exec { command: [&wrapper[..], &exec.command].concat(), ..exec };
        match client::capture_exec(sandbox, exec, std::io::empty(), MAX_TEXT) {
            Ok(_) => {}
            Err(error) if error.is::<Unreachable>() => return Err(error),
            Err(error) => {
                ctx.progress.notice(&format!("the start-up command `{}` failed {}", step.label(), causes(&error)))
            }
        }
    }
    Ok(std::fs::write(sandbox.startup_mark(), "")?)
}
