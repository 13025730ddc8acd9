//! Runs the functions of sbx's git script in a guest.

use super::exec_capture::{MAX_TEXT, capture_command};
use crate::model::sandbox::Sandbox;
use crate::rpc::Command;
use anyhow::Result;
use sbx_protocol::Exec;
use std::fs::File;
use std::io::Read;

/// Calls a function of the guest's git script, for the repository at `top`.
pub(crate) fn run_git(
    sandbox: &Sandbox,
    function: &str,
    top: &str,
    arguments: &[&str],
    input: &[u8],
    limit: u64,
) -> Result<File> {
    let words = [&["bash", "-c", sbx_workspace::clone::SCRIPT, "sbx", function, top], arguments].concat();
    let command = words.iter().map(ToString::to_string).collect();
    // Its output is parsed, so it does not get the user's locale.
    let env = [("LANG".into(), "C.UTF-8".into())].into();
    capture_command(
        sandbox,
        Command::Own(Exec { command, env, folder: Some("/".into()), ..Exec::default() }),
        input,
        limit,
    )
}

pub(crate) fn run_git_text(sandbox: &Sandbox, function: &str, top: &str, arguments: &[&str]) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    run_git(sandbox, function, top, arguments, b"", MAX_TEXT)?.read_to_end(&mut text)?;
    Ok(text)
}
