//! The remote through which `git fetch` reaches a sandbox.

use super::Repository;
use crate::git::config::heading;
use anyhow::{Context, Result};
use std::io::Write;

fn quoted(value: &str) -> String {
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Repository {
    /// `link` is a URL and the command that serves it. `None` removes the remote, and leaves its branches.
    pub fn set_remote(&self, name: &str, link: Option<(&str, &str)>) -> Result<()> {
        let path = self.git.common_dir().join("config").canonicalize()?;
        let lock_timeout = gix::lock::acquire::Fail::AfterDurationWithBackoff(std::time::Duration::from_secs(5));
        let edit = || {
            let mut lock = gix::lock::File::acquire_to_update_resource(&path, lock_timeout, None, Default::default())?;
            let old = std::fs::read(&path)?;
            let mut is_ours = false;
            for line in old.split_inclusive(|byte| *byte == b'\n') {
                if line.trim_ascii_start().starts_with(b"[") {
                    is_ours = heading(String::from_utf8_lossy(line).trim()) == Some(format!("remote.{name}"));
                }
                lock.write_all(if is_ours { &[] } else { line })?;
            }
            if let Some((url, command)) = link {
                // An editor's periodic `git fetch --all` must not start a VM.
                let rest = format!(
                    "\tfetch = +refs/heads/*:refs/remotes/{name}/*\n\ttagOpt = --no-tags\n\tskipDefaultUpdate = true"
                );
                let start = if old.ends_with(b"\n") { "" } else { "\n" };
                writeln!(
                    lock,
                    "{start}[remote \"{name}\"]\n\turl = {}\n\tuploadpack = {}\n{rest}",
                    quoted(url),
                    quoted(command)
                )?;
            }
            std::fs::set_permissions(lock.lock_path(), path.metadata()?.permissions())?;
            lock.commit().map(drop).map_err(|failure| anyhow::Error::from(failure.error))
        };
        edit().with_context(|| format!("cannot change {}", path.display()))
    }
}
