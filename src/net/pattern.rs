//! The hosts and ports that a rule is about.

use crate::address::{Reach, unwrapped};
use crate::host::{Destination, Host, HostName, split_port};
use anyhow::{Context, Result};
use ipnet::IpNet;
use sbx_base::error::{Hinted, hinted};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq)]
pub struct Pattern {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
enum Hosts {
    Any,
    Exact(Host),
    OneBelow(HostName),
    AnyBelow(HostName),
    /// What comes before and after one label.
    Around(HostName, HostName),
    Network(IpNet),
}

impl Pattern {
    pub fn matches(&self, destination: &Destination) -> bool {
        fn below<'a>(name: &'a HostName, parent: &HostName) -> Option<&'a str> {
            name.as_str().strip_suffix(parent.as_str())?.strip_suffix('.')
        }
        self.port.is_none_or(|port| port == destination.port)
            && match (&self.hosts, &destination.host) {
                (Hosts::Any, _) => true,
                (Hosts::Exact(Host::Address(wanted)), Host::Address(address)) => {
                    unwrapped(*wanted) == unwrapped(*address)
                }
                (Hosts::Exact(wanted), host) => wanted == host,
                (Hosts::OneBelow(parent), Host::Name(name)) => {
                    below(name, parent).is_some_and(|rest| !rest.contains('.'))
                }
                (Hosts::AnyBelow(parent), Host::Name(name)) => below(name, parent).is_some(),
                (Hosts::Around(start, parent), Host::Name(name)) => {
                    let label =
                        below(name, parent).and_then(|rest| rest.strip_prefix(start.as_str())?.strip_prefix('.'));
                    label.is_some_and(|label| !label.contains('.'))
                }
                (Hosts::Network(network), Host::Address(address)) => {
                    let mapped =
                        if let IpAddr::V4(narrow) = unwrapped(*address) { Some(narrow.to_ipv6_mapped()) } else { None };
                    // Of IPv6 ranges, only those inside ::ffff:0:0/96 are about IPv4.
                    network.contains(address)
                        || network.contains(&unwrapped(*address))
                        || mapped
                            .is_some_and(|mapped| network.prefix_len() >= 96 && network.contains(&IpAddr::V6(mapped)))
                }
                _ => false,
            }
    }

    /// Such as `api.*.example.com`, which Docker's kits have. It is never stored.
    pub fn with_inner_wildcard(text: &str) -> Option<Self> {
        let (hosts, port) = split_port(text).ok()?;
        let (start, parent) = hosts.split_once(".*.")?;
        Some(Self { hosts: Hosts::Around(start.parse().ok()?, parent.parse().ok()?), port })
    }

    pub fn has_host(&self, host: &Host) -> bool {
        self.matches(&Destination { host: host.clone(), port: self.port.unwrap_or(443) })
    }

    /// Whether it has every name below `domain`, or with none, every name.
    pub fn has_all_below(&self, domain: Option<&HostName>) -> bool {
        self.port.is_none_or(|port| port == 443)
            && match &self.hosts {
                Hosts::Any => true,
                Hosts::AnyBelow(parent) => domain.is_some_and(|domain| domain.is_within(parent)),
                _ => false,
            }
    }

    /// Whether it has `domain` or a name below it, or with none, anything at all.
    pub fn has_some_of(&self, domain: Option<&HostName>) -> bool {
        domain.is_none_or(|domain| match &self.hosts {
            Hosts::Any => true,
            Hosts::Exact(Host::Name(name)) => name.is_within(domain),
            Hosts::OneBelow(parent) | Hosts::AnyBelow(parent) | Hosts::Around(_, parent) => {
                parent.is_within(domain) || domain.is_within(parent)
            }
            Hosts::Exact(Host::Address(_)) | Hosts::Network(_) => false,
        })
    }

    /// Its host and port, if it is about one host.
    pub fn exact(&self) -> Option<(&Host, Option<u16>)> {
        if let Hosts::Exact(host) = &self.hosts { Some((host, self.port)) } else { None }
    }

    /// Whether it is about hosts that have no one owner.
    pub fn is_boundless(&self) -> bool {
        match &self.hosts {
            Hosts::Any => true,
            Hosts::OneBelow(parent) | Hosts::AnyBelow(parent) | Hosts::Around(_, parent) => {
                !parent.as_str().contains('.')
            }
            Hosts::Network(network) => network.prefix_len() == 0,
            _ => false,
        }
    }

    /// Whether it spells out the host itself, so that what is sent there never crosses a network.
    pub fn is_loopback(&self) -> bool {
        matches!(&self.hosts, Hosts::Exact(host) if host.is_loopback())
    }

    pub fn on_any_port(self) -> Self {
        Self { port: None, ..self }
    }

    /// How near an address the user has asked for just by writing this.
    pub fn written_reach(&self) -> Reach {
        match &self.hosts {
            // An address may be one of the host's own, which no range can tell.
            Hosts::Exact(host) if host.is_localhost() || matches!(host, Host::Address(_)) => Reach::Local,
            Hosts::Network(network) => Reach::of_network(*network),
            _ => Reach::Public,
        }
    }
}

impl From<Destination> for Pattern {
    fn from(destination: Destination) -> Self {
        Self { hosts: Hosts::Exact(destination.host), port: Some(destination.port) }
    }
}

impl FromStr for Pattern {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(destination) = url::Url::parse(text).ok().as_ref().and_then(Destination::of_url) {
            return Err(hinted("it is a URL, and a rule names a host", destination));
        }
        let (hosts, port) = split_port(text)?;
        let unbracketed = hosts.trim_start_matches('[').trim_end_matches(']');
        let hosts = if hosts == "**" {
            Hosts::Any
        } else if let Some(parent) = hosts.strip_prefix("**.") {
            Hosts::AnyBelow(parent.parse()?)
        } else if let Some(parent) = hosts.strip_prefix("*.") {
            Hosts::OneBelow(parent.parse()?)
        } else if hosts.contains('*') {
            return Err(hinted(
                "a wildcard must be the whole first label",
                "*.example.com, **.example.com, or ** for any host",
            ));
        } else if hosts.contains('/') {
            let network = unbracketed.parse::<IpNet>().context("it is neither a host nor an address range");
            Hosts::Network(network.hint("a host with no path, or a range such as 10.0.0.0/8")?.trunc())
        } else {
            Hosts::Exact(hosts.parse()?)
        };
        Ok(Self { hosts, port })
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => write!(f, "**"),
            Hosts::Exact(host) => write!(f, "{host}"),
            Hosts::OneBelow(parent) => write!(f, "*.{}", parent.as_str()),
            Hosts::AnyBelow(parent) => write!(f, "**.{}", parent.as_str()),
            Hosts::Around(start, parent) => write!(f, "{}.*.{}", start.as_str(), parent.as_str()),
            Hosts::Network(IpNet::V6(network)) if self.port.is_some() => write!(f, "[{network}]"),
            Hosts::Network(network) => write!(f, "{network}"),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

sbx_base::serde_as_text!(Pattern);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_matches_its_hosts_and_not_their_neighbours() {
        for (rule, yes, no) in [
            ("a.test", "a.test:1 A.TEST.:2", "b.a.test:1 ba.test:1"),
            ("a.test:80", "a.test:80", "a.test:443"),
            ("*.a.test", "b.a.test:1", "a.test:1 c.b.a.test:1 bada.test:1"),
            ("**.a.test", "b.a.test:1 c.b.a.test:1", "a.test:1 bada.test:1"),
            ("10.0.0.0/8:22", "10.1.2.3:22 [::ffff:10.0.0.1]:22 [64:ff9b::a00:1]:22", "11.0.0.1:22 10.1.2.3:23"),
            ("2001:db8::/32", "[2001:db8::1]:1", "[2001:db9::1]:1"),
            ("[2001:db8::1]:443", "[2001:db8::1]:443", "[2001:db8::1]:80"),
            ("localhost:8", "host.sbx.internal:8 host.docker.internal:8", "host.sbx.internal:9"),
        ] {
            let matches = |text| rule.parse::<Pattern>().unwrap().matches(&Destination::parse(text, 0).unwrap());
            assert!(yes.split(' ').all(matches) && !no.split(' ').any(matches), "{rule}");
        }
    }

    #[test]
    fn an_inner_wildcard_is_one_label() {
        let pattern = Pattern::with_inner_wildcard("a.*.b.test").unwrap();
        let matches = |host: &str| pattern.has_host(&host.parse().unwrap());
        assert_eq!(["a.x.b.test", "a.b.test", "a.x.y.b.test", "aa.x.b.test"].map(matches), [true, false, false, false]);
    }

    #[test]
    fn a_whole_top_level_domain_has_no_owner() {
        assert_eq!(["**.com", "*.a.com"].map(|text| text.parse::<Pattern>().unwrap().is_boundless()), [true, false]);
    }
}
