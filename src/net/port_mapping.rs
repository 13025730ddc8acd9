//! `-p`: a port of the guest's that can be reached from the host, and from no other machine.

use anyhow::{Context, Result};
use sbx_base::error::{Hinted, hinted};
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PortMapping {
    /// With port 0, any that is free.
    pub host: SocketAddr,
    pub guest: u16,
}

impl PortMapping {
    pub fn bind(&self) -> Result<TcpListener> {
        let bound = TcpListener::bind(self.host).with_context(|| format!("cannot listen on {}", self.host));
        bound.hint(format!(
            "another port, or just {} to get a free one; `sbx port unpublish` drops a stored one",
            self.guest
        ))
    }

    /// Whether `self`, as the user typed it, means `other`. With no host port, it means any that leads to its guest port.
    pub fn names(&self, other: &Self) -> bool {
        self == other || (self.host.port() == 0 && self.guest == other.guest)
    }
}

impl FromStr for PortMapping {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |problem: &str| {
            hinted(format!("`{}` {problem}", text.escape_debug()), "[[HOST_IP:]HOST_PORT:]PORT, such as 8080:3000")
        };
        let lower = text.trim().to_ascii_lowercase();
        let (ports, protocol) = lower.split_once('/').unwrap_or((&lower, "tcp"));
        if !["tcp", "tcp4", "tcp6"].contains(&protocol) {
            return Err(invalid("is not TCP, and nothing else can be published"));
        }
        let mut parts = ports.rsplitn(3, ':');
        let guest = parts.next().and_then(|port| port.parse().ok()).filter(|port| *port != 0);
        let port = parts.next().filter(|port| !port.is_empty()).map_or(Some(0), |port| port.parse().ok());
        let address = match parts.next() {
            None | Some("localhost") if protocol == "tcp6" => Some(std::net::Ipv6Addr::LOCALHOST.into()),
            None | Some("localhost") => Some(Ipv4Addr::LOCALHOST.into()),
            Some(address) => address.trim_matches(['[', ']']).parse::<IpAddr>().ok(),
        };
        match (address, port, guest) {
            (Some(address), Some(port), Some(guest)) if address.is_loopback() => {
                Ok(Self { host: (address, port).into(), guest })
            }
            (Some(_), Some(_), Some(_)) => {
                Err(invalid("would open the sandbox to the network, and ports are published on loopback only"))
            }
            _ => Err(invalid("is not a port")),
        }
    }
}

impl fmt::Display for PortMapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.guest)
    }
}

sbx_base::serde_as_text!(PortMapping);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_typed_as_for_docker_but_only_on_loopback() {
        for (typed, meant) in [
            ("3000", "127.0.0.1:0:3000"),
            (" 8080:3000/TCP", "127.0.0.1:8080:3000"),
            ("[::1]:1:2", "[::1]:1:2"),
            ("localhost::2", "127.0.0.1:0:2"),
        ] {
            assert_eq!(typed.parse::<PortMapping>().unwrap().to_string(), meant);
        }
        for typed in ["0.0.0.0:1:2", "[::]:1:2", "192.0.2.1:1:2", "1:2/udp", "0", "70000", "a:b", ""] {
            assert!(typed.parse::<PortMapping>().is_err(), "{typed}");
        }
    }
}
