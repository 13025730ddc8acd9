//! Why a request was not carried, in words that an agent can act on.

use crate::policy::{Denial, Destination, Reach};
use crate::secret::Refusal;
use hyper::StatusCode;

#[derive(Debug)]
pub enum Failure {
    Denied(Denial),
    Credential(Refusal),
    /// The request names another host than the one that was dialled, or is no plain request.
    Irregular(&'static str),
    /// It was allowed, but did not get through.
    Unreachable(String),
}

impl Failure {
    /// For the log, if sbx itself said no.
    pub fn reason(&self) -> Option<String> {
        Some(match self {
            Self::Denied(denial) => denial.to_string(),
            Self::Credential(Refusal::ForeignCredential) => {
                "it carries a credential other than the sandbox's placeholder".into()
            }
            Self::Credential(Refusal::NotEncrypted) => "a key is only sent over HTTPS".into(),
            Self::Credential(Refusal::Echo) => "a key is never sent with TRACE".into(),
            Self::Credential(Refusal::NoKey { service, .. }) => format!("the host has no key for {service}"),
            Self::Irregular(reason) => (*reason).into(),
            Self::Unreachable(_) => return None,
        })
    }

    pub fn response(&self, destination: &Destination, sandbox: Option<&str>) -> (StatusCode, String) {
        if let Self::Unreachable(cause) = self {
            return (StatusCode::BAD_GATEWAY, format!("sbx allows {destination}, but cannot reach it: {cause}\n"));
        }
        let mut text = format!("Blocked by network policy: domain {destination}\n");
        text.extend(self.reason().map(|reason| format!("Reason: {reason}.\n")));
        let remedy = sandbox.and_then(|sandbox| self.remedy(destination, sandbox));
        text.extend(remedy.map(|command| format!("To change that, the user can run this on the host:\n  {command}\n")));
        (StatusCode::FORBIDDEN, text)
    }

    /// Only parsed names and numbers go into it, so it is safe to paste.
    fn remedy(&self, destination: &Destination, sandbox: &str) -> Option<String> {
        let rule = destination.to_string();
        let rule = if rule.contains('[') { format!("'{rule}'") } else { rule };
        let allow = format!("sbx policy allow network {rule} --sandbox {sandbox}");
        match self {
            Self::Denied(Denial::NoRule | Denial::NoRuleForRequest) => Some(allow),
            Self::Denied(Denial::TooNear(_, Reach::Private)) => Some(format!("{allow} --private")),
            Self::Denied(Denial::Rule(_)) => {
                Some(format!("sbx policy ls {sandbox}   # then `sbx policy rm network --resource RULE`"))
            }
            Self::Credential(Refusal::NoKey { service, env }) => {
                Some(format!("sbx secret set {service}   # or export {env}, and run `sbx start {sandbox}`"))
            }
            _ => None,
        }
    }
}
