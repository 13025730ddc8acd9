//! Which requests get a secret, and which are refused over one.

use super::mock_server::assert_has;
use super::*;
use sbx_base::time::Timestamp;
use sbx_secrets::{Binding, Grant};

const MINE: &str = "sbx-placeholder-mine";

/// Makes a custom secret the only one, and has every request read.
fn set_secret(harness: &Harness, value: &str, binding: Binding) {
    let mut grant = Grant::new("MINE", MINE.into(), Source::Value(Secret::new(value).unwrap()));
    grant.bindings.push(binding);
    harness.change(|access| {
        access.policy = policy(&["*.test"]);
        access.intercepts_all_tls = true;
        access.broker.grants = vec![grant.into()];
    });
}

fn to(host: &str) -> Binding {
    Binding::to(vec![host.parse().unwrap()])
}

/// The head that the server gets, of a request with the placeholder.
async fn arrives(harness: &Harness, method: &str, host: &'static str, path: &str) -> String {
    let mut guest = harness.dial_tls(host, host).await;
    let request = format!("{method} {path} HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {MINE}\r\n\r\n");
    guest.write_all(request.as_bytes()).await.unwrap();
    head(&mut harness.accept_tls(host).await.unwrap()).await
}

async fn is_refused(harness: &Harness, mut guest: impl Port, request: String, reason: &str) {
    guest.write_all(request.as_bytes()).await.unwrap();
    assert_has(&head(&mut guest).await, &["403"]);
    let log = harness.proxy.log.summary();
    assert_has(&log.blocked[0].reason, &[reason]);
    assert!(log.allowed.is_empty());
}

#[tokio::test]
async fn a_secret_goes_to_its_own_host_and_to_no_other() {
    let harness = Harness::new().await;
    set_secret(&harness, KEY, to("a.test"));
    assert_has(&arrives(&harness, "GET", "a.test", "/").await, &[KEY]);
    let elsewhere = arrives(&harness, "GET", "b.test", "/").await;
    assert!(elsewhere.contains(MINE) && !elsewhere.contains(KEY));
}

#[tokio::test]
async fn a_secret_bound_to_a_method_and_a_path_goes_with_no_other() {
    let harness = Harness::new().await;
    let mut binding = to("a.test");
    binding.methods.push("GET".parse().unwrap());
    binding.paths.push("/a".parse().unwrap());
    set_secret(&harness, KEY, binding);
    for (method, path, has_key) in [("GET", "/a", true), ("GET", "/b", false), ("PUT", "/a", false)] {
        assert_eq!(arrives(&harness, method, "a.test", path).await.contains(KEY), has_key, "{method} {path}");
    }
}

#[tokio::test]
async fn a_rotated_secret_is_used_at_once_and_a_removed_one_no_more() {
    let harness = Harness::new().await;
    for value in ["first-value", "second-value"] {
        set_secret(&harness, value, to("a.test"));
        assert_has(&arrives(&harness, "GET", "a.test", "/").await, &[value]);
    }
    harness.change(|access| access.broker = Broker::default());
    assert_has(&arrives(&harness, "GET", "a.test", "/").await, &[MINE]);
}

#[tokio::test]
async fn a_secret_is_not_sent_over_plain_http() {
    let harness = Harness::new().await;
    set_secret(&harness, KEY, to("a.test"));
    let request = get("a.test", &format!("x-api-key: {MINE}\r\n"));
    is_refused(&harness, harness.dial("a.test", 80).await, request, "only sent over HTTPS").await;
}

#[tokio::test]
async fn a_strangers_key_is_refused_on_a_host_with_a_secret() {
    let harness = Harness::new().await;
    let request = post(API, "").replace(PLACEHOLDER, "a-strangers-key");
    is_refused(&harness, harness.dial_tls(API, API).await, request, "a credential other than").await;
}

#[tokio::test]
async fn an_expired_secret_is_not_sent() {
    let harness = Harness::new().await;
    let past: Timestamp = "2020-01-01T00:00:00Z".parse().unwrap();
    harness.change(|access| Arc::make_mut(&mut access.broker.grants[0]).expires = Some(past));
    is_refused(&harness, harness.dial_tls(API, API).await, post(API, ""), "has expired").await;
}
