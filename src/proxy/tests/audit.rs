//! What the audit log is told, and what happens when it cannot be.

use super::mock_server::{MockServer, TestSandbox, assert_has};
use super::*;
use sbx_audit::Kind;

async fn start() -> (MockServer, TestSandbox) {
    let mock = MockServer::open().await;
    mock.serve("/page", "twelve bytes");
    let sandbox = TestSandbox::new(&mock, &tempfile::tempdir().unwrap()).await;
    (mock, sandbox)
}

#[tokio::test]
async fn a_request_is_logged_with_its_rule_and_bytes_and_without_its_values() {
    let (_mock, sandbox) = start().await;
    assert_has(&sandbox.send("POST", "a.test/page?q=hush1&hush2&aHVzaDM=", "x: hush4\r\n", "hush5").await, &["200 OK"]);
    assert_has(&sandbox.get("b.test/page?q=hush6").await, &["403"]);
    assert_has(&sandbox.get(&format!("a.test/token%20ghp_{}", "hush".repeat(9))).await, &["404"]);
    let all = serde_json::to_string(&sandbox.records(Kind::Request)).unwrap();
    assert_has(
        &all,
        &[
            r#""path":"/page","query":["q"],"rule":"allow a.test (test)""#,
            r#""status":200,"sent":5,"received":12"#,
            "no rule allows it",
        ],
    );
    assert!(!all.contains("hush") && !all.contains("aHVzaDM"), "{all}");
}

#[tokio::test]
async fn nothing_goes_out_while_the_log_cannot_be_written() {
    let (mock, sandbox) = start().await;
    let mut tunnel = sandbox.harness.dial("a.test", 5432).await;
    tunnel.write_all(b"\0").await.unwrap();
    assert_has(&sandbox.get("a.test/page").await, &["200 OK"]);
    let [folder, aside] = ["state/audit/box", "aside"].map(|name| sandbox.home.path().join(name));
    std::fs::rename(&folder, &aside).and_then(|()| std::fs::write(&folder, "")).unwrap();
    mock.asked();
    for _ in 0..2 {
        assert_has(&sandbox.get("a.test/page").await, &["403", "the audit log cannot be written"]);
    }
    sandbox.harness.proxy.enforce();
    let _ = tunnel.read_to_end(&mut Vec::new()).await;
    assert!(mock.asked().is_empty());
    std::fs::remove_file(&folder).and_then(|()| std::fs::rename(&aside, &folder)).unwrap();
    sandbox.harness.proxy.audit.sum_up();
    assert_has(&sandbox.get("a.test/page").await, &["200 OK"]);
    assert!(
        sandbox.records(Kind::Log).iter().any(|record| record["action"] == "resumed")
            && sandbox.log.verify(None).unwrap().ok
    );
}

#[tokio::test]
async fn each_sign_of_a_leak_raises_its_alert_and_ordinary_work_none() {
    let (_mock, sandbox) = start().await;
    let proxy = &sandbox.harness.proxy;
    proxy.looked_up(&["a.test".into(), "docs.example.com".into()]);
    assert_has(&sandbox.send("POST", "a.test/page", "", "small").await, &["200 OK"]);
    assert!(proxy.audit.alerts().is_empty());
    sandbox.send("POST", "a.test/page", "", &"x".repeat(17 << 20)).await;
    sandbox.send("GET", "b.test/page", &format!("x-api-key: {PLACEHOLDER}\r\n"), "").await;
    // This leads to the mock server, should it ever be allowed.
    sandbox.harness.change(|access| access.host_overrides[1].host = "metadata.google.internal".parse().unwrap());
    assert_has(&sandbox.get("metadata.google.internal/").await, &["403"]);
    proxy.looked_up(&["9f86d081884c7d659a2feaa0c55ad015.example.com".into()]);
    proxy.looked_up(&Vec::from_iter((0..100).map(|number| format!("n{number}.example.com"))));
    let sorts = Vec::from_iter(sandbox.records(Kind::Alert).into_iter().map(|record| record["action"].clone()));
    assert_eq!(sorts, ["large_upload", "stray_placeholder", "metadata_address", "high_entropy_lookup", "many_lookups"]);
}

#[tokio::test]
async fn a_token_is_refused_wherever_it_is_in_a_request_once_that_is_asked_for() {
    let ((mock, sandbox), token) = (start().await, format!("ghp_{}", "a1".repeat(18)));
    let key = format!(r#"{{"k":"-----BEGIN RSA {} KEY-----\n{}\n"}}"#, "PRIVATE", "Ab".repeat(32));
    assert_has(&sandbox.send("POST", "a.test/page", "", &token).await, &["200 OK"]);
    sandbox.harness.change(|access| access.refuses_credentials = true);
    mock.asked();
    for (query, header, body) in
        [(&*token.replace('_', "%5F"), "", ""), ("", &token, ""), ("", "", &format!("a\\n{token}")), ("", "", &key)]
    {
        assert_has(
            &sandbox.send("POST", &format!("a.test/page?q={query}"), &format!("x: {header}\r\n"), body).await,
            &["403", "shaped like"],
        );
    }
    assert!(mock.asked().is_empty());
    assert_has(&sandbox.send("POST", "a.test/page", &format!("x: {PLACEHOLDER}\r\n"), "ghp_short").await, &["200 OK"]);
}
