//! Reads the mirror of Maven's central repository from the host's `settings.xml`.

use super::clients::HostClients;
use super::read;
use roxmltree::{Document, Node};
use url::Url;

pub const CENTRAL: &str = "central";

#[derive(Debug, PartialEq)]
pub struct Mirror {
    pub url: Url,
    pub of: String,
    /// The user and the password.
    pub login: Option<(String, String)>,
}

fn children<'a>(parent: Node<'a, 'a>, name: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    parent.children().filter(move |child| child.tag_name().name() == name)
}

fn covers_central(of: &str) -> bool {
    let has = |word: &str| of.split(',').any(|item| item.trim() == word);
    !has("!central") && [CENTRAL, "*", "external:*"].into_iter().any(has)
}

impl HostClients<'_> {
    pub fn maven_mirror(&self) -> Option<Mirror> {
        let installed = self.variable("MAVEN_HOME").map(|home| format!("{home}/conf/settings.xml").into());
        let files = [self.in_home(".m2/settings.xml"), installed, Some(self.root.join("etc/maven/settings.xml"))];
        files.into_iter().flatten().filter_map(read).find_map(|text| self.mirror_in(&text))
    }

    fn mirror_in(&self, settings: &str) -> Option<Mirror> {
        let document = Document::parse(settings.trim_start()).ok()?;
        let list = |all, one| children(document.root_element(), all).flat_map(move |list| children(list, one));
        let field = |node, name| Some(self.expand(children(node, name).next()?.text()?.trim()));
        let usable = list("mirrors", "mirror").filter(|mirror| field(*mirror, "blocked").as_deref() != Some("true"));
        let covering =
            usable.filter_map(|mirror| Some((mirror, field(mirror, "mirrorOf").filter(|of| covers_central(of))?)));
        // One that names it alone outranks those before it.
        let (mirror, of) = covering.min_by_key(|(_, of)| of != CENTRAL)?;
        let server = list("servers", "server").find(|server| field(*server, "id") == field(mirror, "id"));
        // A password in braces is encrypted.
        let login = server.and_then(|server| field(server, "username").zip(field(server, "password")));
        let login = login.filter(|(_, password)| !(password.starts_with('{') && password.ends_with('}')));
        Some(Mirror { url: super::http_url(&field(mirror, "url")?)?, of, login })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mirror_that_maven_would_take_is_found_with_its_login() {
        let host = HostClients { variable: &|name| (name == "WORD").then(|| "p".into()), root: "/".into(), home: None };
        let found = |mirrors: &[(&str, &str)]| {
            let mirror = |(id, of): &(&str, &str)| {
                format!("<mirror><id>{id}</id><mirrorOf>{of}</mirrorOf><url>https://{id}.test/</url></mirror>")
            };
            let server = "<server><id>b</id><username>u&amp;</username><password>${env.WORD}</password></server>";
            host.mirror_in(&format!(
                "\r\n<?xml version='1.0'?><settings xmlns='urn:m'><!-- {} --><servers>{server}</servers><mirrors>{}</mirrors></settings>",
                mirror(&("old", CENTRAL)),
                String::from_iter(mirrors.iter().map(mirror))
            ))
        };
        let mirror = |url: &str, of: &str, login| Some(Mirror { url: url.parse().unwrap(), of: of.into(), login });
        assert_eq!(
            found(&[("a", "*"), ("b", CENTRAL)]),
            mirror("https://b.test/", CENTRAL, Some(("u&".into(), "p".into())))
        );
        assert_eq!(found(&[("b", "*,!central"), ("a", "*,!own")]), mirror("https://a.test/", "*,!own", None));
        assert_eq!(found(&[("a", "external:http:*")]), None);
        assert_eq!(host.mirror_in("<settings><mirrors>"), None);
    }
}
