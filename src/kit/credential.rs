//! A secret that a kit asks for, and where it is to be sent.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_net::Pattern;
use sbx_secrets::{Grant, Scheme, Service};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    /// The name under which the user stores it.
    pub service: String,
    #[serde(default)]
    pub description: String,
    /// The guest's environment variables for its placeholder.
    #[serde(default)]
    pub env: Vec<String>,
    #[serde(default)]
    pub required: bool,
    /// For a built-in service, these come on top of its own hosts.
    #[serde(default)]
    pub inject: Vec<Inject>,
    /// The agent itself asks for it, and not a mixin.
    #[serde(skip)]
    pub is_agents: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Inject {
    pub host: Pattern,
    /// Without one, it is sent only in place of its placeholder.
    pub scheme: Option<Scheme>,
}

impl Credential {
    pub(crate) fn check(&self) -> Result<()> {
        let service = &self.service;
        if !crate::is_name(service) {
            return Err(hinted(
                format!("`{service}` is not a service's name"),
                "lower-case letters, digits and dashes",
            ));
        }
        match self.inject.iter().find(|inject| inject.host.is_boundless()) {
            Some(Inject { host, .. }) => Err(hinted(
                format!("with {host}, the guest could send the key for {service} to a server of its own"),
                "the service's own hosts",
            )),
            None => Ok(()),
        }
    }

    /// Those to which no built-in service of its name would send it.
    pub fn unusual_hosts(&self) -> impl Iterator<Item = &Pattern> {
        let usual = Service::find(&self.service).map_or(&[][..], |service| &service.hosts);
        let is_usual = |host: &Pattern| usual.contains(&host.clone().on_any_port());
        self.inject.iter().map(|inject| &inject.host).filter(move |host| !is_usual(host))
    }

    /// Adds what `all` ask for. A key that merely happens to be exported goes to its service's own hosts alone.
    pub fn widen(all: &[&Self], mut grant: Grant, is_stored: bool) -> Grant {
        for credential in all {
            grant.variables.extend(credential.env.clone());
            let is_allowed = |host: &Pattern| is_stored || !credential.unusual_hosts().any(|unusual| unusual == host);
            for Inject { host, scheme } in credential.inject.iter().filter(|inject| is_allowed(&inject.host)) {
                grant.bind(host.clone(), scheme.clone());
            }
        }
        grant
    }

    /// All that it is sent to.
    pub fn hosts(&self) -> Vec<Pattern> {
        let usual = Service::find(&self.service).map_or(Vec::new(), |service| service.hosts.clone());
        usual.into_iter().chain(self.unusual_hosts().cloned()).collect()
    }
}
