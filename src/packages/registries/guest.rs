//! The files that tell a guest's npm, Yarn, cargo, Go, Maven, RubyGems and Docker where their registries are.

use super::{gems, go, maven, seen_from_guest};
use crate::Registries;
use sbx_protocol::{AGENT_HOME, Content, FileEdit};
use serde_json::json;
use url::Url;

/// The mixins lead their clients here.
const FOLDER: &str = "/etc/sbx/registries";

fn without_slash(url: &Url) -> String {
    seen_from_guest(url).as_str().trim_end_matches('/').into()
}

impl Registries {
    /// A mirror's file is written empty rather than left out, or one that the user has dropped would stay.
    pub fn toolchain_files(&self) -> impl Iterator<Item = FileEdit> {
        let has_docker = self.docker.is_some() || self.docker_default.is_some();
        let docker = has_docker.then(|| self.docker.iter().map(without_slash).collect());
        // Cargo and Yarn read the settings of every folder above the one that they run in.
        let whole = [
            ("/.cargo/config.toml".into(), Some(self.for_cargo())),
            ("/.yarnrc.yml".into(), Some(self.for_yarn())),
            (format!("{FOLDER}/maven.xml"), self.maven.as_ref().map(|url| self.for_maven(url))),
            (format!("{FOLDER}/docker-mirror"), docker),
        ];
        let whole = whole.into_iter().filter_map(|(path, text)| Some((path, Content::Text(text?))));
        let go = ["/root", AGENT_HOME].into_iter().filter(|_| !self.go.is_empty());
        let go = go.map(|home| (format!("{home}/.config/go/env"), Content::Section(self.for_go())));
        whole.chain(go).chain(self.for_ruby()).map(|(path, content)| FileEdit { path, content })
    }

    /// In the form of an `.npmrc`.
    pub fn for_npm(&self) -> String {
        let scopes = self.npm_scopes.iter().map(|(scope, url)| (format!("{scope}:registry"), url));
        let all = self.npm.iter().map(|url| ("registry".into(), url)).chain(scopes);
        all.map(|(key, url)| format!("{key}={}\n", seen_from_guest(url))).collect()
    }

    fn for_yarn(&self) -> String {
        let server = |url: &Url| json!({ "npmRegistryServer": without_slash(url) });
        let scopes = self.npm_scopes.iter().map(|(scope, url)| (scope.trim_start_matches('@'), server(url)));
        let plain = self.npm.iter().chain(self.npm_scopes.values()).filter(|url| url.scheme() == "http");
        let mut settings = self.npm.as_ref().map_or(json!({}), server);
        settings["npmScopes"] = scopes.collect();
        settings["unsafeHttpWhitelist"] = plain.map(|url| json!(seen_from_guest(url).host_str())).collect();
        format!("{settings:#}\n")
    }

    fn for_cargo(&self) -> String {
        let mirror = self.cargo.iter().filter(|url| Some(*url) != super::default_cargo().as_ref());
        let source =
            |index| format!("[source.crates-io]\nreplace-with = \"sbx\"\n\n[source.sbx]\nregistry = {index:?}\n");
        mirror.map(|url| source(format!("sparse+{}", seen_from_guest(url)))).collect()
    }

    fn for_go(&self) -> String {
        let proxies = Vec::from_iter(self.go.iter().map(without_slash)).join(",");
        let settings = String::from_iter(self.go_settings.iter().map(|(name, value)| go::for_guest(name, value)));
        format!("GOPROXY={proxies},direct\n{settings}")
    }

    /// `gem` gets the mirror as its source. Bundler gets it as a mirror, so that lock files keep the default's name.
    fn for_ruby(&self) -> Vec<(String, Content)> {
        let Some(default) = &self.gems_default else { return Vec::new() };
        let mirror = self.gems.as_ref().filter(|source| *source != default).map(seen_from_guest);
        let gemrc = String::from_iter(mirror.iter().map(|url| format!(":sources:\n- {url}\n")));
        let bundler = String::from_iter(mirror.iter().map(|url| format!("{}: \"{url}\"\n", gems::mirror_key(default))));
        let in_home = |home| {
            [
                (format!("{home}/.gemrc"), Content::Section(gemrc.clone())),
                (format!("{home}/.bundle/config"), Content::Section(bundler.clone())),
            ]
        };
        ["/root", AGENT_HOME].into_iter().flat_map(in_home).collect()
    }

    fn for_maven(&self, url: &Url) -> String {
        let escaped = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        let of = escaped(self.maven_mirror_of.as_deref().unwrap_or(maven::CENTRAL));
        let url = escaped(&without_slash(url));
        // Maven files what it has fetched under the id.
        let mirror = format!("<mirror><id>{}</id><mirrorOf>{of}</mirrorOf><url>{url}</url></mirror>", maven::CENTRAL);
        format!("<settings>\n  <mirrors>\n    {mirror}\n  </mirrors>\n</settings>\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ruby_is_pointed_at_a_mirror_only_if_there_is_one() {
        let parse = |text: &str| toml::from_str::<Registries>(text).unwrap();
        let section = |own: &str, file: &str| {
            let registries = parse(own).or_defaults(&parse("gems = 'https://my-gems.test/'"));
            match registries.toolchain_files().find(|edit| edit.path == format!("{AGENT_HOME}/{file}")) {
                Some(FileEdit { content: Content::Section(text), .. }) => text,
                _ => panic!("{file} has no section"),
            }
        };
        let mirror = "gems = 'https://m.test/gems/'";
        assert_eq!(section(mirror, ".gemrc"), ":sources:\n- https://m.test/gems/\n");
        assert_eq!(
            section(mirror, ".bundle/config"),
            "BUNDLE_MIRROR__HTTPS://MY___GEMS__TEST/: \"https://m.test/gems/\"\n"
        );
        assert_eq!([section("", ".gemrc"), section("", ".bundle/config")], ["", ""]);
    }
}
