//! Reads the head of any registry's answer for where it sends its client, which may be another host.

use hyper::{Response, StatusCode, header};
use url::Url;

use super::normalize;
use crate::Proxy;
use crate::body::Body;
use sbx_net::{Destination, Reach};
use sbx_packages::Group;

/// Grants that before the client can see it. `url` is what was asked for, and `reach` that of the address which answered.
pub fn grant(proxy: &Proxy, group: Group, url: &Url, response: &Response<Body>, reach: Reach) -> Option<()> {
    let (text, registry) = (|name| normalize::text(response.headers(), name), Destination::of_url(url)?);
    if response.status().is_redirection() {
        proxy.links().grant(&url.join(text(header::LOCATION)).ok()?, &registry, reach);
    } else if group == Group::Docker && response.status() == StatusCode::UNAUTHORIZED {
        proxy.links().grant_path(&token_server(text(header::WWW_AUTHENTICATE))?, &registry, reach);
    }
    Some(())
}

/// Where an image registry sends its clients for a token, which even anonymous ones need.
fn token_server(challenge: &str) -> Option<Url> {
    let (_, parameters) = challenge.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
    // A scope repeats a name that the guest chose, so what is inside quotes is never taken for a key.
    let parts = Vec::from_iter(parameters.split('"'));
    let is_realm =
        |before: &str| before.rsplit(',').next().is_some_and(|key| key.trim().eq_ignore_ascii_case("realm="));
    let mut realms = parts.chunks_exact(2).filter(|pair| is_realm(pair[0]));
    let realm = realms.next().filter(|_| realms.next().is_none() && !parameters.contains('\\'))?;
    realm[1].parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_server_is_named_by_the_one_realm_of_a_bearer_challenge() {
        let server = |challenge| token_server(challenge).map(String::from);
        for challenge in [
            r#"Bearer realm="https://t.test/token",service="r.test""#,
            r#"bearer scope="a:pull,realm=https://x.test", Realm="https://t.test/token""#,
        ] {
            assert_eq!(server(challenge).as_deref(), Some("https://t.test/token"));
        }
        for challenge in [
            r#"Basic realm="https://t.test/""#,
            r#"Bearer realm="a registry""#,
            r#"Bearer scope="a",realm="https://x.test/",realm="https://t.test/""#,
            r#"Bearer scope="a\",realm="https://x.test/""#,
            "Bearer",
        ] {
            assert_eq!(server(challenge), None, "{challenge}");
        }
    }
}
