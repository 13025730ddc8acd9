//! The services of `policies/services.toml`.

use super::Secret;
use crate::error::hinted;
use crate::policy::Host;
use anyhow::{Context, Result};
use serde::Deserialize;
use std::collections::BTreeMap;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    #[serde(skip)]
    pub name: String,
    pub env: String,
    pub placeholder: String,
    pub hosts: Vec<Host>,
    pub(super) headers: Vec<String>,
    pub(super) parameters: Vec<String>,
    pub(super) dropped: Vec<String>,
}

impl Service {
    pub fn all() -> Result<Vec<Self>> {
        let named: BTreeMap<String, Self> =
            crate::text::parse_toml(include_str!("../../policies/services.toml"), "policies/services.toml")?;
        Ok(named.into_iter().map(|(name, service)| Self { name, ..service }).collect())
    }

    pub fn find(name: &str) -> Result<Self> {
        let all = Self::all()?;
        all.iter().find(|service| service.name.eq_ignore_ascii_case(name)).cloned().ok_or_else(|| {
            // The name is not repeated: people paste the key itself here.
            let known: Vec<&str> = all.iter().map(|service| service.name.as_str()).collect();
            hinted("there is no such service", format!("one of {}", known.join(", ")))
        })
    }

    /// The key in this process's environment, if there is one.
    pub fn exported_key(&self) -> Result<Option<Secret>> {
        let value = std::env::var_os(&self.env).map(|value| value.to_string_lossy().into_owned());
        let key = value.filter(|value| !value.trim().is_empty()).map(|value| Secret::new(&value));
        key.transpose().with_context(|| format!("cannot use {}", self.env))
    }
}
