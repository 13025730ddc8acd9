//! Shows long output through the user's pager, as git does.

use crate::Ui;
use anyhow::{Context, Result};
use sbx_base::progress::Progress;
use sbx_base::runtime::block_on;
use sbx_secrets::CommandEnv;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use tokio::signal::unix::{SignalKind, signal};

/// What git sets, unless the user has: keep colours, and skip the pager if one screen is enough.
const DEFAULTS: [(&str, &str); 2] = [("LESS", "FRX"), ("LV", "-c")];
const DEFAULT_PAGER: &str = "less";
/// A shell's statuses for a command that it cannot run.
const NOT_RUN: [i32; 2] = [126, 127];

/// The folders that some guest can write, or could while it existed.
fn shared_folders() -> Result<Vec<PathBuf>> {
    let store = crate::store()?;
    let sandboxes = store.list()?.into_iter().chain(store.trashed()?.into_iter().map(|entry| entry.sandbox));
    let shares = sandboxes.filter_map(|sandbox| sandbox.spec().ok()).flat_map(|spec| spec.direct_shares());
    Ok(shares.filter(|share| !share.read_only).map(|share| share.host.into()).collect())
}

/// `None` if the user wants no pager.
fn choose(variable: impl Fn(&str) -> Option<String>, configured: Option<String>) -> Option<String> {
    let chosen = variable("GIT_PAGER").or(configured).or_else(|| variable("PAGER"));
    Some(chosen.unwrap_or(DEFAULT_PAGER.into())).filter(|line| !matches!(line.trim(), "" | "cat"))
}

/// Returns once the user has left the pager. Without one that runs, the text goes straight to the terminal.
pub fn show(ui: &Ui, mut text: impl Read + Seek) -> Result<()> {
    let env = crate::env();
    let shared = shared_folders()?;
    let shared = Vec::from_iter(shared.iter().map(PathBuf::as_path));
    let configured = sbx_sandbox::users_git_setting(env, "core.pager", &shared);
    if let Some(line) = choose(|name| env.var(name), configured) {
        if run(&line, &shared, &mut text)? {
            return Ok(());
        } else if line != DEFAULT_PAGER {
            ui.notice(&format!("cannot run your pager, {line:?}"));
        }
        text.rewind()?;
    }
    ui.bytes(text)
}

/// Returns whether the shell could run it.
fn run(line: &str, shared: &[&Path], text: &mut impl Read) -> Result<bool> {
    let mut command = CommandEnv::new(crate::env(), shared).shell(line);
    // Only the foreground process group may read the terminal.
    command.process_group(rustix::process::getpgrp().as_raw_pid()).stdin(Stdio::piped());
    command.envs(DEFAULTS.into_iter().filter(|(name, _)| crate::env().var(name).is_none()));
    block_on(async {
        // Ctrl-C is meant for the pager. If sbx ended, the pager and the user's shell would share the terminal.
        let _caught = [signal(SignalKind::interrupt())?, signal(SignalKind::quit())?];
        let mut pager = command.spawn().context("cannot start the pager")?;
        let fed = pager.stdin.take().map(|mut input| io::copy(text, &mut input));
        let status = pager.wait()?;
        match fed {
            Some(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(!status.code().is_some_and(|code| NOT_RUN.contains(&code))),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &[(&str, &str)], configured: Option<&str>) -> Option<String> {
        let variable = |name: &str| variables.iter().find(|(known, _)| *known == name).map(|(_, it)| it.to_string());
        choose(variable, configured.map(Into::into))
    }

    #[test]
    fn the_pager_is_chosen_in_gits_order() {
        assert_eq!(chosen(&[("GIT_PAGER", "a"), ("PAGER", "c")], Some("b")).unwrap(), "a");
        assert_eq!(chosen(&[("PAGER", "c")], Some("b")).unwrap(), "b");
        assert_eq!(chosen(&[("PAGER", "c")], None).unwrap(), "c");
        assert_eq!(chosen(&[], None).unwrap(), "less");
    }

    #[test]
    fn an_empty_pager_or_cat_means_none() {
        assert_eq!((chosen(&[("GIT_PAGER", "")], Some("b")), chosen(&[], Some("cat"))), (None, None));
    }
}
