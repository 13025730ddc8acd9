//! What a guest was refused for want of a rule, and the user's leave to have it once.

use crate::{Access, Proxy};
use sbx_audit::{Decision, Event, Kind};
use sbx_base::sync::lock;
use sbx_net::{Destination, Method, PathGlob, RequestPath};
use sbx_packages::{DownloadGrants, PackageName, Unlisted};
use sbx_policy::{Effect, Entry, Policy, PolicyFile, Request, Rule, Target, Verdict};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::{Arc, Mutex};

/// A path that is longer is not offered for approval, since nobody would read it.
const MAX_PATH: usize = 512;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ApprovalRequest {
    pub destination: Destination,
    /// Set where other requests to the host are allowed, so that a yes opens no more than this one.
    pub request: Option<(Method, PathGlob)>,
    /// The arguments, if it is the call of an MCP tool.
    pub detail: Option<String>,
    /// Set if it is a package that no lock file has. The destination is then its registry.
    pub package: Option<PackageName>,
}

#[derive(Default)]
pub struct Passes(Mutex<Vec<ApprovalRequest>>);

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
            None => matches!(policy.decide(&self.destination, &DownloadGrants::default()), Verdict::Denied(NoRule)),
            Some((method, path)) => {
                let request = Request::new(&self.destination, &method.to_string(), &path.to_string());
                if self.detail.is_some() {
                    return crate::mcp::ruling(policy, &request).is_none();
                }
                matches!(policy.decide_request(&request, &DownloadGrants::default()), Err(NoRule | NoRuleForRequest))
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

impl Proxy {
    /// The next connection that wants this gets it.
    pub fn allow_once(&self, wanted: ApprovalRequest) {
        lock(&self.passes.0).push(wanted);
    }

    /// Uses up the pass for this, if there is one.
    pub(crate) fn take_pass(&self, wanted: &ApprovalRequest) -> bool {
        let mut passes = lock(&self.passes.0);
        passes.iter().position(|pass| pass == wanted).map(|at| passes.remove(at)).is_some()
    }

    /// Puts it before the user.
    pub(crate) fn ask(&self, wanted: ApprovalRequest) {
        (!self.log.is_waiting(&wanted)).then(|| self.audit.record(wanted.event("ask").decided(Decision::Hold)));
        self.log.queue(wanted);
    }
}

pub fn with_passes(access: Arc<Access>, passes: &[Rule]) -> Arc<Access> {
    if passes.is_empty() {
        return access;
    }
    Arc::new(Access { policy: access.policy.with(passes), ..(*access).clone() })
}
