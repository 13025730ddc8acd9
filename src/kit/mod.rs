//! Agents as data: how each is installed, set up, let out and logged in.

mod template;

pub use template::Values;

use crate::error::hinted;
use crate::policy::{Field, Method, PathGlob, Pattern, Target};
use crate::protocol::{Content, FileEdit};
use crate::secret::oauth::Provider;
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
    /// A login from `sbx secret set SERVICE --oauth`, whose tokens stay on the host
    Oauth,
    /// Amazon Bedrock, whose requests are signed on the host
    Bedrock,
}

/// Which of a kit's parts apply.
#[derive(Clone, Copy)]
pub struct Mode {
    pub auth: Option<Auth>,
    pub untrusted: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kit {
    #[serde(skip)]
    pub name: String,
    pub description: String,
    command: Vec<String>,
    /// The fields of a request that make the provider fetch a URL.
    #[serde(default)]
    pub fetching: Vec<Field>,
    /// The file from which the agent takes standing instructions.
    instructions: Option<String>,
    /// Where it keeps logins and conversations, which a template leaves out.
    #[serde(default)]
    pub private: Vec<String>,
    pub install: Option<Install>,
    #[serde(default)]
    always: Setup,
    /// What keeps the agent from taking hooks and MCP servers from the workspace.
    #[serde(default)]
    untrusted: Setup,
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
    /// For a key and for a login alike.
    #[serde(default)]
    direct: Setup,
    key: Setup,
    pub login: Login,
    pub oauth: Option<Oauth>,
    pub bedrock: Option<Cloud>,
}

#[derive(Debug, Deserialize)]
pub struct Oauth {
    pub provider: Provider,
    #[serde(flatten)]
    setup: Setup,
}

/// The same model from another service.
#[derive(Debug, Deserialize)]
pub struct Cloud {
    pub service: String,
    /// The host variable with which a user of the agent asks for it.
    pub when: String,
    #[serde(flatten)]
    setup: Setup,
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
    arguments: Vec<String>,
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
    /// If absent, that of the service, wherever the user has that.
    pub host: Option<Pattern>,
    pub methods: Vec<Method>,
    pub paths: Vec<PathGlob>,
    /// The model answers here.
    #[serde(default)]
    pub model: bool,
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

    /// `None` if it cannot work that way.
    fn setup_for(&self, auth: Auth) -> Option<&Setup> {
        let credentials = self.auth.as_ref()?;
        match auth {
            Auth::Key => Some(&credentials.key),
            Auth::Login => Some(&credentials.login.setup),
            Auth::Oauth => credentials.oauth.as_ref().map(|oauth| &oauth.setup),
            Auth::Bedrock => credentials.bedrock.as_ref().map(|cloud| &cloud.setup),
        }
    }

    pub fn offers(&self, auth: Auth) -> bool {
        self.setup_for(auth).is_some()
    }

    /// The one that its model comes from.
    pub fn service(&self, auth: Option<Auth>) -> Option<&str> {
        let credentials = self.auth.as_ref()?;
        Some(
            credentials
                .bedrock
                .as_ref()
                .filter(|_| auth == Some(Auth::Bedrock))
                .map_or(&credentials.service, |cloud| &cloud.service),
        )
    }

    fn setups(&self, mode: Mode) -> impl Iterator<Item = &Setup> {
        let chosen = mode.auth.and_then(|auth| self.setup_for(auth));
        let direct = self.auth.iter().filter(move |_| matches!(mode.auth, Some(Auth::Key | Auth::Login)));
        [&self.always]
            .into_iter()
            .chain(direct.map(|credentials| &credentials.direct))
            .chain(chosen)
            .chain(mode.untrusted.then_some(&self.untrusted))
    }

    pub fn command(&self, mode: Mode) -> Vec<String> {
        self.command.iter().chain(self.setups(mode).flat_map(|setup| &setup.arguments)).cloned().collect()
    }

    pub fn endpoints(&self, mode: Mode) -> impl Iterator<Item = &Endpoint> {
        self.setups(mode).flat_map(|setup| &setup.network)
    }

    pub fn env(&self, mode: Mode) -> impl Iterator<Item = (String, String)> {
        self.setups(mode).flat_map(|setup| setup.env.clone())
    }

    pub fn files(&self, mode: Mode, values: &Values<'_>) -> Vec<FileEdit> {
        let note = self.instructions.iter().map(|path| values.edit(path, &Content::Section(INSTRUCTIONS.into())));
        let files = self.setups(mode).flat_map(|setup| &setup.files);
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
            let kit = Kit::find(name).unwrap();
            for service in [None, Some(Auth::Bedrock)].into_iter().filter_map(|auth| kit.service(auth)) {
                Service::find(service).unwrap();
            }
        }
    }

    #[test]
    fn login_hosts_are_open_only_in_login_mode() {
        let kit = Kit::find("claude").unwrap();
        let opens = |auth| {
            kit.endpoints(Mode { auth: Some(auth), untrusted: false })
                .flat_map(|endpoint| &endpoint.host)
                .any(|host| host.to_string().starts_with("platform."))
        };
        assert!(opens(Auth::Login) && !opens(Auth::Key));
    }

    #[test]
    fn a_slip_gets_the_agent_that_was_meant() {
        let report = crate::error::Report::from(&Kit::find("Claud").unwrap_err());
        assert_eq!(report.hint.as_deref(), Some("sbx run claude"));
    }
}
