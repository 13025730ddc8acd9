//! `--add-host`: an address that the user chose for a name.

use crate::Host;
use sbx_base::error::hinted;
use std::fmt;
use std::net::SocketAddr;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq)]
pub struct HostOverride {
    pub host: Host,
    pub to: SocketAddr,
}

impl FromStr for HostOverride {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let invalid = || hinted(format!("`{text}` is not HOST=ADDR:PORT"), "one like api.example.com=127.0.0.1:8443");
        let (host, to) = text.split_once('=').ok_or_else(invalid)?;
        let to = to.trim().strip_prefix("localhost:").map_or(to.trim().into(), |port| format!("127.0.0.1:{port}"));
        Ok(Self { host: host.trim().parse()?, to: to.parse().map_err(|_| invalid())? })
    }
}

impl fmt::Display for HostOverride {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.host, self.to)
    }
}

sbx_base::serde_as_text!(HostOverride);
