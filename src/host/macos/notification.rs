//! Notifications on the user's desktop, through AppleScript, since only an app bundle may post its own.

use anyhow::{Context, Result, ensure};
use std::process::Stdio;
use std::time::Duration;

/// The texts are arguments, and never part of the script.
const SCRIPT: &str = "on run argv\ndisplay notification (item 2 of argv) with title (item 1 of argv)\nend run";
const TIMEOUT: Duration = Duration::from_secs(10);

/// Returns 0 for its id, since none can take another's place.
pub async fn show(title: &str, text: &str, _replaces: u32) -> Result<u32> {
    let mut command = tokio::process::Command::new("/usr/bin/osascript");
    command.args(["-e", SCRIPT, "--", title, text]).env_clear().kill_on_drop(true);
    let ended = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    let status = tokio::time::timeout(TIMEOUT, ended).await.context("the desktop did not respond")??;
    ensure!(status.success(), "osascript failed ({status})");
    Ok(0)
}
