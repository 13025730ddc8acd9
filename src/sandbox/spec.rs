//! `sandbox.json`: what a sandbox is.

use crate::kit::{Auth, Values};
use crate::proxy::Redirect;
use crate::size::Size;
use crate::stored::Format;
use crate::vm::{Choice, HostMachine};
use crate::workspace::Share;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub agent: String,
    /// RFC 3339.
    pub created: String,
    /// The first is the working folder.
    pub workspaces: Vec<Share>,
    pub cpus: u32,
    pub memory: Size,
    pub backend: Choice,
    /// Absent if the agent needs no credential.
    pub auth: Option<AuthState>,
    pub env: BTreeMap<String, String>,
    pub add_host: Vec<Redirect>,
    /// It goes when it stops.
    pub ephemeral: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct AuthState {
    pub mode: Auth,
    /// The user asked for this mode, so it stays whatever keys come and go.
    pub chosen: bool,
    /// The agent has had a terminal in login mode, so it may hold a login.
    pub may_be_logged_in: bool,
}

impl Format for Spec {
    const VERSION: u32 = 1;
}

impl Spec {
    pub fn auth_mode(&self) -> Option<Auth> {
        self.auth.map(|auth| auth.mode)
    }

    pub fn size(&self) -> HostMachine {
        HostMachine { cpus: self.cpus, memory: self.memory }
    }

    /// Where commands start, as the guest sees it.
    pub fn working_folder(&self) -> &str {
        self.workspaces.first().map_or(crate::protocol::AGENT_HOME, |share| &share.target)
    }

    pub fn values<'a>(&'a self, name: &'a super::Name) -> Values<'a> {
        Values { workspace: self.working_folder(), sandbox: name.as_str() }
    }
}
