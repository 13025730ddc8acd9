//! Reads the `Bearer` challenge of a `WWW-Authenticate` header, which says how to log in to a server.

use http_auth::{ChallengeParser, ChallengeRef};
use url::Url;

pub struct Bearer<'a> {
    challenge: ChallengeRef<'a>,
    /// Those that follow it in the header.
    later: Vec<ChallengeRef<'a>>,
}

impl<'a> Bearer<'a> {
    /// The first such challenge. `None` if there is none, or if the header is malformed anywhere.
    pub fn find(header: &'a str) -> Option<Self> {
        let challenges: Vec<_> = ChallengeParser::new(header).collect::<Result<_, _>>().ok()?;
        let mut rest = challenges.into_iter();
        let challenge = rest.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))?;
        Some(Self { challenge, later: rest.collect() })
    }

    /// `None` too if it is given twice: a scope repeats a name that the client chose, which may have added one.
    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut values = self.challenge.params.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name));
        match (values.next(), values.next()) {
            (Some((_, value)), None) => Some(value.to_unescaped()),
            _ => None,
        }
    }

    /// Where an image registry sends its clients for a token, which even anonymous ones need.
    ///
    /// `None` if any value has a backslash, since clients differ on where such a value ends. `None` too if a later
    /// challenge has a URL as its realm: a scope that breaks out of its quotes could have pushed the true one there.
    pub fn token_server(&self) -> Option<Url> {
        let has_escape = self.challenge.params.iter().any(|(_, value)| value.as_escaped().contains('\\'));
        let mut later = self.later.iter().flat_map(|challenge| &challenge.params);
        let has_later_realm =
            later.any(|(key, value)| key.eq_ignore_ascii_case("realm") && Url::parse(value.as_escaped()).is_ok());
        if has_escape || has_later_realm {
            return None;
        }
        self.parameter("realm")?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn token_server(header: &str) -> Option<String> {
        Bearer::find(header)?.token_server().map(String::from)
    }

    #[test]
    fn a_challenge_may_quote_commas_and_other_names() {
        let bearer = Bearer::find(r#"Bearer scope="a:pull,push realm=x", Realm="https://a.test/t",service=b"#).unwrap();
        assert_eq!(bearer.parameter("realm").unwrap(), "https://a.test/t");
        assert_eq!(bearer.parameter("service").unwrap(), "b");
        assert_eq!(bearer.parameter("error"), None);
    }

    #[test]
    fn the_token_server_is_the_realm_of_the_bearer_challenge() {
        for header in [
            r#"Bearer realm="https://t.test/token",service="r.test""#,
            r#"bearer scope="a:pull,realm=https://x.test", Realm="https://t.test/token""#,
            r#"Basic realm="https://x.test/", Bearer realm="https://t.test/token""#,
        ] {
            assert_eq!(token_server(header).as_deref(), Some("https://t.test/token"), "{header}");
        }
    }

    #[test]
    fn a_realm_that_is_missing_or_in_doubt_names_no_token_server() {
        for header in [
            r#"Basic realm="https://t.test/""#,
            r#"Bearer realm="a registry""#,
            r#"Bearer scope="a",realm="https://x.test/",realm="https://t.test/""#,
            r#"Bearer scope="a",realm="https://x.test/", Bearer realm="https://t.test/""#,
            r#"Bearer scope="a",realm="https://x.test/", Other x="",realm="https://t.test/""#,
            r#"Bearer scope="a\",realm="https://x.test/""#,
            r#"Bearer scope="a\"",realm="https://x.test/""#,
            "Bearer",
        ] {
            assert_eq!(token_server(header), None, "{header}");
        }
    }
}
