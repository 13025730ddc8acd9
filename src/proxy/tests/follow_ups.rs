//! The URLs that GitHub's API and a Git LFS server send their clients on to.

use super::mock_server::{MockServer, TestSandbox, assert_has};
use super::*;
use serde_json::json;

const GITHUB_API: &str = "api.github.com";
const TOKEN: &str = "authorization: token sbx-placeholder-github\r\n";

/// Allows `@github` alone, with a token.
async fn github() -> Harness {
    let harness = Harness::new().await;
    let to = harness.server.local_addr().unwrap();
    let token = Source::Value(Secret::new(KEY).unwrap());
    harness.change(|access| {
        access.policy = policy(&["@github"]);
        access.broker.grants = vec![Service::find("github").unwrap().grant(&Default::default(), token).into()];
        access.host_overrides.push(HostOverride { host: GITHUB_API.parse().unwrap(), to });
    });
    harness
}

/// The head of the response, to a request that has the token's placeholder.
async fn ask(harness: &Harness, method: &str, host: &'static str, target: &str) -> String {
    let mut guest = harness.dial_tls(host, host).await;
    guest.write_all(format!("{method} {target} HTTP/1.1\r\nhost: {host}\r\n{TOKEN}\r\n").as_bytes()).await.unwrap();
    head(&mut guest).await
}

/// Responds to one request with `status`, which may have headers after it. Returns that request's head.
async fn respond(harness: &Harness, host: &str, status: &str) -> String {
    let mut server = harness.accept_tls(host).await.unwrap();
    let request = head(&mut server).await;
    server.write_all(format!("HTTP/1.1 {status}\r\ncontent-length: 0\r\n\r\n").as_bytes()).await.unwrap();
    server.flush().await.unwrap();
    request
}

async fn redirect(harness: &Harness, path: &str, location: &str) {
    let status = format!("302 Found\r\nlocation: {location}");
    let (response, request) =
        tokio::join!(ask(harness, "GET", GITHUB_API, path), respond(harness, GITHUB_API, &status));
    assert_has(&response, &["302", location]);
    assert_has(&request, &[KEY]);
}

#[tokio::test]
async fn a_ci_log_is_read_at_the_exact_url_of_the_redirect_and_without_the_token() {
    let harness = github().await;
    for (number, path) in ["runs/1/logs", "runs/1/attempts/2/logs", "jobs/3/logs", "artifacts/4/zip"].iter().enumerate()
    {
        let target = format!("/log/{number}?sig=a%2Fb");
        assert_has(&ask(&harness, "GET", "b.test", &target).await, &["403"]);
        redirect(&harness, &format!("/repos/o/r/actions/{path}"), &format!("https://b.test{target}")).await;
        let (response, request) =
            tokio::join!(ask(&harness, "GET", "b.test", &target), respond(&harness, "b.test", "200 OK"));
        assert_has(&response, &["200 OK"]);
        assert!(!request.contains(KEY), "{request}");
    }
    for (method, target) in [("GET", "/log/0"), ("GET", "/log/0?sig=a%2Fb&x"), ("PUT", "/log/0?sig=a%2Fb")] {
        assert_has(&ask(&harness, method, "b.test", target).await, &["403"]);
    }
}

#[tokio::test]
async fn a_redirect_from_another_page_or_to_plain_http_grants_nothing() {
    let harness = github().await;
    redirect(&harness, "/repos/o/r/contents/actions/jobs/1/logs", "https://b.test/log").await;
    redirect(&harness, "/repos/o/r/actions/jobs/1/logs", "http://b.test:443/log").await;
    assert_has(&ask(&harness, "GET", "b.test", "/log").await, &["403"]);
}

const BATCH: &str = "a.test/team/app.git/info/lfs/objects/batch";

/// Pushes to `a.test` are allowed, and its batch has been asked for.
async fn after_batch(rule: &str) -> (MockServer, TestSandbox) {
    let mock = MockServer::open().await;
    let sandbox = TestSandbox::new(&mock, &tempfile::tempdir().unwrap()).await;
    sandbox.harness.change(|access| access.policy = policy(&[rule]));
    let actions =
        json!({ "upload": { "href": "http://b.test/1?sig=s" }, "verify": { "href": "http://b.test/1/verify" } });
    let objects = json!([{ "oid": "0" }, { "oid": "1", "actions": actions }, { "oid": "2", "error": { "code": 422 } }]);
    let batch = json!({ "objects": objects }).to_string();
    mock.serve(&BATCH[6..], &batch);
    mock.serve("/1", "");
    mock.serve("/1/verify", "");
    assert_has(&sandbox.send("POST", BATCH, "", "{}").await, &["200 OK", &batch]);
    (mock, sandbox)
}

const PUSH: &str = "push:http://a.test/team/app:agent/*";

#[tokio::test]
async fn an_lfs_object_is_uploaded_and_verified_exactly_where_the_batch_says() {
    let (mock, sandbox) = after_batch(PUSH).await;
    mock.asked();
    for (method, url) in
        [("PUT", "b.test/1"), ("PUT", "b.test/2?sig=s"), ("POST", "b.test/1?sig=s"), ("PUT", "b.test/1/verify")]
    {
        assert_has(&sandbox.send(method, url, "", "object").await, &["403"]);
    }
    assert!(mock.asked().is_empty());
    assert_has(&sandbox.send("PUT", "b.test/1?sig=s", "", "object").await, &["200 OK"]);
    assert_eq!(mock.last_request().body(), "object");
    assert_has(&sandbox.send("POST", "b.test/1/verify", "", "{}").await, &["200 OK"]);
}

#[tokio::test]
async fn a_batch_grants_nothing_without_a_rule_for_pushes() {
    let (_mock, sandbox) = after_batch("a.test").await;
    assert_has(&sandbox.send("PUT", "b.test/1?sig=s", "", "object").await, &["403"]);
}

#[tokio::test]
async fn an_upload_is_refused_once_its_push_is_no_longer_allowed_or_its_host_is_denied() {
    let (_mock, sandbox) = after_batch(PUSH).await;
    let deny = |host: &str| Entry::new(Effect::Deny, host.parse().unwrap()).rules("test", &|_| vec![]);
    for (rules, status) in [
        (policy(&["push:http://a.test/team/other:agent/*"]), "403"),
        (policy(&[PUSH]).with(&deny("a.test")), "403"),
        (policy(&[PUSH]).with(&deny("b.test")), "403"),
        (policy(&[PUSH]), "200 OK"),
    ] {
        sandbox.harness.change(|access| access.policy = rules);
        assert_has(&sandbox.send("PUT", "b.test/1?sig=s", "", "object").await, &[status]);
    }
}

#[tokio::test]
async fn a_batch_that_is_malformed_passes_and_one_that_is_huge_fails() {
    let (mock, sandbox) = after_batch(PUSH).await;
    mock.serve(&BATCH[6..], r#"{"objects":[{"actions":{"upload":7}}]}"#);
    assert_has(&sandbox.send("POST", BATCH, "", "{}").await, &["200 OK", r#""upload":7"#]);
    mock.serve(&BATCH[6..], vec![b' '; 3 << 20]);
    assert_has(&sandbox.send("POST", BATCH, "", "{}").await, &["502", "larger than 2MiB"]);
}
