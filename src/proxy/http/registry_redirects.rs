//! Reads the head of any registry's response for where it sends its client, which may be another host.

use hyper::{StatusCode, header};
use url::Url;

use super::exchange::Exchange;
use super::send::Sent;
use sbx_net::Destination;
use sbx_net::body::header_text;
use sbx_net::www_authenticate::Bearer;
use sbx_packages::Group;
use sbx_policy::Permit;

/// Grants that download before the client can see it.
pub fn grant(exchange: &Exchange<'_>, permit: &Permit, sent: &Sent) {
    let status = sent.response.status();
    if status.is_success() {
        return;
    }
    let Exchange { session, access, .. } = exchange;
    let Some((group, _)) = access.registries.serving(&session.destination, exchange.path()) else { return };
    // Or a redirect from any other page would get that page the login.
    if access.broker.covers(&session.destination) && !permit.is_same_host_link && !exchange.is_for_package() {
        return;
    }
    let Some(url) = session.url(&exchange.request.target) else { return };
    let Some(registry) = Destination::of_url(&url) else { return };
    let headers = sent.response.headers();
    if status.is_redirection() {
        if let Ok(location) = url.join(header_text(headers, header::LOCATION)) {
            session.proxy.grants().grant(&location, &registry, sent.endpoint.reach);
        }
    } else if group == Group::Docker
        && status == StatusCode::UNAUTHORIZED
        && let Some(server) = token_server(header_text(headers, header::WWW_AUTHENTICATE))
    {
        session.proxy.grants().grant_path(&server, &registry, sent.endpoint.reach);
    }
}

fn token_server(challenge: &str) -> Option<Url> {
    Bearer::find(challenge)?.token_server()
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
