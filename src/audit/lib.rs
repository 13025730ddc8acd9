//! The audit log: what happened in each sandbox, kept on the host. `docs/audit.md` has the format.

mod alerts;
mod append;
mod chain;
pub mod command_line;
mod event;
mod hmac;
mod rate_limit;
mod read;
mod recorder;
mod retention;
#[cfg(test)]
mod tests;
mod verify;

pub use event::{Decision, Event, Kind};
pub use read::{Filter, Record};
pub use recorder::{Queued, Recorder};

use anyhow::{Context, Result};
use chain::Chain;
use sbx_base::home::Home;
use sbx_base::size::Size;
use sbx_base::time::HumanDuration;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

/// Stands for the sandbox in a record that is about all of them.
pub const ALL: &str = "*";
/// Of the records and of the heads.
const VERSION: u32 = 1;

/// `[audit]` in `config.toml`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Zero is for ever.
    keep: HumanDuration,
    /// Of each sandbox's log.
    #[serde(alias = "max-size")]
    max_size: Size,
    #[serde(alias = "large-upload")]
    large_upload: Size,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            keep: HumanDuration(Duration::from_secs(90 * 24 * 3600)),
            max_size: Size::mib(1024),
            large_upload: Size::mib(16),
        }
    }
}

/// The logs of all sandboxes. Each has a chain of its own, so that one can neither hold up nor crowd out another.
#[derive(Clone)]
pub struct Log {
    folder: PathBuf,
    key_path: PathBuf,
    key: OnceLock<hmac::Key>,
}

impl Log {
    pub fn new(home: &Home) -> Self {
        Self { folder: home.state.join("audit"), key_path: home.state.join("audit-key.json"), key: OnceLock::new() }
    }

    fn key(&self) -> Result<&hmac::Key> {
        if let Some(key) = self.key.get() {
            return Ok(key);
        }
        hmac::Key::open(&self.key_path).map(|key| self.key.get_or_init(|| key))
    }

    fn chain(&self, sandbox: &str) -> Chain {
        Chain::new(&self.folder, sandbox)
    }

    /// The sandboxes that have a log, and [`ALL`].
    pub fn names(&self) -> Vec<String> {
        Chain::names(&self.folder)
    }

    /// Returns the number of the last record. They outlast a kill at once, and a power cut after [`Self::sync`].
    pub fn append(&self, sandbox: &str, events: &[Event]) -> Result<u64> {
        let attempt = || {
            let mut writer = append::Writer::open(self.chain(sandbox), self.key()?)?;
            let is_new = writer.last() == 0;
            writer.write(events)?;
            let last = writer.last();
            drop(writer);
            // So that a log cannot be removed whole without a trace.
            if is_new && sandbox != ALL {
                self.append(ALL, &[Event::new(Kind::Log, verify::OPENED).with("log", sandbox)])?;
            }
            anyhow::Ok(last)
        };
        attempt().with_context(|| format!("cannot write the audit log in {}", self.folder.display()))
    }

    pub fn sync(&self, sandbox: &str) -> Result<()> {
        append::sync(self.chain(sandbox), self.key()?)
    }

    /// For a command, which has no later chance to sync.
    pub fn record(&self, sandbox: &str, events: &[Event]) -> Result<()> {
        self.append(sandbox, events).and_then(|_| self.sync(sandbox))
    }
}
