//! Recognises credentials by their shapes, and by the names of files and environment variables, as `policies/credentials.toml` has them.

pub mod detectors;
mod file;
pub mod redaction;
pub mod variable;

pub use file::{FileKind, MAX_SCANNED};

use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::LazyLock;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lists {
    tokens: Vec<String>,
    text: Vec<String>,
    pub dotenv: Vec<String>,
    pub files: Vec<String>,
    key_files: Vec<String>,
    settings: Vec<String>,
    pub examples: Vec<String>,
    pub fixtures: Vec<String>,
    pub dependencies: Vec<String>,
    secret_words: Vec<String>,
    secret_endings: Vec<String>,
    about_secrets: Vec<String>,
    harmless_values: Vec<String>,
    harmless_words: Vec<String>,
    logins: BTreeMap<String, String>,
}

pub static LISTS: LazyLock<Lists> =
    LazyLock::new(|| toml::from_str(include_str!("credentials.toml")).expect("it is tested"));

impl Lists {
    fn all_tokens(&self) -> impl Iterator<Item = &String> {
        self.tokens.iter().chain(self.logins.values())
    }

    /// The regular expressions for a file's content.
    pub fn shapes(&self) -> impl Iterator<Item = &String> {
        self.all_tokens().chain(&self.text)
    }
}
