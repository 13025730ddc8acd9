//! The URL of a repository on the network, or of a pull request in one.

use anyhow::Result;
use sbx_base::error::hinted;
use serde::{Deserialize, Serialize};
use url::Url;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RepositoryUrl {
    pub url: Url,
    /// Where the server keeps a pull request, such as `refs/pull/7`.
    pub request: Option<String>,
}

/// `user@host:path` is short for an SSH URL.
fn as_url(text: &str) -> Option<Url> {
    let short = || {
        text.split_once(':')
            .filter(|(host, _)| host.contains('@') && !host.contains('/'))
            .and_then(|(host, path)| format!("ssh://{host}/{path}").parse().ok())
    };
    Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https" | "ssh" | "git")).or_else(short)
}

impl RepositoryUrl {
    /// `None` if `text` is no URL, and so may be a path. SSH becomes HTTPS, since a guest has no SSH key.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let Some(mut url) = as_url(text.trim()) else { return Ok(None) };
        if !url.scheme().starts_with("http") {
            url = format!("https://{}{}", url.host_str().unwrap_or_default(), url.path()).parse()?;
        }
        if !url.username().is_empty() || url.password().is_some() {
            return Err(hinted(
                "that URL holds a login, which would end up in the guest",
                "leave it out; or clone it here, and use --clone in that folder",
            ));
        }
        let path = url.path().trim_end_matches('/').to_owned();
        let request = [("/-/merge_requests/", "merge-requests"), ("/pull/", "pull"), ("/pulls/", "pull")]
            .into_iter()
            .find_map(|(marker, kind)| {
                let (repository, rest) = path.rsplit_once(marker)?;
                Some((repository, format!("refs/{kind}/{}", rest.split('/').next()?.parse::<u64>().ok()?)))
            });
        url.set_path(request.as_ref().map_or(&path, |(repository, _)| repository));
        url.set_query(None);
        url.set_fragment(None);
        if url.path().len() < 2 {
            return Err(hinted(format!("{url} names no repository"), "one like https://example.com/owner/project"));
        }
        Ok(Some(Self { url, request: request.map(|(_, request)| request) }))
    }

    pub(super) fn without_login(text: &str) -> Option<String> {
        let mut url = as_url(text)?;
        // That fails only for a URL with no host, which has no password.
        let _ = url.set_password(None);
        if url.scheme() != "ssh" {
            url.set_username("").ok()?;
        }
        url.set_query(None);
        Some(url.into())
    }

    pub fn project(&self) -> &str {
        Some(self.url.path().rsplit('/').next().unwrap_or_default().trim_end_matches(".git"))
            .filter(|name| !name.starts_with('.') && !name.is_empty())
            .unwrap_or("project")
    }
}

impl std::fmt::Display for RepositoryUrl {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", self.url, self.request.as_ref().map(|request| format!(" ({request})")).unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_people_paste_is_understood() {
        let parse = |text| RepositoryUrl::parse(text).unwrap().map(|address| address.to_string());
        assert_eq!(parse("https://a.test/o/r/pull/7/files?w=1#x").unwrap(), "https://a.test/o/r (refs/pull/7)");
        assert_eq!(
            parse("https://a.test/g/o/r/-/merge_requests/8").unwrap(),
            "https://a.test/g/o/r (refs/merge-requests/8)"
        );
        assert_eq!(parse(" git@a.test:o/r.git").unwrap(), "https://a.test/o/r.git");
        assert_eq!([parse("app:/src"), parse("./a@b:ro")], [None, None]);
    }

    #[test]
    fn a_login_in_a_url_never_reaches_the_guest() {
        assert!(RepositoryUrl::parse("https://hush@a.test/r").is_err());
        assert_eq!(RepositoryUrl::without_login("https://me:hush@a.test/r?t=hush").unwrap(), "https://a.test/r");
    }
}
