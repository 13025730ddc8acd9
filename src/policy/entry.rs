//! A rule as it is written in a file, and the rules that it stands for.

use crate::groups::{self, Member};
use crate::{Condition, Effect, Handler, Push, Rule, Target};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::time::Timestamp;
use sbx_net::{Destination, Method, PathGlob, Pattern, Reach};
use sbx_packages::{Group, npm_audit, pypi_api};
use serde::{Deserialize, Serialize};
use std::fmt;
use url::Url;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    pub effect: Effect,
    pub network: Target,
    #[serde(default)]
    pub methods: Vec<Method>,
    #[serde(default)]
    pub paths: Vec<PathGlob>,
    /// Only `GET`, `HEAD` and git's fetch, and no WebSocket.
    #[serde(default, alias = "read-only", skip_serializing_if = "std::ops::Not::not")]
    pub read_only: bool,
    /// The name may resolve to a private address.
    #[serde(default)]
    pub private: bool,
    #[serde(default, deserialize_with = "Timestamp::setting")]
    pub expires: Option<Timestamp>,
    pub handler: Option<Handler>,
}

impl Entry {
    pub fn new(effect: Effect, network: Target) -> Self {
        Self {
            effect,
            network,
            methods: Vec::new(),
            paths: Vec::new(),
            read_only: false,
            private: false,
            expires: None,
            handler: None,
        }
    }

    pub fn read_only(hosts: Pattern) -> Self {
        Self { read_only: true, ..Self::new(Effect::Allow, Target::Pattern(hosts)) }
    }

    /// What `--allow-network`, `--allow-push` and `--deny-network` stand for.
    pub fn list(allow: &[Target], push: &[Push], deny: &[Target]) -> Vec<Self> {
        let allowed = allow.iter().cloned().chain(push.iter().cloned().map(Target::Push));
        let allows = allowed.map(|target| Self::new(Effect::Allow, target));
        allows.chain(deny.iter().map(|target| Self::new(Effect::Deny, target.clone()))).collect()
    }

    /// Refuses what would otherwise be silently ignored.
    pub fn check(&self) -> Result<()> {
        let is_narrowed = !self.methods.is_empty() || !self.paths.is_empty();
        let (problem, hint) = match (&self.network, self.effect) {
            (_, Effect::Deny) if self.read_only => ("cannot be denied read-only", "deny some methods instead"),
            (Target::Push(_), _) if self.read_only => ("cannot be read-only", "leave that out"),
            _ if self.read_only && !self.methods.is_empty() => {
                ("cannot both be read-only and have methods", "one of them")
            }
            (Target::Push(_), Effect::Deny) => {
                ("cannot be denied", "allow pushes to other branches only; that denies the rest")
            }
            (Target::Push(_), _) if is_narrowed => ("takes no methods or paths", "leave them out"),
            (Target::Listed(_), Effect::Allow) if is_narrowed => {
                ("has its own methods and paths", "name the host instead")
            }
            (_, Effect::Deny) if self.handler.is_some() => {
                ("cannot be both denied and handled", "allow it, and let the handler refuse")
            }
            _ => return Ok(()),
        };
        Err(hinted(format!("{} {problem}", self.network), hint))
    }

    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(Timestamp::has_passed)
    }

    /// The rules that this stands for, given the URLs of each registry.
    pub fn rules(&self, origin: &str, registries: &dyn Fn(Group) -> Vec<Url>) -> Vec<Rule> {
        let rule = |hosts: Pattern, private: bool| Rule {
            effect: self.effect,
            reach: hosts.written_reach().max(if private { Reach::Private } else { Reach::Public }),
            hosts,
            methods: self.methods.clone(),
            paths: self.paths.clone(),
            any_case: false,
            is_read_only: self.read_only,
            condition: None,
            follows: None,
            expires: self.expires,
            handler: self.handler.clone(),
            origin: if matches!(self.network, Target::Pattern(_)) {
                origin.into()
            } else {
                format!("{origin}, {}", self.network)
            },
        };
        let for_registry = |group: Group, url: &Url| {
            let mut main = rule(Destination::of_host_url(url)?.into(), true);
            let is_default_allow = self.effect == Effect::Allow && self.methods.is_empty();
            let audit = (is_default_allow && self.paths.is_empty() && group == Group::Npm).then(|| Rule {
                methods: vec![Method::POST],
                paths: paths_below(url, &npm_audit::PATHS),
                condition: Some(Condition::NpmAudit),
                ..main.clone()
            });
            if main.paths.is_empty() {
                main.paths.push(PathGlob::below(url.path())?);
                if let Some(api) = pypi_api::root(url).filter(|_| group == Group::Pypi) {
                    main.paths.extend(paths_below(&api, &["*/json", "*/*/json"]));
                }
            }
            if is_default_allow {
                main.methods = Method::DOWNLOAD.into();
            }
            // A rule with no paths would be for all of them.
            Some(std::iter::once(main).chain(audit.filter(|rule| !rule.paths.is_empty())))
        };
        let for_member = |member: &Member, hosts: &Pattern| match self.effect {
            Effect::Deny => rule(hosts.clone().on_any_port(), false),
            Effect::Allow => Rule {
                methods: member.methods.clone(),
                paths: member.paths.clone(),
                condition: member.body.clone(),
                follows: member.follows,
                is_read_only: true,
                ..rule(hosts.clone(), self.private)
            },
        };
        let listed = |name: &str| {
            let members = groups::members(name).iter();
            members.flat_map(|member| member.network.iter().map(|hosts| for_member(member, hosts))).collect::<Vec<_>>()
        };
        match &self.network {
            Target::Pattern(hosts) if self.read_only => reading_rules(rule(hosts.clone(), self.private)),
            Target::Pattern(hosts) => vec![rule(hosts.clone(), self.private)],
            Target::Group(group) => {
                registries(*group).iter().filter_map(|url| for_registry(*group, url)).flatten().collect()
            }
            Target::Listed(name) => listed(name),
            // A company's own git server is as likely to be on a private address as its registry is.
            Target::Push(push) if !push.is_on_github() => push.rules(|to| rule(to.into(), true)),
            Target::Push(push) => [listed("github"), push.rules(|to| rule(to.into(), self.private))].concat(),
        }
    }
}

/// Git fetches with a `POST`. A rule for some paths only has none for that.
fn reading_rules(rule: Rule) -> Vec<Rule> {
    const MAX_REPOSITORY_DEPTH: usize = 5;
    let fetch_path = |depth| format!("{}/git-upload-pack", "/*".repeat(depth)).parse().ok();
    let fetch = rule.paths.is_empty().then(|| Rule {
        methods: vec![Method::POST],
        paths: (1..=MAX_REPOSITORY_DEPTH).filter_map(fetch_path).collect(),
        ..rule.clone()
    });
    std::iter::once(Rule { methods: Method::DOWNLOAD.into(), ..rule }).chain(fetch).collect()
}

fn paths_below(root: &Url, patterns: &[&str]) -> Vec<PathGlob> {
    patterns
        .iter()
        .filter_map(|pattern| format!("/{pattern}").parse::<PathGlob>().ok()?.moved(0, root.path()))
        .collect()
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.effect, self.network)?;
        self.methods.iter().try_for_each(|method| write!(f, " {method}"))?;
        self.paths.iter().try_for_each(|path| write!(f, " {path}"))?;
        f.write_str(if self.read_only { ", read-only" } else { "" })?;
        f.write_str(if self.private { ", on a private address too" } else { "" })?;
        if let Some(handler) = &self.handler {
            write!(f, ", through {handler}")?;
        }
        if let Some(expires) = self.expires {
            write!(f, ", until {expires}")?;
        }
        Ok(())
    }
}
