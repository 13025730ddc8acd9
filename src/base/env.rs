//! A process's environment, as a value. The CLI reads it once and passes it on; no other crate reads it.

use anyhow::{Context, Result};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// It has no `Debug`, since its variables hold secrets.
#[derive(Clone, Default)]
pub struct Env {
    pub variables: BTreeMap<OsString, OsString>,
    pub current_dir: Option<PathBuf>,
    /// Where sbx is installed.
    pub executable: Option<PathBuf>,
    pub home_dir: Option<PathBuf>,
    /// The user's standard folders for settings, state and caches.
    pub config_dir: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub cache_dir: Option<PathBuf>,
}

impl Env {
    pub fn executable(&self) -> Result<&Path> {
        self.executable.as_deref().context("cannot find where sbx is installed")
    }

    pub fn home_dir(&self) -> Result<&Path> {
        self.home_dir.as_deref().context("cannot find your home folder")
    }

    /// `None` if the variable is unset, or is not UTF-8.
    pub fn var(&self, name: &str) -> Option<String> {
        self.variables.get(OsStr::new(name))?.to_str().map(Into::into)
    }

    /// `None` if the variable is unset or empty.
    pub fn non_empty(&self, name: &str) -> Option<&OsStr> {
        self.variables.get(OsStr::new(name)).map(OsString::as_os_str).filter(|value| !value.is_empty())
    }
}
