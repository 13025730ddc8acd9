//! Where a secret's value is: stored, behind a command, or in an OAuth login.

use crate::Secret;
use crate::login::Login;
use crate::stored::StoredSecret;
use sbx_base::time::HumanDuration;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    #[serde(rename = "kept")]
    Stored(StoredSecret),
    Command {
        line: String,
        refresh: HumanDuration,
    },
    Oauth(Box<Login>),
}

/// Where a sandbox's proxy gets a secret from.
#[derive(Clone, Debug)]
pub enum Source {
    Missing,
    Value(Secret),
    /// It takes a command, the keychain or the network to get.
    Stored {
        id: String,
        value: Box<Value>,
        name: String,
        folder: PathBuf,
    },
}

impl Value {
    pub(crate) fn stored(&self) -> Option<&StoredSecret> {
        match self {
            Self::Stored(stored) => Some(stored),
            Self::Oauth(login) => Some(&login.tokens),
            Self::Command { .. } => None,
        }
    }

    /// Where it is, in a word.
    pub fn place(&self) -> &'static str {
        self.stored().map_or("command", |stored| if let StoredSecret::File(_) = stored { "file" } else { "keychain" })
    }
}

impl Source {
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Missing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_value_keeps_the_form_that_stores_on_disk_have() {
        let json = r#"{"kept":{"keychain":"item"}}"#;
        let value: Value = serde_json::from_str(json).unwrap();
        assert_eq!(value.place(), "keychain");
        assert_eq!(serde_json::to_string(&value).unwrap(), json);
    }
}
