//! Reads the mirror of RubyGems' default source, and its login, from the host's Bundler and `gem` settings.

use super::clients::HostClients;
use super::{http_url, read};
use serde::Deserialize;
use std::collections::BTreeMap;
use url::Url;

const MIRROR_PREFIX: &str = "BUNDLE_MIRROR__";

#[derive(Deserialize)]
struct Gemrc {
    #[serde(rename = ":sources", alias = "sources")]
    sources: Vec<String>,
}

/// A URL or a hostname, as it is spelt in the name of one of Bundler's settings.
fn as_key(text: &str) -> String {
    text.replace('.', "__").replace('-', "___").to_ascii_uppercase()
}

/// The name of Bundler's setting for a mirror of `source`.
pub fn mirror_key(source: &Url) -> String {
    format!("{MIRROR_PREFIX}{}", as_key(source.as_str()))
}

/// Bundler's settings may mirror private sources too. The public one has the project's own second-level domain.
fn is_mirror_of_public_source(key: &str) -> bool {
    let Some(source) = key.strip_prefix(MIRROR_PREFIX) else { return false };
    let host = source.split_once("://").map_or(source, |(_, host)| host).trim_end_matches('/');
    host.strip_prefix("RUBYGEMS__").is_some_and(|top_level| !top_level.contains(['_', '/']))
}

/// Where `gem` and Bundler read the compact index of their default source.
pub fn compact_index(default_source: &Url) -> Option<Url> {
    let mut index = default_source.clone();
    index.set_host(Some(&format!("index.{}", default_source.domain()?))).ok()?;
    Some(index)
}

impl HostClients<'_> {
    pub fn gem_source(&self) -> Option<Url> {
        let settings = self.bundler_settings();
        let for_all = format!("{MIRROR_PREFIX}ALL");
        let for_all = self.variable(&for_all).or(settings.get(&for_all).cloned());
        let for_public = settings.into_iter().find(|(key, _)| is_mirror_of_public_source(key)).map(|(_, url)| url);
        http_url(&for_all.or(for_public).or_else(|| self.only_gem_source())?)
    }

    /// `USER:PASSWORD` or a token, which Bundler keeps under the source's URL or its hostname.
    pub fn bundler_login(&self, url: &Url) -> Option<String> {
        let settings = self.bundler_settings();
        let folder = format!("{}/", url.as_str().trim_end_matches('/'));
        let keys = [folder.as_str(), url.host_str()?].map(|place| format!("BUNDLE_{}", as_key(place)));
        keys.iter().find_map(|key| self.variable(key).or(settings.get(key).cloned()))
    }

    fn bundler_settings(&self) -> BTreeMap<String, String> {
        let in_own_home = self.variable("BUNDLE_USER_HOME").map(|home| format!("{home}/config"));
        let path = self.variable("BUNDLE_USER_CONFIG").or(in_own_home).map(Into::into);
        let text = path.or(self.in_home(".bundle/config")).and_then(read);
        text.and_then(|text| serde_saphyr::from_str(&text).ok()).unwrap_or_default()
    }

    /// Of several sources, none stands in for the default.
    fn only_gem_source(&self) -> Option<String> {
        let paths = [
            self.variable("GEMRC").map(Into::into),
            self.in_home(".gemrc"),
            self.in_config("gem/gemrc"),
            Some(self.root.join("etc/gemrc")),
        ];
        let gemrc: Gemrc = paths.into_iter().flatten().find_map(|path| serde_saphyr::from_str(&read(path)?).ok())?;
        <[String; 1]>::try_from(gemrc.sources).ok().map(|[source]| source)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_files<T>(gemrc: &str, bundler: &str, ask: impl Fn(&HostClients<'_>) -> T) -> T {
        let home = tempfile::tempdir().unwrap();
        std::fs::create_dir(home.path().join(".bundle")).unwrap();
        std::fs::write(home.path().join(".gemrc"), gemrc).unwrap();
        std::fs::write(home.path().join(".bundle/config"), bundler).unwrap();
        ask(&HostClients { variable: &|_| None, root: home.path().into(), home: Some(home.path().into()) })
    }

    #[test]
    fn only_a_stand_in_for_the_default_source_counts() {
        let one = "---\r\n:backtrace: false\r\n:sources:\r\n- https://g.test/\r\ngem: --no-document\r\n";
        let private = "---\nBUNDLE_MIRROR__HTTPS://RUBYGEMS__CORP__TEST/: \"https://p.test\"\nBUNDLE_JOBS: 4\n";
        let public = format!("{private}BUNDLE_MIRROR__HTTPS://RUBYGEMS__TEST/: \"https://b.test\"\n");
        for (gemrc, bundler, source) in [
            (one, private, Some("https://g.test/")),
            (one, &public, Some("https://b.test/")),
            ("", "BUNDLE_MIRROR__ALL: https://all.test", Some("https://all.test/")),
            (":sources: [https://p.test, https://g.test]", "", None),
            (":sources: [", "{", None),
        ] {
            let found = with_files(gemrc, bundler, |host| host.gem_source());
            assert_eq!(found.as_ref().map(Url::as_str), source, "{gemrc} {bundler}");
        }
    }

    #[test]
    fn bundlers_login_is_found_for_its_own_host_only() {
        let login = |url: &str| with_files("", "BUNDLE_MY___GEMS__TEST: u:p", |host| host.login(&url.parse().unwrap()));
        assert_eq!(login("https://my-gems.test/all").as_deref(), Some("Basic dTpw"));
        assert_eq!(login("https://gems.test/all"), None);
    }
}
