//! Agents as data: how each is installed, set up, let out and logged in.

mod template;

pub use template::Values;

use crate::error::hinted;
use crate::policy::{Method, PathGlob, Pattern, Target};
use crate::protocol::{Content, FileEdit};
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

const BUILT_IN: [(&str, &str); 3] = [
    ("claude", include_str!("../../kits/claude.toml")),
    ("codex", include_str!("../../kits/codex.toml")),
    ("shell", include_str!("../../kits/shell.toml")),
];
const INSTRUCTIONS: &str = include_str!("../../kits/instructions.md");

/// Where an agent's credential lives.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Auth {
    /// An API key that stays on the host; the proxy adds it
    Key,
    /// The agent's own login, whose token lives in the guest
    Login,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kit {
    #[serde(skip)]
    pub name: String,
    pub description: String,
    pub command: Vec<String>,
    /// The file from which the agent takes standing instructions.
    instructions: Option<String>,
    pub install: Option<Install>,
    #[serde(default)]
    always: Setup,
    pub auth: Option<Credentials>,
}

/// Runs once, as root, in a guest with no workspace and no secrets.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Install {
    pub network: Vec<Target>,
    pub script: String,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credentials {
    /// A name from `policies/services.toml`.
    pub service: String,
    key: Setup,
    pub login: Login,
}

#[derive(Debug, Deserialize)]
pub struct Login {
    /// Completes "to log in, ...".
    pub how: String,
    /// Host variables that hold a login token. They are handed on, and never stored.
    #[serde(default)]
    pub token_env: Vec<String>,
    #[serde(flatten)]
    setup: Setup,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Setup {
    env: BTreeMap<String, String>,
    files: Vec<File>,
    network: Vec<Endpoint>,
}

#[derive(Debug, Deserialize)]
struct File {
    path: String,
    #[serde(flatten)]
    content: Content,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    pub host: Pattern,
    pub methods: Vec<Method>,
    pub paths: Vec<PathGlob>,
}

impl Kit {
    pub fn names() -> impl Iterator<Item = &'static str> + Clone {
        BUILT_IN.iter().map(|(name, _)| *name)
    }

    pub fn find(name: &str) -> Result<Self> {
        let Some((_, text)) = BUILT_IN.iter().find(|(known, _)| *known == name) else {
            let hint = match crate::text::near_miss(name, Self::names()) {
                Some(meant) => format!("sbx run {meant}"),
                None => format!("one of {}", Self::names().collect::<Vec<_>>().join(", ")),
            };
            return Err(hinted(format!("unknown agent `{name}`"), hint));
        };
        Ok(Self { name: name.into(), ..crate::text::parse_toml(text, format_args!("kits/{name}.toml"))? })
    }

    fn setups(&self, auth: Option<Auth>) -> impl Iterator<Item = &Setup> {
        let chosen = self.auth.as_ref().zip(auth).map(|(credentials, auth)| match auth {
            Auth::Key => &credentials.key,
            Auth::Login => &credentials.login.setup,
        });
        [&self.always].into_iter().chain(chosen)
    }

    pub fn endpoints(&self, auth: Option<Auth>) -> impl Iterator<Item = &Endpoint> {
        self.setups(auth).flat_map(|setup| &setup.network)
    }

    pub fn env(&self, auth: Option<Auth>) -> impl Iterator<Item = (String, String)> {
        self.setups(auth).flat_map(|setup| setup.env.clone())
    }

    pub fn files(&self, auth: Option<Auth>, values: &Values<'_>) -> Vec<FileEdit> {
        let note = self.instructions.iter().map(|path| values.edit(path, &Content::Section(INSTRUCTIONS.into())));
        let files = self.setups(auth).flat_map(|setup| &setup.files);
        files.map(|file| values.edit(&file.path, &file.content)).chain(note).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secret::Service;

    #[test]
    fn every_kit_loads_and_names_a_known_service() {
        for name in Kit::names() {
            if let Some(credentials) = Kit::find(name).unwrap().auth {
                Service::find(&credentials.service).unwrap();
            }
        }
    }

    #[test]
    fn login_hosts_are_open_only_in_login_mode() {
        let kit = Kit::find("claude").unwrap();
        let opens = |auth| kit.endpoints(Some(auth)).any(|endpoint| endpoint.host.to_string().starts_with("platform."));
        assert!(opens(Auth::Login) && !opens(Auth::Key));
    }

    #[test]
    fn a_slip_gets_the_agent_that_was_meant() {
        let report = crate::error::Report::from(&Kit::find("Claud").unwrap_err());
        assert_eq!(report.hint.as_deref(), Some("sbx run claude"));
    }
}
