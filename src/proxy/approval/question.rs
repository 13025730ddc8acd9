//! One entry of the queue: what is wanted, and what the user is shown of the client that wanted it.

use super::{ApprovalRequest, tool_rule};
use percent_encoding::{CONTROLS, utf8_percent_encode};
use sbx_base::time::Timestamp;
use sbx_packages::{LinkGrants, Unlisted};
use sbx_policy::Denial::{NoRule, NoRuleForRequest};
use sbx_policy::{Policy, Request, Target, Verdict};
use serde::{Deserialize, Serialize};
use std::fmt;

const MAX_METHOD: usize = 16;
const MAX_PATH: usize = 200;

/// A refusal that the user has not answered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Waiting {
    #[serde(flatten)]
    pub wanted: ApprovalRequest,
    #[serde(default)]
    pub attempt: Attempt,
    /// A request is being held until the answer.
    #[serde(default)]
    pub is_held: bool,
    pub count: u64,
    pub last_seen: Timestamp,
}

/// What the client did.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attempt {
    /// It closed its connection without a request, or it wants a package or a tool.
    #[default]
    Unknown,
    /// It speaks another protocol than HTTP, or does not trust the CA. Only a tunnel serves it.
    Opaque,
    Http(FirstRequest),
}

/// Its text is printable ASCII, and bounded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FirstRequest {
    pub method: String,
    /// Without the query.
    pub path: String,
    pub is_websocket: bool,
    /// A read-only rule would allow it.
    pub is_reading: bool,
    /// The group that would allow it, such as `@docs`.
    pub group: Option<Target>,
}

fn printable(text: &str, limit: usize) -> String {
    let encoded = utf8_percent_encode(text, CONTROLS).to_string();
    if encoded.len() > limit { format!("{}...", &encoded[..limit]) } else { encoded }
}

impl Attempt {
    pub(crate) fn of(request: &Request) -> Self {
        Self::Http(FirstRequest {
            method: printable(&request.method, MAX_METHOD),
            path: printable(request.target.split('?').next().unwrap_or_default(), MAX_PATH),
            is_websocket: request.is_websocket,
            is_reading: request.is_reading(),
            group: request.group(),
        })
    }

    pub fn request(&self) -> Option<&FirstRequest> {
        if let Self::Http(request) = self { Some(request) } else { None }
    }
}

impl FirstRequest {
    /// Just its method and path. `None` if not all of the path is known.
    pub fn extent(&self) -> Option<super::Extent> {
        let path = sbx_net::RequestPath::new(&self.path).exactly().filter(|_| self.path.len() <= MAX_PATH)?;
        Some(super::Extent::Request(self.method.parse().ok()?, path))
    }
}

impl fmt::Display for FirstRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", if self.is_websocket { "WebSocket" } else { &self.method }, self.path)
    }
}

impl Waiting {
    /// Whether no rule has since settled it, either way.
    pub fn is_open(&self, policy: &Policy) -> bool {
        let wanted = &self.wanted;
        if let Some(name) = &wanted.package {
            return policy.packages.unless_locked(name, None) == Unlisted::Ask
                && policy.packages.denial(name).is_none();
        }
        let Some((method, path)) = &wanted.request else {
            return match policy.decide(&wanted.destination, &LinkGrants::default()) {
                Verdict::Denied(NoRule) => true,
                Verdict::PerRequest => self.attempt == Attempt::Opaque && policy.could_tunnel(&wanted.destination),
                _ => false,
            };
        };
        let request = Request {
            is_websocket: self.attempt.request().is_some_and(|request| request.is_websocket),
            ..Request::new(&wanted.destination, &method.to_string(), &path.to_string())
        };
        if wanted.detail.is_some() {
            return tool_rule(policy, &request).is_none();
        }
        matches!(policy.decide_request(&request, &LinkGrants::default()), Err(NoRule | NoRuleForRequest))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(sbx_testing::seeded(200))]
        #[test]
        fn what_is_shown_of_a_request_is_short_and_printable_and_has_no_query(path in "(?s).{0,300}") {
            let request = Request::new(&"a.test:443".parse().unwrap(), "GET", &format!("/{path}?secret"));
            let shown = Attempt::of(&request).request().unwrap().to_string();
            prop_assert!(shown.len() < 220 && shown.bytes().all(|byte| (b' '..=b'~').contains(&byte) && byte != b'?'));
        }
    }
}
