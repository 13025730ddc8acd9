//! What the audit log is told, and what happens when it cannot be.

use super::shop::{Customer, Shop, says};
use super::*;
use sbx_audit::Kind;

async fn start() -> (Shop, Customer) {
    let shop = Shop::open().await;
    shop.stock("/page", "twelve bytes");
    let customer = Customer::new(&shop, &tempfile::tempdir().unwrap()).await;
    (shop, customer)
}

#[tokio::test]
async fn a_request_is_logged_with_its_rule_and_bytes_and_without_its_values() {
    let (_shop, customer) = start().await;
    says(&customer.send("POST", "a.test/page?q=hush1&hush2&aHVzaDM=", "x: hush4\r\n", "hush5").await, &["200 OK"]);
    says(&customer.get("b.test/page?q=hush6").await, &["403"]);
    says(&customer.get(&format!("a.test/token%20ghp_{}", "hush".repeat(9))).await, &["404"]);
    let all = serde_json::to_string(&customer.records(Kind::Request)).unwrap();
    says(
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
    let (shop, customer) = start().await;
    let mut tunnel = customer.bench.dial("a.test", 5432).await;
    tunnel.write_all(b"\0").await.unwrap();
    says(&customer.get("a.test/page").await, &["200 OK"]);
    let [folder, aside] = ["state/audit/box", "aside"].map(|name| customer.home.path().join(name));
    std::fs::rename(&folder, &aside).and_then(|()| std::fs::write(&folder, "")).unwrap();
    shop.asked();
    for _ in 0..2 {
        says(&customer.get("a.test/page").await, &["403", "the audit log cannot be written"]);
    }
    customer.bench.proxy.enforce();
    let _ = tunnel.read_to_end(&mut Vec::new()).await;
    assert!(shop.asked().is_empty());
    std::fs::remove_file(&folder).and_then(|()| std::fs::rename(&aside, &folder)).unwrap();
    customer.bench.proxy.audit.sum_up();
    says(&customer.get("a.test/page").await, &["200 OK"]);
    assert!(
        customer.records(Kind::Log).iter().any(|record| record["action"] == "resumed")
            && customer.log.verify(None).unwrap().ok
    );
}

#[tokio::test]
async fn each_sign_of_a_leak_raises_its_alert_and_ordinary_work_none() {
    let (_shop, customer) = start().await;
    let proxy = &customer.bench.proxy;
    proxy.looked_up(&["a.test".into(), "docs.example.com".into()]);
    says(&customer.send("POST", "a.test/page", "", "small").await, &["200 OK"]);
    assert!(proxy.audit.alerts().is_empty());
    customer.send("POST", "a.test/page", "", &"x".repeat(17 << 20)).await;
    customer.send("GET", "b.test/page", &format!("x-api-key: {PLACEHOLDER}\r\n"), "").await;
    // This leads to the shop, should it ever be allowed.
    customer.bench.change(|access| access.redirects[1].host = "metadata.google.internal".parse().unwrap());
    says(&customer.get("metadata.google.internal/").await, &["403"]);
    proxy.looked_up(&["9f86d081884c7d659a2feaa0c55ad015.example.com".into()]);
    proxy.looked_up(&Vec::from_iter((0..100).map(|number| format!("n{number}.example.com"))));
    let sorts = Vec::from_iter(customer.records(Kind::Alert).into_iter().map(|record| record["action"].clone()));
    assert_eq!(sorts, ["large_upload", "stray_placeholder", "metadata_address", "high_entropy_lookup", "many_lookups"]);
}

#[tokio::test]
async fn a_token_is_refused_wherever_it_is_in_a_request_once_that_is_asked_for() {
    let ((shop, customer), token) = (start().await, format!("ghp_{}", "a1".repeat(18)));
    let key = format!(r#"{{"k":"-----BEGIN RSA {} KEY-----\n{}\n"}}"#, "PRIVATE", "Ab".repeat(32));
    says(&customer.send("POST", "a.test/page", "", &token).await, &["200 OK"]);
    customer.bench.change(|access| access.refuses_credentials = true);
    shop.asked();
    for (query, header, body) in
        [(&*token.replace('_', "%5F"), "", ""), ("", &token, ""), ("", "", &format!("a\\n{token}")), ("", "", &key)]
    {
        says(
            &customer.send("POST", &format!("a.test/page?q={query}"), &format!("x: {header}\r\n"), body).await,
            &["403", "shaped like"],
        );
    }
    assert!(shop.asked().is_empty());
    says(&customer.send("POST", "a.test/page", &format!("x: {PLACEHOLDER}\r\n"), "ghp_short").await, &["200 OK"]);
}
