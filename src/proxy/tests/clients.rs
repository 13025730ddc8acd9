//! What particular package managers ask for, under the registries' own rules alone.

use super::mock_server::{MockServer, TestSandbox, assert_has};
use super::*;
use sbx_audit::Kind;
use sbx_base::hash::sha256;
use sbx_base::time::Timestamp;
use sbx_packages::Registries;
use sbx_secrets::Grant;
use serde_json::{Value, json};

const POETRY: &str = "user-agent: poetry/2.5.4\r\n";
const ONLY_JSON: &str = "accept: application/vnd.pypi.simple.v1+json\r\n";
const AUDIT: &str = "a.test/npm/-/npm/v1/security/advisories/bulk";

/// Allows `@npm` and `@pypi`, and these too.
fn allow_registries(sandbox: &TestSandbox, more: &[(Effect, &str)]) {
    sandbox.harness.change(|access| {
        let entries = [(Effect::Allow, "@npm"), (Effect::Allow, "@pypi")].into_iter().chain(more.iter().copied());
        let entries = entries.map(|(effect, target)| Entry::new(effect, target.parse().unwrap()));
        access.policy =
            Policy::new(entries.flat_map(|entry| entry.rules("test", &|group| access.registries.of(group))));
    });
}

async fn start() -> (MockServer, tempfile::TempDir, TestSandbox) {
    let mock = MockServer::open().await;
    let cache = tempfile::tempdir().unwrap();
    let sandbox = TestSandbox::new(&mock, &cache).await;
    allow_registries(&sandbox, &[]);
    (mock, cache, sandbox)
}

async fn get_json(sandbox: &TestSandbox, url: &str, headers: &str) -> Value {
    let response = sandbox.send("GET", url, headers, "").await;
    assert_has(&response, &["200 OK"]);
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

fn wheel(version: &str) -> String {
    format!("a-{version}-py3-none-any.whl")
}

/// As PyPI does it, with the files on `b.test`. Version 1 is old, and version 2 is new.
fn serve_as_pypi(mock: &MockServer) {
    let files = [("1", "2020-01-01T00:00:00Z".to_owned()), ("2", Timestamp::now().to_string())].map(|(version, time)| {
        let name = wheel(version);
        let entry = json!({ "filename": name, "url": "http://elsewhere.test/", "python_version": "py3" });
        let page = json!({ "info": { "summary": "Its own" }, "urls": [entry], "vulnerabilities": [] });
        mock.serve(&format!("/pypi/a/{version}/json"), page.to_string());
        mock.serve(&format!("/{name}"), "wheel");
        json!({ "filename": name, "url": format!("http://b.test/{name}"), "hashes": { "sha256": sha256(b"wheel") }, "upload-time": time })
    });
    mock.serve("/simple/a/", json!({ "files": files }).to_string());
    mock.serve("/pypi/a/json", r#"{"releases":{}}"#);
}

#[tokio::test]
async fn poetry_gets_a_releases_page_and_its_file_and_both_again_offline() {
    let (mock, cache, first) = start().await;
    serve_as_pypi(&mock);
    let second = TestSandbox::new(&mock, &cache).await;
    allow_registries(&second, &[]);
    second.set_rules("offline = true");
    for (sandbox, is_offline) in [(&first, false), (&second, true)] {
        let page = get_json(sandbox, "a.test/pypi/a/1/json", POETRY).await;
        assert_eq!([&page["info"]["summary"], &page["urls"][0]["python_version"]], ["Its own", "py3"]);
        assert_eq!(page["urls"][0]["url"], format!("http://b.test/{}", wheel("1")));
        assert_has(&sandbox.get(&format!("b.test/{}", wheel("1"))).await, &["200 OK", "wheel"]);
        assert_has(&sandbox.get("a.test/pypi/a/json").await, &["200 OK", "releases"]);
        assert_eq!(mock.asked().is_empty(), is_offline);
    }
    assert_has(&second.get("a.test/pypi/a/2/json").await, &["403", "offline"]);
}

#[tokio::test]
async fn package_rules_hold_for_the_json_api() {
    let (mock, _cache, sandbox) = start().await;
    serve_as_pypi(&mock);
    for (rules, reason) in [("deny = ['pypi:a']", "deny package pypi:a"), ("unlisted = 'deny'", "lock files")] {
        sandbox.set_rules(rules);
        for path in ["A/json", "a/1/json", "%61//1/json/"] {
            assert_has(&sandbox.send("GET", &format!("a.test/pypi/{path}"), POETRY, "").await, &["403", reason]);
        }
    }
    assert!(mock.asked().is_empty());
    sandbox.set_rules("min_age = '3d'");
    let young = get_json(&sandbox, "a.test/pypi/a/2/json", POETRY).await;
    assert_has(young["urls"][0]["yanked_reason"].as_str().unwrap(), &["3d old"]);
    assert_has(&sandbox.get(&format!("b.test/{}", wheel("2"))).await, &["403", "3d old"]);
    assert_eq!(get_json(&sandbox, "a.test/pypi/a/1/json", POETRY).await["urls"][0]["yanked"], false);
    let listing = get_json(&sandbox, "a.test/simple/a/", ONLY_JSON).await;
    assert!(listing["files"][0]["yanked"].is_null() && listing["files"][1]["yanked"].is_string());
}

#[tokio::test]
async fn nothing_else_beside_the_index_is_allowed() {
    let (mock, _cache, sandbox) = start().await;
    serve_as_pypi(&mock);
    for (method, path) in
        [("GET", "pypi/a"), ("GET", "pypi/a/1/2/json"), ("GET", "project/a/json"), ("POST", "pypi/a/json")]
    {
        assert_has(&sandbox.send(method, &format!("a.test/{path}"), "", "").await, &["403", "no rule"]);
    }
    assert!(mock.asked().is_empty());
}

#[tokio::test]
async fn poetry_reads_a_mirror_that_has_only_html_with_relative_links() {
    let (mock, _cache, sandbox) = start().await;
    let hash = sha256(b"wheel");
    let attributes = "data-requires-python='&gt;=3.9' data-core-metadata=true";
    let links = ["1.0", "2"].map(|version| format!("<a href='../../f/{}#sha256={hash}' {attributes}>", wheel(version)));
    mock.serve("/simple/a/", links.concat());
    mock.serve(&format!("/f/{}.metadata", wheel("1.0")), "Name: a\r\nSummary: From metadata\r\n\r\nSummary: No");
    let url = format!("http://a.test/f/{}", wheel("1.0"));

    let listing = get_json(&sandbox, "a.test/simple/a/", ONLY_JSON).await;
    let file = json!({ "filename": wheel("1.0"), "url": url, "hashes": { "sha256": hash }, "requires-python": ">=3.9", "core-metadata": true });
    assert_eq!(listing["files"][0], file);
    for place in ["pypi", "simple"] {
        let page = get_json(&sandbox, &format!("a.test/{place}/a/1.0.0/json"), POETRY).await;
        assert_eq!([&page["info"]["summary"], &page["info"]["requires_python"]], ["From metadata", ">=3.9"]);
        let [entry] = &page["urls"].as_array().unwrap()[..] else { panic!("{page}") };
        assert_eq!([&entry["url"], &entry["digests"]["sha256"], &entry["packagetype"]], [&*url, &hash, "bdist_wheel"]);
    }
    assert_has(&sandbox.send("GET", "a.test/pypi/a/3/json", POETRY, "").await, &["404"]);
    assert_has(&sandbox.send("GET", "a.test/pypi/a/1.0/json", "user-agent: pip-audit\r\n", "").await, &["404"]);
}

#[tokio::test]
async fn a_summary_comes_from_the_file_if_the_mirror_has_no_metadata() {
    let (mock, _cache, sandbox) = start().await;
    let metadata = b"Name: a\nSummary: From the file\n";
    let mut header = tar::Header::new_gnu();
    header.set_size(metadata.len() as u64);
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_data(&mut header, "a-1/PKG-INFO", &metadata[..]).unwrap();
    let archive = archive.into_inner().unwrap();
    mock.serve("/simple/a/", format!("<a href='/f/a-1.tar.gz#sha256={}'>", sha256(&archive)));
    mock.serve("/f/a-1.tar.gz", archive);

    sandbox.set_rules("deny = ['pypi:a@1']");
    assert_has(&sandbox.send("GET", "a.test/pypi/a/1/json", POETRY, "").await, &["403", "deny package"]);
    sandbox.set_rules("");
    assert_eq!(get_json(&sandbox, "a.test/pypi/a/1/json", POETRY).await["info"]["summary"], "From the file");
    assert_has(&sandbox.get("a.test/f/a-1.tar.gz").await, &["200 OK"]);
    assert_eq!(mock.asked().iter().filter(|path| path.starts_with("/f/")).count(), 1);
}

fn serve_tarball(mock: &MockServer) {
    let version = json!({ "dist": { "tarball": "http://a.test/npm/a/-/a-1.0.0.tgz" } });
    mock.serve("/npm/a", json!({ "versions": { "1.0.0": version } }).to_string());
    mock.serve("/npm/a/1.0.0", version.to_string());
    mock.serve("/npm/a/-/a-1.0.0.tgz", "tarball");
}

#[tokio::test]
async fn yarns_name_for_the_registry_has_the_same_rules_and_cache() {
    let (mock, _cache, sandbox) = start().await;
    serve_tarball(&mock);
    sandbox.harness.change(|access| access.registries.npm_aliases.extend("http://b.test/npm/".parse().ok()));
    allow_registries(&sandbox, &[]);
    for (rules, expected) in [("", "200 OK"), ("deny = ['npm:a@1.0.0']", "deny package"), ("offline = true", "200 OK")]
    {
        sandbox.set_rules(rules);
        assert_has(&sandbox.get("b.test/npm/a/-/a-1.0.0.tgz").await, &[expected]);
    }
    assert_eq!(mock.asked(), ["/npm/a", "/npm/a/-/a-1.0.0.tgz"]);
}

#[tokio::test]
async fn the_version_that_corepack_verifies_is_served_offline() {
    let (mock, _cache, sandbox) = start().await;
    serve_tarball(&mock);
    for rules in ["", "offline = true"] {
        sandbox.set_rules(rules);
        assert_has(&sandbox.get("a.test/npm/a/1.0.0").await, &["200 OK", "a-1.0.0.tgz"]);
    }
    assert_eq!(mock.asked(), ["/npm/a/1.0.0"]);
}

#[tokio::test]
async fn a_request_for_the_public_registry_is_sent_to_the_mirror_unless_a_rule_speaks_of_it() {
    let (mock, _cache, sandbox) = start().await;
    mock.serve("/a", "public");
    let public = Registries { npm: "http://b.test/".parse().ok(), ..Registries::default() };
    sandbox.harness.change(|access| access.registries = access.registries.clone().or_defaults(&public));
    assert_has(&sandbox.get("b.test/@s%2fa").await, &["307", "location: http://a.test/npm/@s%2fa\r\n"]);
    assert!(mock.asked().is_empty() && sandbox.harness.proxy.log.summary().blocked.is_empty());
    allow_registries(&sandbox, &[(Effect::Deny, "b.test")]);
    assert_has(&sandbox.get("b.test/a").await, &["403", "forbids it"]);
    allow_registries(&sandbox, &[(Effect::Allow, "b.test")]);
    assert_has(&sandbox.get("b.test/a").await, &["200 OK", "public"]);
}

#[tokio::test]
async fn an_audit_goes_out_with_names_and_versions_only() {
    let (mock, _cache, sandbox) = start().await;
    mock.serve(&AUDIT[6..], "advisories");
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    std::io::Write::write_all(&mut packed, br#"{ "a": ["1.0.0", "a secret"] }"#).unwrap();
    let response = sandbox.send("POST", AUDIT, "content-encoding: gzip\r\n", packed.finish().unwrap()).await;
    assert_has(&response, &["200 OK", "advisories"]);
    let sent = mock.last_request();
    assert_eq!(sent.body(), r#"{"a":["1.0.0"]}"#);
    assert!(!sent.headers().contains_key("content-encoding"));
}

#[tokio::test]
async fn no_other_post_reaches_the_registry_and_no_audit_does_offline() {
    let (mock, _cache, sandbox) = start().await;
    let audit = r#"{"a":["1.0.0"]}"#;
    assert_has(&sandbox.send("POST", AUDIT, "", r#"{"notes":"a secret"}"#).await, &["403", "only an audit"]);
    assert_has(&sandbox.send("POST", "a.test/npm/a", "", audit).await, &["403", "no rule"]);
    assert_has(&sandbox.send("PUT", AUDIT, "", audit).await, &["403", "no rule"]);
    sandbox.set_rules("offline = true");
    assert_has(&sandbox.send("POST", AUDIT, "", audit).await, &["403", "offline"]);
    assert!(mock.asked().is_empty());
    sandbox.set_rules("");
    sandbox.send("POST", AUDIT, "", audit).await;
    assert_eq!(mock.asked(), [&AUDIT[6..]]);
}

#[tokio::test]
async fn an_audit_gets_the_registrys_login_and_no_other_post_does() {
    let harness = Harness::new().await;
    let root: url::Url = "https://a.test/npm/".parse().unwrap();
    harness.change(|access| {
        access
            .broker
            .grants
            .extend(Grant::login(&root, Secret::new(&format!("Bearer {KEY}")).unwrap()).map(Into::into));
        access.registries.npm = Some(root);
    });
    for (path, has_login) in [(&AUDIT[6..], true), ("/npm/a", false), ("/npm/-/npm/v1/security/other", false)] {
        let mut guest = harness.dial_tls("a.test", "a.test").await;
        guest.write_all(format!("POST {path} HTTP/1.1\r\nhost: a.test\r\n\r\n").as_bytes()).await.unwrap();
        assert_eq!(head(&mut harness.accept_tls("a.test").await.unwrap()).await.contains(KEY), has_login, "{path}");
    }
}

/// A connection to the file host, which no rule allows. The proxy has dealt with it when its task ends.
async fn dial_file_host(sandbox: &TestSandbox) -> (impl Port + use<>, tokio::task::JoinHandle<()>) {
    let (mut guest, stream) = tokio::io::duplex(1 << 16);
    let task = tokio::spawn(sandbox.harness.proxy.clone().serve_connection(stream));
    sbx_protocol::send(&mut guest, &GuestRequest::Connect { host: "b.test".into(), port: 80 }).await.unwrap();
    // The first byte of a request. The connection has been decided on by the time that it is read.
    guest.write_all(b"G").await.unwrap();
    tokio::task::yield_now().await;
    (guest, task)
}

#[tokio::test]
async fn a_spare_connection_of_a_parallel_download_is_no_refusal() {
    let (mock, _cache, sandbox) = start().await;
    serve_as_pypi(&mock);
    let (mut used, used_task) = dial_file_host(&sandbox).await;
    let (early, early_task) = dial_file_host(&sandbox).await;
    let (late, late_task) = dial_file_host(&sandbox).await;
    drop(early);
    early_task.await.unwrap();
    used.write_all(format!("ET /{} HTTP/1.1\r\nhost: b.test\r\n\r\n", wheel("1")).as_bytes()).await.unwrap();
    assert_has(&head(&mut used).await, &["200 OK"]);
    drop((used, late));
    used_task.await.unwrap();
    late_task.await.unwrap();
    let summary = sandbox.harness.proxy.log.summary();
    assert!(summary.blocked.is_empty() && summary.waiting.is_empty(), "{summary:?}");
    assert!(sandbox.records(Kind::Connection).is_empty());
}

#[tokio::test(start_paused = true)]
async fn connections_that_carry_no_request_are_refusals_even_while_another_stays_open() {
    let (_mock, _cache, sandbox) = start().await;
    let refusals = || sandbox.harness.proxy.log.summary().blocked.first().map(|row| row.count);
    let (open, open_task) = dial_file_host(&sandbox).await;
    drop(dial_file_host(&sandbox).await);
    tokio::time::sleep(Duration::from_secs(6)).await;
    assert_eq!(refusals(), Some(1));
    drop(open);
    open_task.await.unwrap();
    assert_eq!(refusals(), Some(2));
}
