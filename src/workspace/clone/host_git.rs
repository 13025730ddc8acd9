//! Runs the user's own git, which a merge needs for their identity, signing, filters and merge drivers.
//!
//! It reads the repository's config, so the caller must see to it that no guest can write to the repository.

use super::Repository;
use super::grafts::Grafts;
use anyhow::{Context, Result};
use sbx_base::error::Hinted;
use std::process::{Command, Output, Stdio};

/// Hooks would run the code that has just arrived. Nothing may outlive the command, or go into a submodule.
const SETTINGS: [&str; 7] = [
    "advice.graftFileDeprecated=false",
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "submodule.recurse=false",
    "maintenance.auto=false",
    "gc.auto=0",
    "merge.autoStash=false",
];
/// They would lead git to another repository, as when sbx is run from a hook.
const OF_A_REPOSITORY: [&str; 5] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_OBJECT_DIRECTORY", "GIT_INDEX_FILE", "GIT_COMMON_DIR"];

impl Repository {
    pub(super) fn run_git(&self, arguments: &[&str]) -> Result<Output> {
        self.run_grafted(arguments, None)
    }

    pub(super) fn run_grafted(&self, arguments: &[&str], grafts: Option<&Grafts>) -> Result<Output> {
        let mut git = Command::new("git");
        git.envs(grafts.map(|grafts| ("GIT_GRAFT_FILE", grafts.file.path())));
        for name in OF_A_REPOSITORY {
            git.env_remove(name);
        }
        git.envs(self.search_path.iter().map(|path| ("PATH", path)));
        git.arg("-C").arg(&self.top).arg("--no-replace-objects");
        for setting in SETTINGS {
            git.args(["-c", setting]);
        }
        git.args(arguments).stdin(Stdio::null()).output().context("cannot run git").hint("install git")
    }
}

/// What git printed, on either stream.
pub(super) fn printed(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).trim_end().into()
}
