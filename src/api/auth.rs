//! The middleware that authenticates, counts and logs every request.

use crate::problem::{ApiResult, Code, Problem};
use crate::server::Server;
use axum::extract::{MatchedPath, Request, State};
use axum::http::{HeaderMap, HeaderName, header, uri::Authority};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use sbx_base::progress::Progress;
use sbx_net::Host;
use sbx_sandbox::Name;
use std::net::IpAddr;
use std::sync::Arc;

/// The server's own address, on a TCP connection.
#[derive(Clone, Copy)]
pub struct LocalIp(pub Option<IpAddr>);

#[derive(Clone, PartialEq)]
pub enum Caller {
    /// It has the server's token.
    Owner,
    /// It has this sandbox's token.
    Sandbox(Name),
}

impl Caller {
    pub fn may_see(&self, name: &Name) -> bool {
        !matches!(self, Self::Sandbox(own) if own != name)
    }
}

/// `None` if the header is missing or repeated.
fn single(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    let mut all = headers.get_all(name).into_iter();
    all.next().filter(|_| all.next().is_none())?.to_str().ok()
}

/// Keeps web pages out: a cross-site request has a foreign `Origin`, and DNS rebinding gives a foreign `Host`.
fn check_host_and_origin(
    headers: &HeaderMap,
    LocalIp(local_ip): LocalIp,
    names: &[Host],
    scheme: &str,
) -> ApiResult<()> {
    let is_ours = |text: &&str| {
        let authority = text.parse::<Authority>().ok().filter(|_| !text.contains('@'));
        authority.is_some_and(|authority| {
            let typed = authority.host();
            let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
            typed.eq_ignore_ascii_case("localhost")
                || address.is_ok_and(|address| address.is_loopback() || Some(address) == local_ip)
                || typed.parse().is_ok_and(|host| names.contains(&host))
        })
    };
    let host = single(headers, header::HOST).filter(is_ours).ok_or_else(|| {
        Code::Forbidden
            .because("the Host header does not name this server", "localhost; or restart it with --host NAME")
    })?;
    let own = format!("{scheme}://{host}");
    if headers.get_all(header::ORIGIN).iter().any(|origin| !origin.as_bytes().eq_ignore_ascii_case(own.as_bytes())) {
        return Err(Code::Forbidden.because("the Origin header is foreign", "call from a program, not from a web page"));
    }
    Ok(())
}

pub fn check_path(path: &str) -> ApiResult<()> {
    if path.split('/').any(|part| part == "..") {
        return Err(Code::Malformed.because("the path has `..` in it", "a path without `..`"));
    }
    Ok(())
}

fn identify(server: &Server, request: &Request) -> ApiResult<Caller> {
    let headers = request.headers();
    let settings = &server.settings;
    let local_ip = request.extensions().get().copied().unwrap_or(LocalIp(None));
    check_host_and_origin(headers, local_ip, &settings.hosts, if settings.tls.is_some() { "https" } else { "http" })?;
    let token = single(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let token = token.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim());
    let refuse = |why| Code::Unauthorized.because(why, "Authorization: Bearer TOKEN, with the server's or a sandbox's");
    let token = token.ok_or_else(|| refuse("the request has no token"))?;
    let caller = if settings.tokens.is_server_token(token) {
        Some(Caller::Owner)
    } else {
        settings.tokens.holder(token, |name| server.find(name)).map(Caller::Sandbox)
    };
    let caller = caller.ok_or_else(|| refuse("the token is wrong, or its sandbox is gone"))?;
    check_path(&percent_encoding::percent_decode_str(request.uri().path()).decode_utf8_lossy())?;
    Ok(caller)
}

pub async fn authenticate(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Response {
    let method = request.method().clone();
    // Only the template is logged: the concrete path is the caller's text.
    let route = request.extensions().get::<MatchedPath>().cloned();
    let response = match identify(&server, &request) {
        Ok(caller) => {
            request.extensions_mut().insert(caller);
            next.run(request).await
        }
        Err(problem) => problem.into_response(),
    };
    if let Some(problem) = response.extensions().get::<Arc<Problem>>().filter(|it| it.code == Code::Failed) {
        server.progress.notice(&format!("a request failed: {}", problem.message));
    }
    let route = route.as_ref().map_or("(no route)", MatchedPath::as_str);
    tracing::debug!("{method} {route} {}", response.status().as_u16());
    server.count(response.status());
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_names_and_origin_get_in() {
        let passes = |hosts: &[&str], origin: Option<&str>| {
            let hosts = hosts.iter().map(|host| (header::HOST, *host));
            let all = hosts.chain(origin.map(|origin| (header::ORIGIN, origin)));
            let headers = all.map(|(name, value)| (name, value.parse().unwrap())).collect();
            check_host_and_origin(&headers, LocalIp("192.0.2.1".parse().ok()), &["api.test".parse().unwrap()], "http")
                .is_ok()
        };
        for host in ["localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:80", "192.0.2.1:80", "API.test:80"] {
            assert!(passes(&[host], None) && passes(&[host], Some(&format!("http://{host}"))), "{host}");
        }
        for host in ["", "a.test", "localhost.a.test", "a.test@localhost", "192.0.2.2", "127.0.0.1.a.test"] {
            assert!(!passes(&[host], None), "{host}");
        }
        assert!(!passes(&[], None) && !passes(&["localhost", "a.test"], None));
        for origin in ["null", "http://a.test", "http://localhost:81", "https://localhost:80", ""] {
            assert!(!passes(&["localhost:80"], Some(origin)), "{origin}");
        }
    }
}
