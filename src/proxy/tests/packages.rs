//! The package gateway, between sandboxes that share a cache and a registry that may misbehave.

use serde_json::json;

use super::mock_server::{MockServer, TestSandbox, assert_has};
use super::*;
use sbx_audit::Kind;
use sbx_base::hash::sha256;
use sbx_base::time::{HumanDuration, Timestamp};
use sbx_secrets::Grant;

const WHEEL: &str = "b.test/files/a-1-py3-none-any.whl";

fn serve_wheel(mock: &MockServer, promised: &str, served: &str) {
    mock.serve("/simple/a/", format!("<a href='http://{WHEEL}#sha256={}'>", sha256(promised.as_bytes())));
    mock.serve(&WHEEL[6..], served);
}

fn serve_npm(mock: &MockServer, name: &str, needs: &str) {
    let version = |number: &str| {
        let path = format!("/npm/{name}/-/{name}-{number}.tgz");
        mock.serve(&path, format!("tarball {number}"));
        json!({ "dist": { "tarball": format!("http://a.test{path}") }, "dependencies": { needs: "*" } })
    };
    let time =
        json!({ "1.0.0": "2020-01-01T00:00:00Z", "2.0.0": Timestamp::before("1d".parse::<HumanDuration>().unwrap()) });
    let versions = json!({ "1.0.0": version("1.0.0"), "2.0.0": version("2.0.0") });
    mock.serve(
        &format!("/npm/{name}"),
        json!({ "dist-tags": { "latest": "2.0.0" }, "time": time, "versions": versions }).to_string(),
    );
}

async fn start() -> (MockServer, tempfile::TempDir, TestSandbox) {
    let mock = MockServer::open().await;
    let cache = tempfile::tempdir().unwrap();
    let sandbox = TestSandbox::new(&mock, &cache).await;
    (mock, cache, sandbox)
}

#[tokio::test]
async fn each_ecosystems_file_is_checked_logged_and_then_served_with_no_network() {
    let (mock, cache, first) = start().await;
    let hash = |text: &str| sha256(text.as_bytes());
    serve_wheel(&mock, "wheel", "wheel");
    serve_npm(&mock, "a", "b");
    for (path, content) in [
        ("/cargo/config.json", r#"{"dl":"http://b.test/crates"}"#.into()),
        ("/cargo/1/a", json!({ "vers": "1.0.0", "cksum": hash("crate") }).to_string()),
        ("/crates/a/1.0.0/download", "->/crates/stored".into()),
        ("/crates/stored", "crate".into()),
        (
            "/debian/dists/x/main/binary-amd64/Packages",
            format!("Version: 2:1\nFilename: pool/a_1_all.deb\nSHA256: {}\n", hash("deb")),
        ),
        ("/debian/pool/a_1_all.deb", "deb".into()),
    ] {
        mock.serve(path, content);
    }
    let second = TestSandbox::new(&mock, &cache).await;
    second.set_rules("offline = true");
    for (sandbox, is_cached) in [(&first, false), (&second, true)] {
        mock.asked();
        for (place, text) in [
            (WHEEL, "wheel"),
            ("a.test/npm/a/-/a-1.0.0.tgz", "tarball"),
            ("a.test/cargo/config.json", "dl"),
            ("b.test/crates/a/1.0.0/download", "crate"),
            ("a.test/debian/dists/x/main/binary-amd64/Packages", "pool"),
            ("a.test/debian/pool/a_1_all.deb", "deb"),
        ] {
            assert_has(&sandbox.get(place).await, &["200 OK", text]);
        }
        let row = |it: &serde_json::Value| {
            format!("{} {} {} {}", it["ecosystem"], it["release"], it["verified"], it["cached"] == is_cached)
        };
        let rows = Vec::from_iter(sandbox.records(Kind::Package).iter().map(row)).join(", ").replace('"', "");
        assert_eq!(rows, "pypi 1 true true, npm 1.0.0 false true, cargo 1.0.0 true true, apt 2:1 true true");
        assert_eq!(mock.asked().is_empty(), is_cached);
    }
    assert_has(&second.get("a.test/npm/other").await, &["403", "offline", "sbx create box --online"]);
    assert_has(&second.send("POST", "a.test/npm/-/audit", "", "").await, &["403", "offline"]);
    second.set_rules("offline = true\ndeny = ['pypi:A@1']");
    assert_has(&second.get(WHEEL).await, &["403 sbx refused pypi:a@1: the rule `deny package pypi:a@1`"]);
    assert!(mock.asked().is_empty());
}

#[tokio::test]
async fn a_sandbox_can_neither_read_nor_poison_what_another_way_or_login_has_cached() {
    let (mock, cache, owner) = start().await;
    let rogue_mock = MockServer::open().await;
    let login = "authorization: Bearer mine\r\n";
    serve_wheel(&mock, "private", "private");
    serve_npm(&mock, "a", "b");
    assert_has(&owner.get(WHEEL).await, &["private"]);
    assert_has(&owner.send("GET", "a.test/npm/a", login, "").await, &["200 OK"]);

    let rogue = TestSandbox::new(&rogue_mock, &cache).await;
    serve_wheel(&rogue_mock, "private", "guess");
    assert_has(&rogue.get(WHEEL).await, &["424", "does not have the hash"]);
    serve_wheel(&rogue_mock, "poison", "poison");
    assert_has(&(rogue.get("a.test/simple/a/").await + &rogue.get(WHEEL).await), &["poison"]);

    let trusting = TestSandbox::trusting(&mock, &cache, true).await;
    trusting.set_rules("offline = true");
    assert_has(&trusting.get("a.test/simple/a/").await, &["403"]);
    let next = TestSandbox::new(&mock, &cache).await;
    next.set_rules("offline = true");
    assert_has(&next.get(WHEEL).await, &["private"]);
    assert_has(&next.get("a.test/npm/a").await, &["403"]);
    assert_has(&next.send("GET", "a.test/npm/a", login, "").await, &["200 OK"]);
    let brokered = Grant::login(&"http://a.test/npm/".parse().unwrap(), Secret::new("Basic other").unwrap());
    next.harness.change(|access| access.broker.grants.extend(brokered.map(Into::into)));
    assert_has(&next.send("GET", "a.test/npm/a", login, "").await, &["403"]);
    next.harness.change(|access| {
        access.policy =
            access.policy.with(&Entry::new(Effect::Deny, "b.test".parse().unwrap()).rules("test", &|_| vec![]))
    });
    assert_has(&next.get(WHEEL).await, &["Blocked by network policy"]);
}

#[tokio::test]
async fn what_is_malformed_huge_or_not_as_listed_is_refused_in_words_and_never_kept() {
    let (mock, _cache, sandbox) = start().await;
    serve_npm(&mock, "a", "b");
    assert_has(&sandbox.get("a.test/npm/a").await, &["200 OK"]);
    for (page, said) in [
        (b"{\"versions\":[".into(), "cannot be read"),
        (b"<html>".into(), "not a JSON"),
        (b"{\"error\":1}".into(), "no versions"),
        (vec![b' '; 129 << 20], "larger than 128MiB"),
    ] {
        mock.serve("/npm/a", page);
        assert_has(&sandbox.get("a.test/npm/a").await, &["424 sbx refused npm:a", said]);
    }
    let large = "x".repeat(5 << 20);
    serve_wheel(&mock, &format!("{large}good"), &format!("{large}evil"));
    let answer = sandbox.get(WHEEL).await;
    assert!(answer.contains("200 OK") && !answer.contains("evil") && answer.len() < large.len() + 200);
    assert_eq!(sandbox.records(Kind::Package).pop().unwrap()["decision"], "deny");
    mock.serve("/simple/a/", "<p>Down for <a href=/status>maintenance</a>");
    sandbox.get("a.test/simple/a/").await;
    sandbox.set_rules("offline = true");
    assert_has(&sandbox.get("a.test/simple/a/").await, &[WHEEL]);
    assert_has(&sandbox.get("a.test/npm/a").await, &["200 OK", "2.0.0"]);
    assert_has(&sandbox.get(WHEEL).await, &["403"]);
}

#[tokio::test]
async fn a_young_release_is_not_offered_and_not_served_even_from_a_lock_file() {
    let (mock, _cache, sandbox) = start().await;
    serve_npm(&mock, "a", "b");
    assert_has(&sandbox.get("a.test/npm/a/-/a-2.0.0.tgz").await, &["200 OK"]);
    sandbox.set_rules("min_age = '3d'");
    for spelling in ["a/-/a-2.0.0.tgz", "%61/-/a-2.0.0.tgz?x", "a//-/A-2.0.0.tgz", "a/-/a-2.0.0.tgz/"] {
        assert_has(
            &sandbox.get(&format!("a.test/npm/{spelling}")).await,
            &["403", "3d old", "sbx policy allow package npm:a@2.0.0"],
        );
    }
    assert_has(&sandbox.get("a.test/npm/a").await, &[r#""latest":"1.0.0""#, "policyRestrictions"]);
    assert_eq!(sandbox.records(Kind::Package).pop().unwrap()["action"], "withhold");
    assert_has(&sandbox.get("a.test/npm/a/-/a-1.0.0.tgz").await, &["200 OK"]);
}

#[tokio::test]
async fn a_rule_that_allows_the_file_host_whole_does_not_get_past_the_gateway() {
    let (mock, cache, first) = start().await;
    serve_wheel(&mock, "wheel", "wheel");
    mock.serve("/simple/pip/", "<a href='http://b.test/pip-1-py3-none-any.whl'>");
    let second = TestSandbox::new(&mock, &cache).await;
    [&first, &second].iter().for_each(|sandbox| sandbox.harness.change(|access| access.policy = policy(&["**"])));
    first.set_rules("deny = ['pypi:a']");
    assert_has(&first.get(WHEEL).await, &["403", "deny package pypi:a"]);
    mock.asked();
    assert_has(&second.get(WHEEL).await, &["wheel"]);
    assert_eq!((second.records(Kind::Package).len(), mock.asked()), (1, vec!["/simple/a/".into(), WHEEL[6..].into()]));
}

#[tokio::test]
async fn an_unlisted_name_waits_unasked_for_and_a_yes_covers_what_it_needs() {
    let (mock, _cache, sandbox) = start().await;
    [("locked", "hijack"), ("new", "needed"), ("needed", "new"), ("hijack", "new")]
        .iter()
        .for_each(|(name, needs)| serve_npm(&mock, name, needs));
    sandbox.set_rules("unlisted = 'ask'");
    assert_has(&sandbox.get("a.test/npm/locked").await, &["200 OK"]);
    mock.asked();
    let answer = async |is_yes: bool| {
        let proxy = &sandbox.harness.proxy;
        while proxy.log.summary().waiting.is_empty() {
            proxy.log.changed().await;
        }
        let wanted = proxy.log.summary().waiting.remove(0).wanted;
        assert!(mock.asked().is_empty());
        if is_yes {
            proxy.allow_once(&wanted, Default::default());
        } else {
            proxy.dismiss(&wanted);
        }
    };
    assert_has(&tokio::join!(sandbox.get("a.test/npm/new"), answer(true)).0, &["200 OK"]);
    assert_has(&sandbox.get("a.test/npm/needed/-/needed-1.0.0.tgz").await, &["200 OK"]);
    mock.asked();
    assert_has(
        &tokio::join!(sandbox.get("a.test/npm/hijack"), answer(false)).0,
        &["403", "none of the project's lock files"],
    );
}
