//! The decision. Deny wins, and no rule means no.

use super::{Destination, Effect, Host, Links, Method, Reach, RequestPath, Rule};
use std::fmt;
use std::net::IpAddr;

#[derive(Debug, Default)]
pub struct Policy {
    pub rules: Vec<Rule>,
}

/// Proof that policy allowed a destination. Only [`Policy`] makes one, and the dialler takes nothing else.
#[derive(Debug)]
pub struct Permit {
    destination: Destination,
    reach: Reach,
    rule: String,
}

#[derive(Debug)]
pub enum Verdict {
    /// Anything may be sent.
    Allowed(Permit),
    /// It depends on each request, so the connection must be opened.
    PerRequest,
    Denied(Denial),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Denial {
    NoRule,
    /// Some requests to this host are allowed, but not this one.
    NoRuleForRequest,
    Rule(String),
    TooNear(IpAddr, Reach),
}

impl Permit {
    pub fn destination(&self) -> &Destination {
        &self.destination
    }

    pub fn rule(&self) -> &str {
        &self.rule
    }
}

impl Policy {
    fn about<'a>(&'a self, destination: &'a Destination, effect: Effect) -> impl Iterator<Item = &'a Rule> {
        self.rules.iter().filter(move |rule| rule.effect == effect && rule.hosts.matches(destination))
    }

    /// Decides on a connection, before its name is looked up.
    pub fn decide(&self, destination: &Destination, links: &Links) -> Verdict {
        if let Some(rule) = self.about(destination, Effect::Deny).find(|rule| !rule.is_about_requests()) {
            return Verdict::Denied(Denial::Rule(rule.to_string()));
        }
        let allows: Vec<&Rule> = self.about(destination, Effect::Allow).collect();
        let whole = allows.iter().filter(|rule| !rule.is_about_requests()).max_by_key(|rule| rule.reach);
        // A narrower rule may reach an address that the wide one does not.
        let is_enough = |whole: &&&Rule| allows.iter().all(|rule| rule.reach <= whole.reach);
        match whole.filter(is_enough) {
            Some(rule) if self.about(destination, Effect::Deny).next().is_none() && !links.lead_to(destination) => {
                self.permit(destination, rule.reach, rule.to_string()).map_or_else(Verdict::Denied, Verdict::Allowed)
            }
            _ if allows.is_empty() && !links.lead_to(destination) => Verdict::Denied(Denial::NoRule),
            _ => Verdict::PerRequest,
        }
    }

    /// Decides on one request. `target` is its path and query, as sent.
    pub fn decide_request(
        &self,
        destination: &Destination,
        method: &str,
        target: &str,
        links: &Links,
    ) -> Result<Permit, Denial> {
        let path = RequestPath::new(target.split_once('?').map_or(target, |(path, _)| path));
        if let Some(rule) = self.about(destination, Effect::Deny).find(|rule| rule.covers(method, &path)) {
            return Err(Denial::Rule(rule.to_string()));
        }
        let rules = self.about(destination, Effect::Allow).filter(|rule| rule.covers(method, &path));
        let is_download = Method::DOWNLOAD.iter().any(|download| download.is(method));
        let link = links.cover(destination, target, &path).filter(|_| is_download);
        match (rules.max_by_key(|rule| rule.reach), link) {
            (Some(rule), _) => {
                self.permit(destination, rule.reach.max(link.unwrap_or(Reach::Public)), rule.to_string())
            }
            (None, Some(reach)) => self.permit(destination, reach, "a download that a registry linked to".into()),
            (None, None) if self.about(destination, Effect::Allow).next().is_some() => Err(Denial::NoRuleForRequest),
            (None, None) => Err(Denial::NoRule),
        }
    }

    fn permit(&self, destination: &Destination, reach: Reach, rule: String) -> Result<Permit, Denial> {
        let permit = Permit { destination: destination.clone(), reach, rule };
        match destination.host {
            Host::Address(address) => self.check_address(&permit, address, false)?,
            ref host if host.is_localhost() && reach < Reach::Local => return Err(Denial::NoRule),
            Host::Name(_) => {}
        }
        Ok(permit)
    }

    /// Decides on the address that a permitted name turned out to have.
    pub fn check_address(&self, permit: &Permit, address: IpAddr, is_this_computer: bool) -> Result<(), Denial> {
        let resolved = Destination { host: Host::Address(address.to_canonical()), port: permit.destination.port };
        if let Some(rule) = self.about(&resolved, Effect::Deny).find(|rule| !rule.is_about_requests()) {
            return Err(Denial::Rule(rule.to_string()));
        }
        let needed = if is_this_computer { Reach::Local } else { Reach::of(address) };
        if needed > permit.reach { Err(Denial::TooNear(address, needed)) } else { Ok(()) }
    }
}

impl fmt::Display for Denial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRule => write!(f, "no rule allows it"),
            Self::NoRuleForRequest => write!(f, "no rule allows this method and path"),
            Self::Rule(rule) => write!(f, "the rule `{rule}` forbids it"),
            Self::TooNear(address, Reach::Local) => write!(f, "{address} is the host computer or on its link"),
            Self::TooNear(address, _) => write!(f, "{address} is a private address"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Entry;
    use proptest::prelude::*;

    /// `"+a.test GET /x"` allows, `"-a.test"` denies.
    fn policy(lines: &[impl AsRef<str>]) -> Policy {
        let rule = |line: &str| {
            let mut words = line[1..].split(' ');
            let effect = if line.starts_with('+') { Effect::Allow } else { Effect::Deny };
            let mut entry = Entry::new(effect, words.next().unwrap().parse().unwrap());
            entry.methods.extend(words.next().map(|method| method.parse::<Method>().unwrap()));
            entry.paths.extend(words.next().map(|path| path.parse().unwrap()));
            entry.rules("test", &|_| vec![])
        };
        Policy { rules: lines.iter().flat_map(|line| rule(line.as_ref())).collect() }
    }

    fn to(text: &str) -> Destination {
        Destination::parse(text, 443).unwrap()
    }

    fn request(policy: &Policy, method: &str, host: &str, target: &str) -> Result<Permit, Denial> {
        policy.decide_request(&to(host), method, target, &Links::default())
    }

    #[test]
    fn an_empty_policy_allows_nothing() {
        assert!(matches!(Policy::default().decide(&to("a.test"), &Links::default()), Verdict::Denied(Denial::NoRule)));
    }

    #[test]
    fn a_rule_about_requests_opens_the_connection() {
        for rules in [&["+a.test GET /x/**"][..], &["+a.test", "-a.test POST"]] {
            let policy = policy(rules);
            assert!(matches!(policy.decide(&to("a.test"), &Links::default()), Verdict::PerRequest));
            assert!(request(&policy, "GET", "a.test", "/x/1?q=/../").is_ok());
            assert!(request(&policy, "POST", "a.test", "/x/1").is_err());
        }
    }

    #[test]
    fn near_addresses_need_to_be_written() {
        let open = policy(&["+**", "+0.0.0.0/0", "-192.0.2.0/24"]);
        for host in ["127.0.0.1", "169.254.169.254", "10.0.0.1", "host.sbx.internal", "[::ffff:10.0.0.1]"] {
            assert!(request(&open, "GET", host, "/").is_err(), "{host}");
            assert!(request(&policy(&[format!("+{host}")]), "GET", host, "/").is_ok(), "{host}");
        }
        let permit = request(&open, "GET", "a.test", "/").unwrap();
        let resolves_to = |address: &str, own| open.check_address(&permit, address.parse().unwrap(), own).is_ok();
        assert!(resolves_to("198.51.100.1", false));
        assert!(
            !resolves_to("198.51.100.1", true) && !resolves_to("10.0.0.1", false) && !resolves_to("192.0.2.1", false)
        );
    }

    #[test]
    fn a_link_grants_one_download_and_yields_to_a_deny() {
        let mut links = Links::default();
        links.grant(&"https://files.test/a+1.whl#sha256=0".parse().unwrap(), Reach::Public);
        let allowed =
            |policy: &Policy, method, target| policy.decide_request(&to("files.test"), method, target, &links).is_ok();
        let none = Policy::default();
        assert!(allowed(&none, "GET", "/a%2B1.whl") && allowed(&none, "HEAD", "/a+1.whl.metadata"));
        assert!(
            !allowed(&none, "PUT", "/a+1.whl")
                && !allowed(&none, "GET", "/a+1.whl?x")
                && !allowed(&none, "GET", "/b.whl")
        );
        assert!(!allowed(&policy(&["-files.test"]), "GET", "/a+1.whl"));
    }

    const RULE: &str =
        r"(\*\*|(\*\.|\*\*\.)?[ab]\.test|10\.0\.0\.0/8|10\.0\.0\.1)(:443|:80)?( (GET|POST)( /x| /x/\*\*| /\*)?)?";

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]
        #[test]
        fn a_deny_never_allows_more_and_a_tunnel_hides_no_denial(
            mut rules in prop::collection::vec(proptest::string::string_regex(&format!("[++-]{RULE}")).unwrap(), 0..5),
            deny in RULE,
            host in r"(([ab]\.){1,3}test|10\.0\.0\.[12]):(443|80)",
            method in "GET|POST",
            target in r"(/x|/y|/\.\.|/){1,3}",
        ) {
            let before = request(&policy(&rules), &method, &host, &target).is_ok();
            match policy(&rules).decide(&to(&host), &Links::default()) {
                Verdict::Allowed(_) => prop_assert!(before),
                Verdict::Denied(_) => prop_assert!(!before),
                Verdict::PerRequest => {}
            }
            rules.push(format!("-{deny}"));
            prop_assert!(before || request(&policy(&rules), &method, &host, &target).is_err());
        }
    }
}
