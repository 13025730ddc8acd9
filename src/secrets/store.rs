//! Stored secrets. Their values are in the keychain, or else in this file, which only its owner can read.

use crate::stored::StoredSecret;
use crate::{Record, Secret, Value};
use anyhow::Result;
use sbx_base::versioned_file::{self, Format};
use sbx_host::keychain;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// The secrets of one folder: sbx's state for all sandboxes, or a sandbox's own, which go with it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Store {
    /// By service, or by environment variable.
    pub secrets: BTreeMap<String, Record>,
    /// What guests see in place of each imported file.
    pub stand_ins: BTreeMap<PathBuf, String>,
}

/// Where new values are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum SecretBackend {
    Keychain,
    File,
}

impl Format for Store {
    const VERSION: u32 = 1;
}

impl SecretBackend {
    pub fn choose(may_use_keychain: bool) -> Self {
        if may_use_keychain && keychain::is_available() { Self::Keychain } else { Self::File }
    }

    pub fn is_keychain(&self) -> bool {
        *self == Self::Keychain
    }

    pub(crate) fn keep(&self, label: &str, secret: Secret) -> Result<StoredSecret> {
        if *self == Self::File {
            return Ok(StoredSecret::File(secret));
        }
        let item = sbx_base::random::hex::<8>()?;
        keychain::write(&item, label, secret.reveal()).map(|()| StoredSecret::Keychain(item))
    }

    pub fn put(&self, label: &str, secret: Secret) -> Result<Value> {
        self.keep(label, secret).map(Value::Stored)
    }
}

impl Store {
    pub fn path(folder: &Path) -> PathBuf {
        folder.join("secrets.json")
    }

    pub fn open(folder: &Path) -> Result<Self> {
        Ok(Self::load(&Self::path(folder))?.unwrap_or_default())
    }

    fn items(&self) -> Vec<String> {
        let item =
            |stored: &StoredSecret| if let StoredSecret::Keychain(item) = stored { Some(item.clone()) } else { None };
        self.secrets.values().filter_map(|record| item(record.value.stored()?)).collect()
    }

    /// Changes it under a lock. What it no longer names then leaves the keychain.
    pub fn edit<T>(folder: &Path, change: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let _lock = versioned_file::lock_file(&folder.join("secrets.lock"))?;
        let mut store = Self::open(folder)?;
        let before = store.items();
        let result = change(&mut store)?;
        store.save(&Self::path(folder))?;
        let after = store.items();
        for item in before.iter().filter(|item| !after.contains(item)) {
            keychain::remove(item)?;
        }
        Ok(result)
    }

    /// For a folder that is about to be deleted.
    pub fn forget(folder: &Path) -> Result<()> {
        Self::open(folder)?.items().iter().try_for_each(|item| keychain::remove(item))
    }

    /// A custom secret that is set again keeps its placeholder, which running programs hold.
    pub fn insert(&mut self, name: &str, mut record: Record) -> Record {
        if let Some((new, old)) = record.custom.as_mut().zip(self.secrets.get(name).and_then(|old| old.custom.as_ref()))
        {
            new.placeholder = old.placeholder.clone();
        }
        self.secrets.insert(name.into(), record.clone());
        record
    }
}
