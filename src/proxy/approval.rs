//! What a guest was refused for want of a rule, and the user's approvals of it.

use sbx_audit::{Event, Kind};
use sbx_base::sync::lock;
use sbx_net::{Destination, Method, PathGlob, RequestPath};
use sbx_packages::{LinkGrants, PackageName, Unlisted};
use sbx_policy::{Effect, Entry, Policy, PolicyFile, Request, Rule, Target, Verdict};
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

/// Each is good for one connection.
#[derive(Default)]
pub struct OneTimeApprovals(Mutex<Vec<ApprovalRequest>>);

impl ApprovalRequest {
    pub(crate) fn host(destination: &Destination) -> Self {
        Self { destination: destination.clone(), request: None, detail: None, package: None }
    }

    pub(crate) fn request(request: &Request) -> Option<Self> {
        let path = RequestPath::new(&request.target).exactly().filter(|path| path.to_string().len() <= MAX_PATH)?;
        Some(Self { request: Some((request.method.parse().ok()?, path)), ..Self::host(&request.destination) })
    }

    pub fn entry(&self, effect: Effect) -> Entry {
        let (methods, paths) = self.request.clone().into_iter().unzip();
        Entry { methods, paths, ..Entry::new(effect, Target::Pattern(self.destination.clone().into())) }
    }

    /// What makes the answer last.
    pub fn rules(&self, effect: Effect) -> PolicyFile {
        let mut rules = PolicyFile::default();
        match &self.package {
            Some(name) => rules.packages = effect.on_packages(vec![name.into()]),
            None => rules.entries.push(self.entry(effect)),
        }
        rules
    }

    /// For the audit log, which takes no arguments of a tool's.
    pub fn event(&self, action: &'static str) -> Event {
        let wanted = Self { detail: self.detail.as_ref().map(|_| String::new()), ..self.clone() }.to_string();
        Event::new(Kind::Approval, action).with("host", self.destination.host.bare()).with("wanted", wanted.trim_end())
    }

    /// Whether no rule has since settled it, either way.
    pub fn is_open(&self, policy: &Policy) -> bool {
        use sbx_policy::Denial::{NoRule, NoRuleForRequest};
        match &self.request {
            None if let Some(name) = &self.package => {
                policy.packages.unless_locked(name, None) == Unlisted::Ask && policy.packages.denial(name).is_none()
            }
            None => matches!(policy.decide(&self.destination, &LinkGrants::default()), Verdict::Denied(NoRule)),
            Some((method, path)) => {
                let request = Request::new(&self.destination, &method.to_string(), &path.to_string());
                if self.detail.is_some() {
                    return tool_rule(policy, &request).is_none();
                }
                matches!(policy.decide_request(&request, &LinkGrants::default()), Err(NoRule | NoRuleForRequest))
            }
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
    pub fn add(&self, wanted: ApprovalRequest) {
        lock(&self.0).push(wanted);
    }

    /// Uses up the approval of this, if there is one.
    pub fn take(&self, wanted: &ApprovalRequest) -> bool {
        lock(&self.0).extract_if(.., |approved| approved == wanted).next().is_some()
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
        is_for_tool && [Rule::GLOBAL, Rule::OWN].contains(&rule.origin.as_str())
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
