//! `config.toml`: the user's defaults.

use crate::home::Home;
use crate::kit::Auth;
use crate::policy::Target;
use crate::proxy::Redirect;
use crate::registry::Registries;
use crate::size::Size;
use crate::vm::Choice;
use crate::{stored, text};
use anyhow::Result;
use serde::Deserialize;
use std::path::PathBuf;

const VERSION: u32 = 1;

/// Each key is the flag of the same name, and applies to new sandboxes.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "version")]
    _version: Option<u32>,
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    pub backend: Option<Choice>,
    pub auth: Option<Auth>,
    pub rm: bool,
    pub env: Vec<String>,
    #[serde(alias = "env-file")]
    pub env_file: Vec<PathBuf>,
    #[serde(alias = "allow-network")]
    pub allow_network: Vec<Target>,
    #[serde(alias = "deny-network")]
    pub deny_network: Vec<Target>,
    #[serde(alias = "add-host")]
    pub add_host: Vec<Redirect>,
    /// Lets programs in a guest set the clipboard. They can never read it.
    pub clipboard: bool,
    pub registries: Registries,
}

impl Config {
    pub fn load(home: &Home) -> Result<Self> {
        let path = home.config.join("config.toml");
        let mut config: Self = stored::parse_toml(&text::read(&path)?.unwrap_or_default(), &path, VERSION)?;
        // Never relative to the current folder, which a guest may have written.
        config.env_file.iter_mut().for_each(|file| *file = home.config.join(&file));
        Ok(config)
    }
}
