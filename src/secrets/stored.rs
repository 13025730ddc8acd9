//! A value that sbx stores itself: in the keychain, or else in the store's file.

use crate::Secret;
use anyhow::Result;
use sbx_host::keychain;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredSecret {
    File(Secret),
    /// The name of the item.
    Keychain(String),
}

impl StoredSecret {
    pub(crate) fn read(&self) -> Result<Secret> {
        match self {
            Self::File(secret) => Ok(secret.clone()),
            Self::Keychain(item) => keychain::read(item).map(Secret),
        }
    }
}
