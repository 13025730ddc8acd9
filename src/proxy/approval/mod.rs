//! What a guest was refused for want of a rule, and the user's approvals of it.

mod askers;
mod question;
mod queue;

pub use question::{Attempt, FirstRequest, Waiting};
pub use queue::{Answered, Asker, Queue};
pub(crate) use queue::{Outcome, Wait};

use sbx_audit::{Event, Kind};
use sbx_base::sync::lock;
use sbx_net::{Destination, Method, PathGlob, RequestPath};
use sbx_packages::PackageName;
use sbx_policy::{Effect, Entry, Policy, PolicyFile, Request, Rule, Target};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::Mutex;

/// A path that is longer is not offered for approval, since nobody would read it.
const MAX_PATH: usize = 512;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ApprovalRequest {
    pub destination: Destination,
    /// Set where other requests to the host are allowed, so that an approval allows no more than this one.
    pub request: Option<(Method, PathGlob)>,
    /// The arguments, if it is the call of an MCP tool.
    pub detail: Option<String>,
    /// Set if it is a package that no lock file has. The destination is then its registry.
    pub package: Option<PackageName>,
}

/// How much a yes allows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Extent {
    /// The whole host; or just the request, package or tool, if that is what was asked.
    #[default]
    AsAsked,
    ReadOnly,
    Group(Target),
    /// One method and path of the host.
    Request(Method, PathGlob),
}

/// Each is good for one connection.
#[derive(Default)]
pub struct OneTimeApprovals(Mutex<Vec<(ApprovalRequest, Extent)>>);

impl ApprovalRequest {
    pub(crate) fn host(destination: &Destination) -> Self {
        Self { destination: destination.clone(), request: None, detail: None, package: None }
    }

    pub(crate) fn request(request: &Request) -> Option<Self> {
        let path = RequestPath::new(&request.target).exactly().filter(|path| path.to_string().len() <= MAX_PATH)?;
        Some(Self { request: Some((request.method.parse().ok()?, path)), ..Self::host(&request.destination) })
    }

    /// Whether it is about a host as a whole, rather than one request, package or tool.
    pub fn is_for_host(&self) -> bool {
        self.request.is_none() && self.package.is_none()
    }

    pub fn entry(&self, effect: Effect, extent: &Extent) -> Entry {
        let hosts = self.destination.clone().into();
        match extent {
            Extent::Group(group) => Entry::new(effect, group.clone()),
            Extent::Request(method, path) => Entry {
                methods: vec![*method],
                paths: vec![path.clone()],
                ..Entry::new(effect, Target::Pattern(hosts))
            },
            Extent::ReadOnly if self.is_for_host() => Entry::read_only(hosts),
            Extent::ReadOnly | Extent::AsAsked => {
                let (methods, paths) = self.request.clone().into_iter().unzip();
                Entry { methods, paths, ..Entry::new(effect, Target::Pattern(hosts)) }
            }
        }
    }

    /// What makes the answer last.
    pub fn rules(&self, effect: Effect, extent: &Extent) -> PolicyFile {
        let mut rules = PolicyFile::default();
        match &self.package {
            Some(name) => rules.packages = effect.on_packages(vec![name.into()]),
            None => rules.entries.push(self.entry(effect, extent)),
        }
        rules
    }

    /// For the audit log, which takes no arguments of a tool's.
    pub fn event(&self, action: &'static str) -> Event {
        let wanted = Self { detail: self.detail.as_ref().map(|_| String::new()), ..self.clone() }.to_string();
        Event::new(Kind::Approval, action).with("host", self.destination.host.bare()).with("wanted", wanted.trim_end())
    }

    /// The name under which the network log has its refusals.
    pub fn subject(&self) -> String {
        match (&self.package, &self.request) {
            (Some(name), _) => name.to_string(),
            (None, Some((_, path))) if self.detail.is_some() => {
                sbx_mcp::secret_name(path.to_string().split('/').nth(1).unwrap_or_default())
            }
            _ => self.destination.host.bare(),
        }
    }
}

impl fmt::Display for ApprovalRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.request {
            Some((_, path)) if let Some(detail) = &self.detail => {
                write!(f, "the tool {} {detail}", path.to_string().trim_start_matches('/'))
            }
            Some((method, path)) => write!(f, "{method} {}{path}", self.destination),
            None if let Some(name) = &self.package => write!(f, "the package {name}"),
            None => self.destination.fmt(f),
        }
    }
}

impl OneTimeApprovals {
    pub fn add(&self, wanted: ApprovalRequest, extent: Extent) {
        lock(&self.0).push((wanted, extent));
    }

    /// Uses up the approval of this, if there is one.
    pub fn take(&self, wanted: &ApprovalRequest) -> Option<Extent> {
        lock(&self.0).extract_if(.., |(approved, _)| approved == wanted).next().map(|(_, extent)| extent)
    }
}

/// The user's lasting answer is a rule for `/SERVER/TOOL` at the gateway. A wider allow, or a kit's, is none.
pub fn tool_rule(policy: &Policy, request: &Request) -> Option<Effect> {
    let path = RequestPath::new(&request.target);
    let about =
        policy.rules().iter().filter(|rule| rule.hosts.matches(&request.destination) && rule.condition.is_none());
    let covering = Vec::from_iter(about.filter(|rule| rule.covers(&request.method, &path)));
    if covering.iter().any(|rule| rule.effect == Effect::Deny) {
        return Some(Effect::Deny);
    }
    let is_answer = |rule: &&Rule| {
        let is_for_tool = rule.hosts.exact().is_some() && path.exactly().is_some_and(|it| rule.paths.contains(&it));
        is_for_tool && [Rule::GLOBAL, Rule::PROJECT, Rule::OWN].contains(&rule.origin.as_str())
    };
    covering.iter().any(is_answer).then_some(Effect::Allow)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_users_rule_for_that_tool_answers_yes() {
        let request = Request::new(&"mcp.sbx.internal:80".parse().unwrap(), "POST", "/notes/send");
        let by = |origin, effect, hosts: &str, paths: &[&str]| {
            let paths = paths.iter().map(|path| path.parse().unwrap()).collect();
            let entry = Entry { paths, ..Entry::new(effect, hosts.parse().unwrap()) };
            tool_rule(&Policy::new(entry.rules(origin, &|_| Vec::new())), &request)
        };
        let of = |effect, hosts: &str, paths: &[&str]| by(Rule::OWN, effect, hosts, paths);
        assert_eq!(by("the kit a", Effect::Allow, "mcp.sbx.internal:80", &["/notes/send"]), None);
        assert_eq!(of(Effect::Allow, "mcp.sbx.internal:80", &["/notes/send"]), Some(Effect::Allow));
        assert_eq!(of(Effect::Allow, "mcp.sbx.internal:80", &["/notes/other", "/**"]), None);
        assert_eq!([of(Effect::Allow, "mcp.sbx.internal", &[]), of(Effect::Allow, "**", &["/**"])], [None; 2]);
        assert_eq!(of(Effect::Deny, "**", &[]), Some(Effect::Deny));
    }
}
