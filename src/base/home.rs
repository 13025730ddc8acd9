//! Where sbx keeps things on the host.

use crate::env::Env;
use crate::error::{Hinted, hinted};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Home {
    /// `config.toml` and `policy.toml`.
    pub config: PathBuf,
    /// Sandboxes and secrets.
    pub state: PathBuf,
    /// What can be downloaded or built again.
    pub cache: PathBuf,
    /// The user's home folder, which no guest may be shown.
    pub user_home: Option<PathBuf>,
    /// False under `SBX_HOME`, which holds the secrets too.
    pub may_use_keychain: bool,
}

impl Home {
    pub fn locate(env: &Env) -> Result<Self> {
        Ok(Self {
            config: choose(env, "SBX_HOME", env.config_dir.as_deref())?,
            state: choose(env, "SBX_HOME", env.state_dir.as_deref())?,
            cache: choose(env, "SBX_CACHE_DIR", env.cache_dir.as_deref())?,
            user_home: env.home_dir.clone(),
            may_use_keychain: env.non_empty("SBX_HOME").is_none(),
        })
    }

    pub fn policy(&self) -> PathBuf {
        self.config.join("policy.toml")
    }

    /// All three in one folder, with no keychain.
    pub fn under(root: &Path) -> Self {
        Self {
            config: root.join("config"),
            state: root.join("state"),
            cache: root.join("cache"),
            user_home: None,
            may_use_keychain: false,
        }
    }
}

fn choose(env: &Env, variable: &str, standard: Option<&Path>) -> Result<PathBuf> {
    let path = match (env.non_empty(variable), standard) {
        (Some(path), _) => std::path::absolute(path)?,
        (None, Some(standard)) => standard.join("sbx"),
        (None, None) => return Err(hinted("cannot find your home folder", format!("set HOME or {variable}"))),
    };
    if path.to_str().is_none() {
        return Err(hinted(format!("{} is not a UTF-8 path", path.display()), format!("set {variable} to one")));
    }
    Ok(path)
}

/// Makes a folder, and its parents, that only this user can enter.
pub fn create_private(path: &Path) -> Result<()> {
    let made = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
    made.with_context(|| format!("cannot create {}", path.display()))
        .hint("point SBX_HOME and SBX_CACHE_DIR at folders that you can write")
}
