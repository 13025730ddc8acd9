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
use serde::de::Error;
use serde::{Deserialize, Deserializer};
use std::path::PathBuf;

const VERSION: u32 = 1;

/// Each key is the flag of the same name, and applies to new sandboxes.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "version")]
    _version: Option<u32>,
    pub cpus: Option<u32>,
    #[serde(deserialize_with = "size")]
    pub memory: Option<Size>,
    #[serde(deserialize_with = "word")]
    pub backend: Option<Choice>,
    #[serde(deserialize_with = "word")]
    pub auth: Option<Auth>,
    pub rm: bool,
    pub env: Vec<String>,
    #[serde(alias = "env-file")]
    pub env_file: Vec<PathBuf>,
    #[serde(alias = "allow-network", deserialize_with = "rules")]
    pub allow_network: Vec<Target>,
    #[serde(alias = "deny-network", deserialize_with = "rules")]
    pub deny_network: Vec<Target>,
    #[serde(alias = "add-host")]
    pub add_host: Vec<Redirect>,
    pub clone: bool,
    #[serde(alias = "include-changes")]
    pub include_changes: bool,
    #[serde(alias = "no-guard")]
    pub no_guard: bool,
    pub mask: Vec<String>,
    pub unmask: Vec<String>,
    #[serde(alias = "guest-only")]
    pub guest_only: Vec<String>,
    pub share: Vec<String>,
    #[serde(alias = "undo-limit", deserialize_with = "size")]
    pub undo_limit: Option<Size>,
    /// These two add to the lists in `policies/guard.toml`, and have no flag.
    pub hold: Vec<String>,
    pub flag: Vec<String>,
    /// Lets programs in a guest set the clipboard. They can never read it.
    pub clipboard: bool,
    pub registries: Registries,
}

fn word<'de, D: Deserializer<'de>, T: clap::ValueEnum>(input: D) -> Result<Option<T>, D::Error> {
    let known = T::value_variants().iter().filter_map(T::to_possible_value).map(|value| value.get_name().to_owned());
    T::from_str(String::deserialize(input)?.trim(), true)
        .map(Some)
        .map_err(|_| Error::custom(format!("it must be one of {}", Vec::from_iter(known).join(", "))))
}

fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Size>, D::Error> {
    Size::deserialize(input)
        .map(Some)
        .map_err(|_| Error::custom("it must be a number and a unit in quotes, such as \"4g\""))
}

fn rules<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Target>, D::Error> {
    let lists = Vec::<String>::deserialize(input)?;
    lists
        .iter()
        .flat_map(|list| list.split(','))
        .map(|rule| rule.parse().map_err(|error| Error::custom(crate::error::causes(&error))))
        .collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_takes_what_its_flag_takes() {
        let config: Config =
            text::parse_toml("auth = 'KEY'\r\ndeny-network = ['a.test, b.test']\r\nmemory = ' 4G '", "c").unwrap();
        assert_eq!(
            (config.auth, config.deny_network.len(), config.memory),
            (Some(Auth::Key), 2, Some(Size::mib(4096)))
        );
        assert!(
            crate::error::causes(&text::parse_toml::<Config>("memory = 4096", "c").unwrap_err()).contains("\"4g\"")
        );
    }
}
