//! One rule, as the decision sees it.

use super::{PathGlob, Pattern, Reach, RequestPath};
use crate::error::hinted;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Effect {
    Allow,
    Deny,
}

impl fmt::Display for Effect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Allow { "allow" } else { "deny" })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Method(&'static str);

impl Method {
    const ALL: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];
    pub const DOWNLOAD: [Self; 2] = [Self("GET"), Self("HEAD")];

    pub fn is(self, method: &str) -> bool {
        self.0.eq_ignore_ascii_case(method)
    }
}

impl FromStr for Method {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let known = Self::ALL.map(Self).into_iter().find(|method| method.is(text.trim()));
        known.ok_or_else(|| hinted(format!("`{}` is not a method", text.escape_debug()), Self::ALL.join(", ")))
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

crate::text::serde_as_text!(Method);

#[derive(Clone, Debug, Serialize)]
pub struct Rule {
    pub effect: Effect,
    #[serde(rename = "resource")]
    pub hosts: Pattern,
    /// Empty means any, as for `paths`.
    pub methods: Vec<Method>,
    pub paths: Vec<PathGlob>,
    /// The nearest kind of address that an allowed name may turn out to have.
    #[serde(skip)]
    pub reach: Reach,
    /// Who asked for it, in words for the user.
    pub origin: String,
}

impl Rule {
    /// Whether the proxy must read requests to apply it.
    pub(super) fn is_about_requests(&self) -> bool {
        !self.methods.is_empty() || !self.paths.is_empty()
    }

    pub(super) fn covers(&self, method: &str, path: &RequestPath) -> bool {
        let matches = if self.effect == Effect::Allow { PathGlob::surely_matches } else { PathGlob::may_match };
        (self.methods.is_empty() || self.methods.iter().any(|known| known.is(method)))
            && (self.paths.is_empty() || self.paths.iter().any(|glob| matches(glob, path)))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} ({})", self.effect, self.hosts, self.origin)
    }
}
