//! Which hosts, methods, paths and addresses the rules let through. Every name leads to the test's own server.

use super::mock_server::{MockServer, TestSandbox, assert_has};
use super::*;
use crate::ApprovalRequest;
use std::sync::atomic::Ordering::Relaxed;

fn rule(effect: Effect, hosts: &str, methods: &[&str], paths: &[&str]) -> Entry {
    Entry {
        methods: methods.iter().map(|method| method.parse().unwrap()).collect(),
        paths: paths.iter().map(|path| path.parse().unwrap()).collect(),
        ..Entry::new(effect, hosts.parse().unwrap())
    }
}

fn allow(hosts: &str) -> Entry {
    rule(Effect::Allow, hosts, &[], &[])
}

fn deny(hosts: &str) -> Entry {
    rule(Effect::Deny, hosts, &[], &[])
}

fn set_rules(harness: &Harness, entries: &[Entry]) {
    harness.change(|access| access.policy = Policy::new(entries.iter().flat_map(|it| it.rules("test", &|_| vec![]))));
}

async fn start(entries: &[Entry]) -> (MockServer, TestSandbox) {
    let mock = MockServer::open().await;
    mock.serve("/page", "text");
    let sandbox = TestSandbox::new(&mock, &tempfile::tempdir().unwrap()).await;
    set_rules(&sandbox.harness, entries);
    (mock, sandbox)
}

/// The whole response to a GET of `/page` from this port of `host`.
async fn get_at(harness: &Harness, host: &str, port: u16) -> String {
    let mut guest = harness.dial(host, port).await;
    guest.write_all(get(host, "connection: close\r\n").replacen('/', "/page", 1).as_bytes()).await.unwrap();
    let mut response = String::new();
    guest.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn a_host_with_no_rule_is_refused_with_the_command_that_allows_it() {
    let (mock, sandbox) = start(&[allow("a.test")]).await;
    let expected =
        ["403", "Blocked by network policy: domain b.test:80\n", "sbx policy allow network b.test:80 --sandbox box"];
    assert_has(&sandbox.get("b.test/page").await, &expected);
    assert!(mock.asked().is_empty());
    assert_eq!(sandbox.harness.proxy.log.summary().blocked[0].host, "b.test");
}

#[tokio::test]
async fn a_deny_wins_over_an_allow_and_is_not_offered_for_approval() {
    for denied in ["a.test", "*.test"] {
        let (mock, sandbox) = start(&[allow("a.test"), deny(denied)]).await;
        assert_has(&sandbox.get("a.test/page").await, &["403", "forbids it"]);
        assert!(mock.asked().is_empty() && sandbox.harness.proxy.log.summary().waiting.is_empty());
    }
}

#[tokio::test]
async fn a_new_rule_applies_to_the_next_request() {
    let (_mock, sandbox) = start(&[]).await;
    assert_has(&sandbox.get("a.test/page").await, &["403"]);
    set_rules(&sandbox.harness, &[allow("a.test")]);
    assert_has(&sandbox.get("a.test/page").await, &["200 OK"]);
}

#[tokio::test]
async fn a_denied_path_is_refused_in_any_spelling() {
    let (mock, sandbox) = start(&[allow("a.test"), rule(Effect::Deny, "a.test", &[], &["/echo/admin/**"])]).await;
    for path in ["/echo/admin/x", "/echo//admin", "/echo/a/../admin", "/echo/%61dmin", "/echo/admin%2fx"] {
        assert_has(&sandbox.get(&format!("a.test{path}")).await, &["403"]);
    }
    sandbox.get("a.test/echo/other").await;
    assert_eq!(mock.asked(), ["/echo/other"]);
}

#[tokio::test]
async fn an_allow_for_a_method_and_a_path_allows_no_other() {
    let (mock, sandbox) = start(&[rule(Effect::Allow, "a.test", &["GET"], &["/page"])]).await;
    assert_has(&sandbox.send("PUT", "a.test/page", "", "").await, &["403", "--method PUT --path /page"]);
    for path in ["/other", "/x/../page"] {
        assert_has(&sandbox.get(&format!("a.test{path}")).await, &["403"]);
    }
    assert!(mock.asked().is_empty());
    assert_has(&sandbox.get("a.test/page").await, &["200 OK"]);
}

#[tokio::test]
async fn a_method_override_must_be_allowed_too() {
    let (mock, sandbox) = start(&[rule(Effect::Allow, "a.test", &["GET", "HEAD"], &[])]).await;
    assert_has(
        &sandbox.send("GET", "a.test/page", "x-http-method-override: DELETE\r\n", "").await,
        &["403", "overrides"],
    );
    assert_has(&sandbox.get("a.test/page?_method=DELETE").await, &["403", "overrides"]);
    assert_has(&sandbox.get("a.test/page?_method=HEAD&_method=DELETE").await, &["403", "more than one way"]);
    assert!(mock.asked().is_empty());
    assert_has(&sandbox.get("a.test/page?_method=HEAD").await, &["200 OK"]);
}

#[tokio::test]
async fn an_approval_of_one_request_allows_that_one_once() {
    let (mock, sandbox) = start(&[rule(Effect::Allow, "a.test", &["GET"], &[])]).await;
    let proxy = &sandbox.harness.proxy;
    assert_has(&sandbox.send("PUT", "a.test/page", "", "").await, &["403"]);
    let wanted: ApprovalRequest = proxy.log.summary().waiting.remove(0).wanted;
    proxy.allow_once(&wanted, Default::default());
    for (path, status) in [("other", "403"), ("page", "200"), ("page", "403")] {
        assert_has(&sandbox.send("PUT", &format!("a.test/{path}"), "", "").await, &[status]);
    }
    assert_eq!(mock.asked(), ["/page"]);
}

#[tokio::test]
async fn a_wildcard_reaches_no_port_of_the_host() {
    let (mock, sandbox) = start(&[allow("**")]).await;
    for host in ["127.0.0.1", "localhost", "host.sbx.internal", "host.docker.internal"] {
        assert_has(&get_at(&sandbox.harness, host, mock.address.port()).await, &["403"]);
    }
    assert!(mock.asked().is_empty());
}

#[tokio::test]
async fn a_rule_for_one_name_of_the_host_holds_for_each() {
    let (mock, sandbox) = start(&[]).await;
    let port = mock.address.port();
    let named = format!("host.docker.internal:{port}");
    for (rules, status) in
        [(vec![allow(&named)], "200"), (vec![allow(&format!("localhost:{port}")), deny(&named)], "403")]
    {
        set_rules(&sandbox.harness, &rules);
        for host in ["host.sbx.internal", "host.docker.internal"] {
            assert_has(&get_at(&sandbox.harness, host, port).await, &[status]);
        }
    }
}

#[tokio::test]
async fn an_address_needs_a_rule_and_a_private_one_needs_more_than_a_wildcard() {
    for (address, hosts) in
        [("192.0.2.1", "a.test"), ("[2001:db8::1]", "a.test"), ("10.0.0.1", "**"), ("[fd00::1]", "**")]
    {
        let (mock, sandbox) = start(&[allow(hosts)]).await;
        // This leads to the mock server, should it ever be allowed.
        sandbox.harness.change(|access| access.host_overrides[1].host = address.parse().unwrap());
        assert_has(&get_at(&sandbox.harness, address, 80).await, &["403"]);
        assert!(mock.asked().is_empty());
    }
}

#[tokio::test]
async fn a_request_meant_for_a_proxy_is_decided_by_the_host_that_was_dialled() {
    let (mock, sandbox) = start(&[allow("a.test")]).await;
    for (dialled, request) in [
        ("b.test", "GET http://a.test/page HTTP/1.1\r\nhost: a.test\r\n\r\n"),
        ("a.test", "CONNECT b.test:80 HTTP/1.1\r\nhost: a.test\r\n\r\n"),
    ] {
        let mut guest = sandbox.harness.dial(dialled, 80).await;
        guest.write_all(request.as_bytes()).await.unwrap();
        assert_has(&head(&mut guest).await, &["403"]);
    }
    assert!(mock.asked().is_empty());
}

#[tokio::test]
async fn a_tunnel_is_refused_if_its_sni_names_another_host() {
    let harness = Harness::new().await;
    let mut guest = harness.dial_tls("a.test", "b.test").await;
    guest.write_all(get("b.test", "").as_bytes()).await.unwrap();
    assert_has(&head(&mut guest).await, &["403"]);
    let mut heard = Vec::new();
    harness.server.accept().await.unwrap().0.read_to_end(&mut heard).await.unwrap();
    assert!(heard.is_empty());
}

#[tokio::test]
async fn a_response_is_cut_when_its_rule_goes() {
    let harness = Harness::new().await;
    let mut guest = harness.dial("a.test", 80).await;
    guest.write_all(get("a.test", "").as_bytes()).await.unwrap();
    let mut server = harness.server.accept().await.unwrap().0;
    head(&mut server).await;
    server.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n").await.unwrap();
    head(&mut guest).await;
    // The host stays allowed, so it is the request that is revoked.
    set_rules(&harness, &[rule(Effect::Allow, "a.test", &[], &["/other"])]);
    assert_eq!(guest.read(&mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn a_request_is_not_sent_if_its_rule_goes_during_the_dial() {
    let harness = Harness::new().await;
    let mut guest = harness.dial_tls(API, API).await;
    guest.write_all(post(API, "").as_bytes()).await.unwrap();
    let dialled = harness.server.accept().await.unwrap().0;
    set_rules(&harness, &[rule(Effect::Allow, API, &["GET"], &[])]);
    let acceptor = tokio_rustls::TlsAcceptor::from(harness.server_ca.server(API).unwrap());
    // The proxy may hang up before it has finished the handshake.
    if let Ok(mut server) = acceptor.accept(dialled).await {
        assert!(!matches!(server.read(&mut [0]).await, Ok(1)));
    }
    assert!(harness.proxy.log.summary().allowed.is_empty());
}

#[tokio::test]
async fn an_ordinary_request_is_decided_once() {
    let harness = Harness::new().await;
    let mut guest = harness.dial_tls(API, API).await;
    guest.write_all(post(API, "").as_bytes()).await.unwrap();
    let mut server = harness.accept_tls(API).await.unwrap();
    assert!(head(&mut server).await.contains(KEY));
    assert_eq!(harness.proxy.request_decisions.load(Relaxed), 1);
}
