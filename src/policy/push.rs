//! `--allow-push REPO:GLOB`: some branches of one repository.

use crate::{Condition, Effect, Follows, Rule};
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_net::{Destination, Method, PathGlob};
use std::fmt;
use std::str::FromStr;
use url::Url;

const GITHUB: &str = "github.com";
const GITHUB_API: &str = "api.github.com";

#[derive(Clone, Debug, PartialEq)]
pub struct Push {
    pub server: Destination,
    /// Such as `owner/name`, with no `.git`.
    repository: String,
    branches: String,
}

impl Push {
    pub fn is_on_github(&self) -> bool {
        self.server.host.bare() == GITHUB
    }

    /// `rule` makes one that allows all of a destination.
    pub(crate) fn rules(&self, rule: impl Fn(Destination) -> Rule) -> Vec<Rule> {
        let request = |to: &Destination, method: Method, paths: &[String]| Rule {
            methods: vec![method],
            paths: paths.iter().filter_map(|path| path.parse::<PathGlob>().ok()).collect(),
            any_case: self.is_on_github(),
            ..rule(to.clone())
        };
        let git = |method, file: &str| {
            request(&self.server, method, &["", ".git"].map(|ending| format!("/{}{ending}/{file}", self.repository)))
        };
        let mut rules = vec![
            git(Method::GET, "info/refs"),
            git(Method::POST, "git-upload-pack"),
            git(Method::POST, "git-receive-pack"),
            Rule { follows: Some(Follows::LfsActions), ..git(Method::POST, "info/lfs/objects/batch") },
            git(Method::POST, "info/lfs/locks/verify"),
            // A deny, so that it holds even where another rule allows the whole host.
            Rule {
                effect: Effect::Deny,
                condition: Some(Condition::PushesBeyond(vec![self.branches.clone()])),
                ..git(Method::POST, "git-receive-pack")
            },
        ];
        if let Some(api) = GITHUB_API.parse().ok().filter(|_| self.is_on_github()) {
            rules.push(request(&api, Method::POST, &[format!("/repos/{}/pulls", self.repository)]));
            let condition = Some(Condition::OpensPull(self.repository.clone()));
            rules.push(Rule { condition, ..request(&api, Method::POST, &["/graphql".into()]) });
        }
        rules
    }
}

/// `owner/name`, `host/path`, or a URL as git takes it.
fn locate(repository: &str) -> Option<(Destination, String)> {
    let first = repository.split('/').next()?;
    let url = match repository.split_once("://") {
        Some(("ssh", _)) => {
            Url::parse(repository).ok().and_then(|url| Some(format!("https://{}{}", url.host_str()?, url.path())))?
        }
        Some(_) => repository.into(),
        None if first.contains('@') => format!("https://{}", repository.split_once('@')?.1.replacen(':', "/", 1)),
        None if first.contains(['.', ':']) => format!("https://{repository}"),
        None => format!("https://{GITHUB}/{repository}"),
    };
    let url = Url::parse(&url)
        .ok()
        .filter(|parsed| !url.contains("..") && parsed.query().is_none() && parsed.fragment().is_none())?;
    let server = Destination::of_host_url(&url)?;
    let path = url.path().trim_matches('/').trim_end_matches(".git");
    let is_plain = |part: &str| {
        !part.trim_matches('.').is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.~".contains(c))
    };
    let is_github = server.host.bare() == GITHUB;
    let fits = path.split('/').all(is_plain) && (!is_github || path.split('/').count() == 2);
    fits.then(|| (server, if is_github { path.to_ascii_lowercase() } else { path.into() }))
}

impl FromStr for Push {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parsed = text.trim().rsplit_once(':').and_then(|(repository, branches)| {
            let branches = branches.strip_prefix("refs/heads/").unwrap_or(branches);
            let is_usable = !branches.is_empty()
                && !branches.starts_with("refs/")
                && !branches.contains(|c: char| c.is_whitespace() || c.is_control());
            let (server, repository) = locate(repository).filter(|_| is_usable)?;
            Some(Self { server, repository, branches: branches.into() })
        });
        // The text is not repeated: a URL may have a token in it.
        parsed.ok_or_else(|| {
            hinted(
                "it is not REPOSITORY:BRANCHES",
                "one like 'owner/name:agent/*' or 'git.example.com/team/name:fix-*'",
            )
        })
    }
}

impl fmt::Display for Push {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_usual = self.server.port == 443 && self.server.host.bare().contains('.');
        let server = if is_usual { self.server.host.to_string() } else { self.server.to_string() };
        write!(f, "{server}/{}:{}", self.repository, self.branches)
    }
}

sbx_base::serde_as_text!(Push);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repository_is_named_in_any_of_the_usual_ways() {
        let shown = |text: &str| text.parse::<Push>().map(|push| push.to_string()).ok();
        for text in [
            "O/R",
            "github.com/o/r",
            "https://u:t@github.com/o/r.git/",
            "git@github.com:o/r.git",
            "ssh://git@github.com/o/r",
        ] {
            assert_eq!(shown(&format!("{text}:refs/heads/a/*")).as_deref(), Some("github.com/o/r:a/*"), "{text}");
        }
        assert_eq!(shown("http://127.0.0.1:8000/r.git:a").as_deref(), Some("localhost:8000/r:a"));
        for text in
            ["o/r", "o/r:", "r:a", "o/*:a", "a.test/../r:a", "o/r:refs/tags/v1", "a.test:a", "https://github.com/o/r"]
        {
            assert_eq!(shown(text), None, "{text}");
        }
    }
}
