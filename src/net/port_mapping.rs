//! `-p`: a port of the guest's that can be reached from the host, and from no other machine.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_host::socket;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::str::FromStr;
use std::{fmt, io};

/// How many free IPv4 ports are tried, to find one that is free for IPv6 too.
const MAX_ATTEMPTS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PortMapping {
    /// With port 0, any that is free.
    pub host: SocketAddr,
    pub guest: u16,
}

impl PortMapping {
    /// Returns the mapping with its real port, and its listeners. Clients take `localhost` for either of its addresses,
    /// so a mapping on 127.0.0.1 listens on ::1 too, unless one of `others` names that address.
    pub fn bind(&self, others: &[Self]) -> io::Result<(Self, Vec<TcpListener>)> {
        let mut attempts = if self.host.port() == 0 { MAX_ATTEMPTS } else { 1 };
        loop {
            let first = socket::listen(self.host)?;
            let bound = Self { host: first.local_addr()?, ..*self };
            let twin = SocketAddr::from((Ipv6Addr::LOCALHOST, bound.host.port()));
            if self.host.ip() != Ipv4Addr::LOCALHOST || others.iter().any(|other| other.host == twin) {
                return Ok((bound, vec![first]));
            }
            attempts -= 1;
            match socket::listen(twin) {
                Ok(second) => return Ok((bound, vec![first, second])),
                // The host has no IPv6.
                Err(error) if error.kind() != io::ErrorKind::AddrInUse => return Ok((bound, vec![first])),
                Err(error) if attempts == 0 => return Err(error),
                Err(_) => {}
            }
        }
    }

    pub fn on_any_port(mut self) -> Self {
        self.host.set_port(0);
        self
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
            None | Some("localhost") if protocol == "tcp6" => Some(Ipv6Addr::LOCALHOST.into()),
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

    #[test]
    fn a_port_listens_on_each_address_of_localhost() {
        let (bound, listeners) = "3000".parse::<PortMapping>().unwrap().bind(&[]).unwrap();
        let mut expected = vec![bound.host];
        if TcpListener::bind("[::1]:0").is_ok() {
            expected.push((Ipv6Addr::LOCALHOST, bound.host.port()).into());
        }
        assert_eq!(Vec::from_iter(listeners.iter().map(|listener| listener.local_addr().unwrap())), expected);
    }

    #[test]
    fn a_port_is_taken_if_another_program_has_its_ipv6_address() {
        // A host with no IPv6 has no such program.
        let Ok(other) = TcpListener::bind("[::1]:0") else { return };
        let host = other.local_addr().unwrap();
        let port: PortMapping = format!("{}:3000", host.port()).parse().unwrap();
        assert_eq!(port.bind(&[]).unwrap_err().kind(), io::ErrorKind::AddrInUse);
        assert_eq!(port.bind(&[PortMapping { host, guest: 4000 }]).unwrap().1.len(), 1);
    }
}
