//! An organisation's policy, in Cedar. It allows nothing: it bounds what the user's own rules can.

mod file;
mod request;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use cedar_policy::{Authorizer, Context, Decision, Entities, PolicySet, Request, Schema, ValidationMode, Validator};
use miette::Diagnostic;
use serde::Serialize;
use serde_json::json;

pub use request::{OrgRequest, SandboxAttributes};

use sbx_base::error::hinted;

/// Cedar's parser and validator recurse.
const MAX_DEPTH: usize = 64;
const STACK: usize = 256 << 20;
const MAX_TEXT: usize = 1 << 20;

/// The default one permits all.
#[derive(Clone, Debug, Default)]
pub struct OrgPolicy(Option<Arc<Parsed>>);

#[derive(Debug)]
struct Parsed {
    policies: PolicySet,
    user: serde_json::Value,
}

#[derive(Serialize)]
pub struct OrgRule {
    pub id: String,
    pub effect: String,
    pub reason: Option<String>,
}

/// A refusal, in words that name its rule.
#[derive(Clone, Debug, PartialEq)]
pub struct OrgDenial(String);

impl fmt::Display for OrgDenial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for OrgDenial {}

fn mistake(text: &str, origin: &str, error: &dyn Diagnostic) -> anyhow::Error {
    let label = error.labels().and_then(|mut labels| labels.next());
    let line =
        label.as_ref().and_then(|label| text.get(..label.offset())).map(|before| before.matches('\n').count() + 1);
    let place = line.map_or(origin.into(), |line| format!("{origin}, line {line}"));
    // For an action, Cedar suggests any one at all.
    let hint = error
        .help()
        .map(|help| help.to_string())
        .filter(|help| !help.contains("Action::"))
        .or(label.and_then(|label| label.label().map(Into::into)));
    hinted(format!("{place}: {error}"), hint.unwrap_or("compare it with `sbx policy org --schema`".into()))
}

fn depth(text: &str) -> usize {
    let step = |depth: &mut usize, c: char| {
        *depth = if "([{".contains(c) { *depth + 1 } else { depth.saturating_sub(usize::from(")]}".contains(c))) };
        Some(*depth)
    };
    text.chars().scan(0, step).max().unwrap_or(0)
}

fn describe(policy: &cedar_policy::Policy) -> OrgRule {
    OrgRule {
        id: policy.annotation("id").map_or(policy.id().to_string(), Into::into),
        effect: policy.effect().to_string(),
        reason: policy.annotation("reason").map(Into::into),
    }
}

impl OrgPolicy {
    pub const SCHEMA: &str = include_str!("../schema.cedarschema");

    /// A rule that does not fit the schema would never apply, so it is an error.
    pub fn parse(text: &str, origin: &str) -> Result<Self> {
        if text.len() > MAX_TEXT || depth(text) > MAX_DEPTH {
            let problem = format!("{origin} is larger than 1 MiB, or has brackets more than {MAX_DEPTH} deep");
            return Err(hinted(problem, "fewer and simpler rules"));
        }
        let check = || {
            let policies: PolicySet = text.parse().map_err(|error| mistake(text, origin, &error))?;
            let checked = Validator::new(Schema::from_cedarschema_str(Self::SCHEMA)?.0)
                .validate(&policies, ValidationMode::Strict);
            match checked.validation_errors().next() {
                Some(error) => Err(mistake(text, origin, error)),
                None if policies.templates().next().is_some() => {
                    Err(hinted(format!("{origin} has a template, which nothing would fill in"), "a rule with no ?slot"))
                }
                None => Ok(policies),
            }
        };
        let checked = std::thread::scope(|scope| {
            std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, check).map(|thread| thread.join())
        });
        let policies = checked?.map_err(|_| anyhow!("{origin} cannot be read"))??;
        let groups = rustix::process::getgroups()?.into_iter().chain([rustix::process::getgid()]);
        let attributes = json!({ "uid": rustix::process::getuid().as_raw(), "groups": Vec::from_iter(groups.map(|group| group.as_raw())) });
        let user = json!({ "uid": { "type": "User", "id": "" }, "attrs": attributes, "parents": [] });
        Ok(Self(Some(Arc::new(Parsed { policies, user }))))
    }

    pub fn is_set(&self) -> bool {
        self.0.is_some()
    }

    pub fn rules(&self) -> Vec<OrgRule> {
        self.0.iter().flat_map(|parsed| parsed.policies.policies()).map(describe).collect()
    }

    /// The request is only made if there is a policy. A rule that cannot be evaluated denies.
    pub fn permits(&self, request: impl FnOnce() -> OrgRequest) -> Result<(), OrgDenial> {
        let Some(Parsed { policies, user }) = self.0.as_deref() else { return Ok(()) };
        let OrgRequest { action, kind, attributes, words } = request();
        let evaluate = || {
            let resource = json!({ "uid": { "type": kind, "id": "" }, "attrs": attributes, "parents": [] });
            let entities = Entities::from_json_value(json!([user, resource]), None)?;
            let [user, action, resource] =
                ["User::\"\"".into(), format!("Action::\"{action}\""), format!("{kind}::\"\"")];
            let cedar_request =
                Request::new(user.parse()?, action.parse()?, resource.parse()?, Context::empty(), None)?;
            let response = Authorizer::new().is_authorized(&cedar_request, policies, &entities);
            if let Some(error) = response.diagnostics().errors().next() {
                return Err(anyhow!("{error}"));
            }
            anyhow::Ok(response)
        };
        let response = evaluate()
            .map_err(|error| OrgDenial(format!("the organisation's policy cannot be worked out: {error}")))?;
        let forbidding = || response.diagnostics().reason().filter_map(|id| policies.policy(id)).map(describe);
        match response.decision() {
            Decision::Allow => Ok(()),
            Decision::Deny => Err(OrgDenial(match forbidding().min_by(|a, b| a.id.cmp(&b.id)) {
                Some(OrgRule { id, reason, .. }) => {
                    let reason = reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
                    format!("the organisation's rule `{id}` forbids it{reason}")
                }
                None => format!("no rule of the organisation's permits sbx to {words}"),
            })),
        }
    }
}
