//! Stored keys, in a file that only its owner can read.

use super::Secret;
use crate::stored::{self, Format};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The keys of one folder: sbx's state for all sandboxes, or a sandbox's own, which go with it.
#[derive(Default, Serialize, Deserialize)]
pub struct Store {
    /// By service.
    pub secrets: BTreeMap<String, Secret>,
}

impl Format for Store {
    const VERSION: u32 = 1;
}

impl Store {
    pub fn path(folder: &Path) -> PathBuf {
        folder.join("secrets.json")
    }

    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self::load(&Self::path(folder))?.unwrap_or_default())
    }

    /// Sets or removes a key, and says whether there was one before.
    pub fn put(folder: &Path, service: &str, secret: Option<Secret>) -> Result<bool> {
        let _lock = stored::lock_folder(folder, || ())?;
        let mut store = Self::open(folder)?;
        let old = store.secrets.remove(service);
        store.secrets.extend(secret.map(|secret| (service.to_owned(), secret)));
        store.save(&Self::path(folder))?;
        Ok(old.is_some())
    }
}
