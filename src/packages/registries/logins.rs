//! Finds a registry's login where the host's own clients keep it.

use super::clients::HostClients;
use super::read;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::percent_decode_str;
use url::{Position, Url};

fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// The words of a `.netrc`, in which one may be quoted.
fn words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    for line in text.lines().filter(|line| !line.trim_start().starts_with('#')) {
        let mut rest = line.chars().peekable();
        while let Some(first) = rest.find(|c| !c.is_whitespace()) {
            let mut word = String::from_iter(Some(first).filter(|c| *c != '"'));
            while let Some(c) = rest.next().filter(|c| if first == '"' { *c != '"' } else { !c.is_whitespace() }) {
                word.extend(if c == '\\' && first == '"' { rest.next() } else { Some(c) });
            }
            words.push(word);
        }
    }
    words
}

/// Its `default` entry is left out: that is for any host at all.
fn in_netrc(text: &str, url: &Url) -> Option<String> {
    let mut words = words(text).into_iter();
    let mut is_ours = false;
    let mut user = String::new();
    let mut password = None;
    let names = [url.host_str()?, &url[Position::BeforeHost..Position::AfterPort]];
    while let Some(word) = words.next() {
        match word.to_ascii_lowercase().as_str() {
            "machine" | "default" if password.is_some() => break,
            "machine" => {
                is_ours = words.next().is_some_and(|name| names.iter().any(|known| known.eq_ignore_ascii_case(&name)))
            }
            "default" => is_ours = false,
            "login" | "user" => user = words.next().filter(|_| is_ours).unwrap_or_default(),
            "password" => password = words.next().filter(|_| is_ours),
            _ => {}
        }
    }
    Some(basic(&user, &password?))
}

impl HostClients<'_> {
    /// A whole `Authorization`. `url` is as the user wrote it.
    pub fn login(&self, url: &Url) -> Option<String> {
        let plain = |text| percent_decode_str(text).decode_utf8_lossy();
        let own = url.password().map(|password| basic(&plain(url.username()), &plain(password)));
        let netrc = || in_netrc(&read(self.variable("NETRC").map(Into::into).or(self.in_home(".netrc"))?)?, url);
        let maven = || {
            let (user, password) = self.maven_mirror().filter(|mirror| mirror.url == *url)?.login?;
            Some(basic(&user, &password))
        };
        let bundler = || {
            let login = self.bundler_login(url)?;
            let (user, password) = login.split_once(':').unwrap_or((&login, ""));
            let plain = |text| percent_decode_str(text).decode_utf8_lossy();
            Some(basic(&plain(user), &plain(password)))
        };
        // A token may stand alone, in the user's place.
        let token = || (!url.username().is_empty()).then(|| basic(&plain(url.username()), ""));
        own.or_else(|| self.in_npmrc(url))
            .or_else(|| self.for_uv(url))
            .or_else(maven)
            .or_else(bundler)
            .or_else(netrc)
            .or_else(token)
    }

    /// npm keeps a login under the registry's URL, or under a start of it.
    fn in_npmrc(&self, url: &Url) -> Option<String> {
        let settings = self.npm_settings();
        let place = url[Position::BeforeHost..Position::AfterPath].trim_end_matches('/');
        std::iter::successors(Some(place), |place| place.rsplit_once('/').map(|(start, _)| start)).find_map(|place| {
            let get = |key: &str| {
                ["/", ""]
                    .iter()
                    .find_map(|slash| settings.get(&format!("//{place}{slash}:{key}")))
                    .filter(|value| !value.is_empty())
            };
            let pair = || {
                Some(basic(get("username")?, str::from_utf8(&BASE64_STANDARD.decode(get("_password")?).ok()?).ok()?))
            };
            get("_authToken")
                .map(|token| format!("Bearer {token}"))
                .or_else(|| get("_auth").map(|encoded| format!("Basic {encoded}")))
                .or_else(pair)
        })
    }

    fn for_uv(&self, url: &Url) -> Option<String> {
        let name = self.uv_indexes().into_iter().filter(|index| index.url == *url).find_map(|index| index.name)?;
        let name = name.to_ascii_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        let variable = |part: &str| self.variable(&format!("UV_INDEX_{name}_{part}"));
        Some(basic(&variable("USERNAME").unwrap_or(url.username().into()), &variable("PASSWORD")?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_found_for_its_own_registry_only() {
        let folder = tempfile::tempdir().unwrap();
        for (path, content) in [
            (
                ".netrc",
                "\u{feff}# machine old.test login x password y\r\nmachine other.test login machine password default\r\n\r\nmachine N.test\r\n  login u\r\n  password \"a \\\"b\"\r\ndefault login d password d",
            ),
            (
                ".npmrc",
                "//npm.test/team/:_authToken=${TOKEN}\r\n //pair.test/:username = u\r\n//pair.test/:_password=\"cA==\"\r\n; //old.test/:_auth=x",
            ),
            (".config/uv/uv.toml", "[[index]]\nname = 'my-index'\nurl = 'https://uv.test/simple'"),
        ] {
            std::fs::create_dir_all(folder.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(folder.path().join(path), content).unwrap();
        }
        let variable = |name: &str| ["TOKEN", "UV_INDEX_MY_INDEX_PASSWORD"].contains(&name).then(|| "t".to_owned());
        let host = HostClients { variable: &variable, root: folder.path().into(), home: Some(folder.path().into()) };
        for (url, login) in [
            ("https://me:p%40ss@n.test/", Some(basic("me", "p@ss"))),
            ("https://n.test:8443/simple/", Some(basic("u", "a \"b"))),
            ("https://npm.test/team/npm/", Some("Bearer t".into())),
            ("https://pair.test/", Some(basic("u", "p"))),
            ("https://uv.test/simple", Some(basic("", "t"))),
            ("https://npm.test/teammate/", None),
            ("https://old.test/", None),
        ] {
            assert_eq!(host.login(&url.parse().unwrap()), login, "{url}");
        }
    }
}
