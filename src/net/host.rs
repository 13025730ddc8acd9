//! The one way to name a host.

use anyhow::Result;
use sbx_base::error::hinted;
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

/// What the guest calls the host. In rules, that is `localhost`.
const HOST_ALIASES: [&str; 2] = ["host.sbx.internal", "host.docker.internal"];

/// A DNS name: lower case, no trailing dot. Policy, injection and dialling all take this
/// type, so they cannot disagree about which host is meant.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HostName(Box<str>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Host {
    Name(HostName),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Destination {
    pub host: Host,
    pub port: u16,
}

impl HostName {
    /// Whether it is `domain`, or below it.
    pub fn is_within(&self, domain: &Self) -> bool {
        self.as_str().strip_suffix(domain.as_str()).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for HostName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers read `2130706433` and `0x7f.1` as addresses.
        let last = name.rsplit('.').next().unwrap_or_default();
        let numeric = last.bytes().all(|byte| byte.is_ascii_digit())
            || last.strip_prefix("0x").is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
        if name.len() > 253 || numeric || !name.split('.').all(is_label) {
            let shown: String = text.chars().take(80).flat_map(char::escape_debug).collect();
            let hint = match url::Host::parse(text) {
                Ok(ascii) if !text.is_ascii() => format!("its ASCII form, {ascii}"),
                _ => "a name such as example.com, or an address".into(),
            };
            return Err(hinted(format!("`{shown}` is not a host name"), hint));
        }
        Ok(Self(name.into()))
    }
}

impl Host {
    pub const GUEST_NAME_FOR_HOST: &str = HOST_ALIASES[0];

    pub fn is_localhost(&self) -> bool {
        matches!(self, Self::Name(name) if name.as_str() == "localhost")
    }

    pub fn is_loopback(&self) -> bool {
        self.is_localhost() || matches!(self, Self::Address(address) if address.is_loopback())
    }

    /// Without the brackets that an IPv6 address needs beside a port.
    pub fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.as_str().into(),
            Self::Address(address) => address.to_string(),
        }
    }
}

impl FromStr for Host {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        if let Ok(address) = bare.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let name: HostName = text.parse()?;
        Ok(Self::Name(if HOST_ALIASES.contains(&name.as_str()) { HostName("localhost".into()) } else { name }))
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            _ => f.write_str(&self.bare()),
        }
    }
}

sbx_base::serde_as_text!(Host);

/// Splits `host:port`. An IPv6 address has a port only if it is in brackets.
pub fn split_port(text: &str) -> Result<(&str, Option<u16>)> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.contains(':') || host.ends_with(']') => match port.parse() {
            Ok(number @ 1..) if !port.starts_with('+') => Ok((host, Some(number))),
            _ => Err(hinted(format!("`{}` is not a port", port.escape_debug()), "a number from 1 to 65535")),
        },
        _ => Ok((text, None)),
    }
}

impl Destination {
    /// `host` or `host:port`.
    pub fn parse(text: &str, default_port: u16) -> Result<Self> {
        let (host, port) = split_port(text)?;
        Ok(Self { host: host.parse()?, port: port.unwrap_or(default_port) })
    }

    /// Where an `http` or `https` URL leads.
    pub fn of_url(url: &url::Url) -> Option<Self> {
        let host = url.host_str().filter(|_| matches!(url.scheme(), "http" | "https"))?;
        Some(Self { host: host.parse().ok()?, port: url.port_or_known_default()? })
    }

    /// The same, as a guest would ask for it: its own loopback is not the host's.
    pub fn of_host_url(url: &url::Url) -> Option<Self> {
        let Self { host, port } = Self::of_url(url)?;
        Some(Self { host: if host.is_loopback() { Host::GUEST_NAME_FOR_HOST.parse().ok()? } else { host }, port })
    }

    /// Whether it is [`Self::of_host_url`] of `url`. Each request is compared with many, so most are not parsed.
    pub fn is_of_host_url(&self, url: &url::Url) -> bool {
        let is_another_name = match (&self.host, url.domain()) {
            (Host::Name(name), Some(domain)) if !self.host.is_localhost() => {
                !domain.trim_end_matches('.').eq_ignore_ascii_case(name.as_str())
            }
            _ => false,
        };
        url.port_or_known_default() == Some(self.port)
            && !is_another_name
            && Self::of_host_url(url).as_ref() == Some(self)
    }
}

impl FromStr for Destination {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text.trim(), 443)
    }
}

sbx_base::serde_as_text!(Destination);

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_host_are_equal() {
        for (a, b) in [
            ("Example.TEST.", "example.test"),
            ("::ffff:10.0.0.1", "10.0.0.1"),
            ("[2001:DB8::1]", "2001:db8:0::1"),
            ("host.docker.internal", "localhost"),
        ] {
            assert_eq!(a.parse::<Host>().unwrap(), b.parse::<Host>().unwrap());
        }
    }

    #[test]
    fn a_url_is_compared_as_if_it_were_parsed() {
        let hosts =
            ["a.test", "A.test.", "a.test..", "b.test", "localhost", "host.docker.internal", "127.0.0.1", "[::1]"];
        let url = |host| ["https://H", "http://H", "http://H:443", "ftp://H:443"].map(|form| form.replace('H', host));
        let urls = Vec::from_iter(hosts.into_iter().flat_map(url).map(|url| url::Url::parse(&url).unwrap()));
        for to in urls.iter().filter_map(Destination::of_url) {
            for url in &urls {
                assert_eq!(to.is_of_host_url(url), Destination::of_host_url(url).as_ref() == Some(&to), "{to} {url}");
            }
        }
    }

    #[test]
    fn what_a_resolver_might_read_differently_is_refused() {
        let names = ["", ".", "a..b", "a.test..", "a\0.b.test", "a\r\n.test", "a%2e.test", "u@a.test", "a b", "é.test"];
        let numbers = ["2130706433", "0x7f.1", "127.1", "0177.0.0.1", "1.2.3.4.", "0x7f000001", "[a.test]"];
        for text in names.into_iter().chain(numbers) {
            assert!(text.parse::<Host>().is_err(), "{text:?}");
        }
    }
}
