//! One rule, as the decision sees it.

use crate::{Condition, Handler, Request};
use sbx_base::error::hinted;
use sbx_base::time::Timestamp;
use sbx_net::Method;
use sbx_net::{PathGlob, Pattern, Reach, RequestPath};
use sbx_packages::{PackageGlob, PackageRules};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Allow,
    Deny,
}

impl FromStr for Effect {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let known =
            [Self::Allow, Self::Deny].into_iter().find(|effect| effect.to_string().eq_ignore_ascii_case(text.trim()));
        known.ok_or_else(|| hinted(format!("`{}` is not an effect", text.escape_debug()), "allow or deny"))
    }
}

sbx_base::serde_as_text!(Effect);

impl Effect {
    pub fn on_packages(self, globs: Vec<PackageGlob>) -> PackageRules {
        match self {
            Self::Allow => PackageRules::allowing(globs),
            Self::Deny => PackageRules::denying(globs),
        }
    }
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Allow { "allow" } else { "deny" })
    }
}

/// The part of a response that names further requests, which a rule then allows too, each at its exact URL.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Follows {
    /// A GET of its `Location`.
    Redirect,
    /// The downloads, uploads and verifications of a Git LFS batch.
    LfsActions,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rule {
    pub effect: Effect,
    #[serde(rename = "resource")]
    pub hosts: Pattern,
    /// Empty means any, as for `paths`.
    pub methods: Vec<Method>,
    pub paths: Vec<PathGlob>,
    /// The server is known to ignore the letter case of these paths.
    #[serde(skip)]
    pub any_case: bool,
    /// It allows no WebSocket, over which anything could be sent.
    #[serde(skip)]
    pub is_read_only: bool,
    /// The rule applies only to a request whose body meets it.
    #[serde(serialize_with = "Condition::describe")]
    pub condition: Option<Condition>,
    #[serde(skip)]
    pub follows: Option<Follows>,
    pub expires: Option<Timestamp>,
    pub handler: Option<Handler>,
    /// The nearest kind of address that an allowed name may turn out to have.
    #[serde(skip)]
    pub reach: Reach,
    /// Who asked for it, in words for the user.
    pub origin: String,
}

impl Rule {
    /// The origins of the rules that the user wrote themselves.
    pub const GLOBAL: &str = "global";
    pub const PROJECT: &str = "this project";
    pub const OWN: &str = "this sandbox";

    /// Whether the proxy must read requests to apply it.
    pub(crate) fn is_about_requests(&self) -> bool {
        !self.methods.is_empty() || !self.paths.is_empty() || self.condition.is_some() || self.handler.is_some()
    }

    /// Its condition aside. What could be read two ways is not allowed, but is denied.
    pub fn covers(&self, method: &str, path: &RequestPath) -> bool {
        match self.effect {
            Effect::Deny => self.may_cover(method, path),
            Effect::Allow if self.any_case => self.covers_by(method, |glob| glob.surely_matches(&path.in_lower_case())),
            Effect::Allow => self.covers_by(method, |glob| glob.surely_matches(path)),
        }
    }

    pub(crate) fn covers_request(&self, request: &Request, path: &RequestPath) -> bool {
        self.hosts.matches(&request.destination)
            && !(self.is_read_only && request.is_websocket)
            && self.covers(&request.method, path)
    }

    /// With the methods and paths of an allow too.
    pub fn in_full(&self) -> String {
        let terms = self.methods.iter().map(ToString::to_string).chain(self.paths.iter().map(ToString::to_string));
        let terms = terms
            .chain(self.condition.iter().map(|condition| format!("for {condition}")))
            .chain(self.handler.iter().map(|handler| format!("through {handler}")));
        format!(
            "{} {}{} ({})",
            self.effect,
            self.hosts,
            String::from_iter(terms.map(|term| format!(" {term}"))),
            self.origin
        )
    }

    pub(crate) fn may_cover(&self, method: &str, path: &RequestPath) -> bool {
        self.covers_by(method, |glob| glob.may_match(path))
    }

    fn covers_by(&self, method: &str, matches: impl Fn(&PathGlob) -> bool) -> bool {
        (self.methods.is_empty() || self.methods.iter().any(|known| known.is(method)))
            && (self.paths.is_empty() || self.paths.iter().any(matches))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.effect, self.hosts)?;
        if self.effect == Effect::Deny {
            self.methods.iter().try_for_each(|method| write!(f, " {method}"))?;
            self.paths.iter().try_for_each(|path| write!(f, " {path}"))?;
        }
        write!(f, " ({})", self.origin)
    }
}
