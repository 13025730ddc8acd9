//! Requests that wait for the user's answer. `b.test` has no rule, and leads to the test's own server.

use super::mock_server::{MockServer, TestSandbox, assert_has};
use super::*;
use crate::{ApprovalRequest, Asker, Attempt, Cause, Extent, Waiting};
use sbx_audit::Kind;
use tokio::time::{Instant, sleep};

const WAIT: Duration = Duration::from_secs(30);
/// For the tests whose clock is real.
const LONG: Duration = Duration::from_secs(600);

async fn start(wait: Duration) -> (MockServer, TestSandbox, Asker) {
    let mock = MockServer::open().await;
    mock.serve("/page", "text");
    let sandbox = TestSandbox::new(&mock, &tempfile::tempdir().unwrap()).await;
    let asker = sandbox.harness.proxy.queue.attach(wait);
    (mock, sandbox, asker)
}

async fn entry_where(harness: &Harness, is_meant: impl Fn(&Waiting) -> bool) -> Waiting {
    loop {
        if let Some(row) = harness.proxy.log.summary().waiting.into_iter().find(&is_meant) {
            return row;
        }
        sleep(Duration::from_millis(2)).await;
    }
}

/// The entry that this many requests wait for.
async fn held(harness: &Harness, count: u64) -> Waiting {
    entry_where(harness, |row| row.is_held && row.count == count).await
}

/// As `sbx policy allow` or `deny` does it.
fn add_rule(harness: &Harness, entry: &Entry) {
    harness.change(|access| access.policy = access.policy.with(&entry.rules("test", &|_| vec![])));
}

async fn allow_held(harness: &Harness, count: u64, extent: Extent) {
    add_rule(harness, &held(harness, count).await.wanted.entry(Effect::Allow, &extent));
}

/// How long a refusal takes, by a clock that is paused.
async fn time_to_refuse(sandbox: &TestSandbox, url: &str) -> u64 {
    let began = Instant::now();
    assert_has(&sandbox.get(url).await, &["403"]);
    began.elapsed().as_secs()
}

#[tokio::test]
async fn a_new_rule_lets_all_the_requests_through_that_wait_for_it() {
    let (mock, sandbox, _asker) = start(LONG).await;
    let answer = async {
        let row = held(&sandbox.harness, 2).await;
        assert_eq!(row.attempt.request().unwrap().to_string(), "GET /page");
        assert!(mock.asked().is_empty());
        add_rule(&sandbox.harness, &row.wanted.entry(Effect::Allow, &Extent::AsAsked));
    };
    let (first, second, ()) = tokio::join!(sandbox.get("b.test/page?a=1"), sandbox.get("b.test/page"), answer);
    assert_has(&first, &["200 OK"]);
    assert_has(&second, &["200 OK"]);
    let log = sandbox.harness.proxy.log.summary();
    assert!(log.blocked.is_empty() && log.waiting.is_empty(), "{log:?}");
    assert_eq!(sandbox.records(Kind::Approval).len(), 1);
}

#[tokio::test]
async fn a_request_over_tls_waits_with_its_body() {
    let harness = Harness::new().await;
    let _asker = harness.proxy.queue.attach(LONG);
    let mut guest = harness.dial_tls("b.test", "b.test").await;
    guest.write_all(b"POST /a HTTP/1.1\r\nhost: b.test\r\ncontent-length: 2\r\n\r\nhi").await.unwrap();
    assert!(!held(&harness, 1).await.attempt.request().unwrap().is_reading);
    allow_held(&harness, 1, Extent::AsAsked).await;
    let mut server = harness.accept_tls("b.test").await.unwrap();
    assert!(head(&mut server).await.starts_with("POST /a "));
    assert_eq!(server.read_u16().await.unwrap().to_be_bytes(), *b"hi");
}

#[tokio::test]
async fn once_is_for_the_requests_that_wait_and_the_next_one_asks_again() {
    let (_mock, sandbox, _asker) = start(LONG).await;
    let harness = &sandbox.harness;
    for _ in 0..2 {
        let answer = async { harness.proxy.allow_once(&held(harness, 2).await.wanted, Extent::ReadOnly) };
        let (first, second, ()) = tokio::join!(sandbox.get("b.test/page"), sandbox.get("b.test/page"), answer);
        assert_has(&first, &["200 OK"]);
        assert_has(&second, &["200 OK"]);
    }
}

#[tokio::test]
async fn once_for_the_request_that_was_shown_lets_no_other_through() {
    let (mock, sandbox, asker) = start(LONG).await;
    mock.serve("/other", "text");
    let harness = &sandbox.harness;
    let behind = async {
        held(harness, 1).await;
        sandbox.get("b.test/other").await
    };
    let answer = async {
        let row = held(harness, 2).await;
        harness.proxy.allow_once(&row.wanted, row.attempt.request().unwrap().extent().unwrap());
        drop(asker);
    };
    let (shown, other, ()) = tokio::join!(sandbox.get("b.test/page"), behind, answer);
    assert_has(&shown, &["200 OK"]);
    assert_has(&other, &["403"]);
}

#[tokio::test]
async fn a_deny_or_a_dismissal_refuses_it_and_leaves_no_question() {
    for is_denied in [true, false] {
        let (mock, sandbox, _asker) = start(LONG).await;
        let harness = &sandbox.harness;
        let answer = async {
            let wanted = held(harness, 1).await.wanted;
            if is_denied {
                add_rule(harness, &wanted.entry(Effect::Deny, &Extent::AsAsked));
            }
            harness.proxy.dismiss(&wanted);
        };
        assert_has(&tokio::join!(sandbox.get("b.test/page"), answer).0, &["403"]);
        assert!(harness.proxy.log.summary().waiting.is_empty());
        assert_eq!(sandbox.records(Kind::Request)[0]["decision"], "deny");
        assert_has(&sandbox.get("b.test/page").await, &["403"]);
        assert!(mock.asked().is_empty());
    }
}

#[tokio::test]
async fn a_write_that_waited_behind_a_read_is_asked_about_by_itself() {
    let (mock, sandbox, _asker) = start(LONG).await;
    let harness = &sandbox.harness;
    let write = async {
        held(harness, 1).await;
        sandbox.send("DELETE", "b.test/other", "", "").await
    };
    let answers = async {
        allow_held(harness, 2, Extent::ReadOnly).await;
        let wanted = held(harness, 1).await.wanted;
        assert_eq!(wanted.to_string(), "DELETE b.test:80/other");
        harness.proxy.dismiss(&wanted);
    };
    let (read, write, ()) = tokio::join!(sandbox.get("b.test/page"), write, answers);
    assert_has(&read, &["200 OK"]);
    assert_has(&write, &["403"]);
    assert_eq!(mock.asked(), ["/page"]);
}

#[tokio::test]
async fn a_yes_to_reading_refuses_the_write_that_was_shown() {
    let (mock, sandbox, _asker) = start(LONG).await;
    let answer = allow_held(&sandbox.harness, 1, Extent::ReadOnly);
    assert_has(&tokio::join!(sandbox.send("PUT", "b.test/page", "", ""), answer).0, &["403"]);
    assert!(mock.asked().is_empty() && sandbox.harness.proxy.log.summary().waiting.is_empty());
    assert_has(&sandbox.get("b.test/page").await, &["200 OK"]);
}

#[tokio::test]
async fn reading_covers_a_git_fetch_and_no_push_or_websocket() {
    let (mock, sandbox, _asker) = start(Duration::ZERO).await;
    add_rule(&sandbox.harness, &Entry::read_only("b.test".parse().unwrap()));
    sandbox.send("POST", "b.test/team/a.git/git-upload-pack", "", "").await;
    assert_has(&sandbox.send("POST", "b.test/team/a.git/git-receive-pack", "", "").await, &["403"]);
    assert_has(&sandbox.send("GET", "b.test/socket", "upgrade: websocket\r\n", "").await, &["403"]);
    assert_eq!(mock.asked(), ["/team/a.git/git-upload-pack"]);
    sandbox.harness.proxy.enforce();
    let waiting = sandbox.harness.proxy.log.summary().waiting;
    assert_eq!(waiting[0].attempt.request().unwrap().to_string(), "WebSocket /socket");
}

#[tokio::test(start_paused = true)]
async fn nothing_waits_unless_somebody_asks() {
    let (_mock, sandbox, asker) = start(WAIT).await;
    drop(asker);
    assert_eq!(time_to_refuse(&sandbox, "b.test/").await, 0);
    sandbox.harness.proxy.queue.set_detached_wait(WAIT);
    assert_eq!(time_to_refuse(&sandbox, "b.test/").await, 30);
}

#[tokio::test(start_paused = true)]
async fn after_an_unanswered_wait_nothing_waits_until_a_key_is_pressed() {
    let (mock, sandbox, asker) = start(WAIT).await;
    assert_eq!(time_to_refuse(&sandbox, "b.test/").await, 30);
    assert_eq!(time_to_refuse(&sandbox, "c.test/").await, 0);
    asker.key_pressed();
    assert_eq!(time_to_refuse(&sandbox, "b.test/").await, 0);
    assert_eq!(time_to_refuse(&sandbox, "c.test/").await, 30);
    assert!(mock.asked().is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_open_menu_keeps_a_request_waiting_for_up_to_five_minutes() {
    let (_mock, sandbox, asker) = start(WAIT).await;
    asker.hold(true);
    assert_eq!(time_to_refuse(&sandbox, "b.test/").await, 300);
    let close_menu = async {
        sleep(Duration::from_secs(100)).await;
        asker.hold(false);
    };
    assert_eq!(tokio::join!(time_to_refuse(&sandbox, "c.test/"), close_menu).0, 103);
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_when_the_asker_goes_or_the_sandbox_stops() {
    let (_mock, sandbox, asker) = start(WAIT).await;
    let harness = &sandbox.harness;
    let leave = async {
        held(harness, 1).await;
        drop(asker);
    };
    assert_eq!(tokio::join!(time_to_refuse(&sandbox, "b.test/"), leave).0, 0);
    let _asker = harness.proxy.queue.attach(WAIT);
    let stop = async {
        held(harness, 1).await;
        harness.proxy.queue.close();
    };
    assert_eq!(tokio::join!(time_to_refuse(&sandbox, "c.test/"), stop).0, 0);
}

#[tokio::test(start_paused = true)]
async fn a_client_that_gives_up_counts_as_refused_and_its_question_stays() {
    let (_mock, sandbox, _asker) = start(LONG).await;
    let harness = &sandbox.harness;
    for (port, bytes) in [(80, get("b.test", "")), (22, "SSH-2.0-a\r\n".into())] {
        let _asker = harness.proxy.queue.attach(LONG);
        let mut guest = harness.dial("b.test", port).await;
        guest.write_all(bytes.as_bytes()).await.unwrap();
        held(harness, 1).await;
        drop(guest);
        sleep(Duration::from_secs(10)).await;
        let log = harness.proxy.log.summary();
        assert!(!harness.proxy.queue.is_any_held());
        assert!(log.waiting.iter().any(|row| row.wanted.destination.port == port));
        assert!(log.blocked.iter().any(|row| (row.port, row.count) == (port, 1)), "{log:?}");
    }
}

#[tokio::test]
async fn another_protocol_waits_whichever_side_speaks_first() {
    for greeting in [&b"SSH-2.0-a\r\n"[..], b""] {
        let harness = Harness::new().await;
        let _asker = harness.proxy.queue.attach(LONG);
        let mut guest = harness.dial("b.test", 22).await;
        guest.write_all(greeting).await.unwrap();
        let row = held(&harness, 1).await;
        assert_eq!(row.attempt, Attempt::Opaque);
        harness.proxy.allow_once(&row.wanted, Extent::AsAsked);
        let mut server = harness.server.accept().await.unwrap().0;
        server.write_all(b"1").await.unwrap();
        assert_eq!(guest.read_u8().await.unwrap(), b'1');
        let mut received = vec![0; greeting.len()];
        server.read_exact(&mut received).await.unwrap();
        assert_eq!(received, greeting);
        assert!(harness.proxy.log.summary().blocked.is_empty());
    }
}

#[tokio::test]
async fn the_retry_of_a_client_that_does_not_trust_the_ca_waits_and_is_tunnelled() {
    let harness = Harness::new().await;
    let _asker = harness.proxy.queue.attach(LONG);
    let connector = connector(vec![certificate(&harness.server_ca)], &[]);
    let connect = async || connector.connect("b.test".try_into().unwrap(), harness.dial("b.test", 443).await).await;
    assert!(connect().await.is_err());
    entry_where(&harness, |row| row.attempt == Attempt::Opaque).await;
    let (client, (), server) =
        tokio::join!(connect(), allow_held(&harness, 2, Extent::AsAsked), harness.accept_tls("b.test"));
    assert!(client.is_ok() && server.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_flood_holds_few_requests_and_moves_no_entry() {
    let (_mock, sandbox, _asker) = start(WAIT).await;
    let harness = &sandbox.harness;
    harness.proxy.ask(&ApprovalRequest::host(&"b.test:80".parse().unwrap()), Attempt::Unknown, None);
    let urls = Vec::from_iter((0..300).map(|n| format!("{n}.flood.test/")));
    let times = futures_util::future::join_all(urls.iter().map(|url| time_to_refuse(&sandbox, url))).await;
    assert_eq!(times.iter().filter(|seconds| **seconds > 0).count(), 16);
    let order = || Vec::from_iter(harness.proxy.log.summary().waiting.into_iter().map(|row| row.wanted.to_string()));
    let before = order();
    assert_eq!((before.len(), &*before[0]), (200, "b.test:80"));
    sandbox.get("b.test/").await;
    assert_eq!(order(), before);
}

#[tokio::test(start_paused = true)]
async fn only_so_many_requests_wait_for_one_host() {
    let (_mock, sandbox, _asker) = start(WAIT).await;
    let times = futures_util::future::join_all((0..300).map(|_| time_to_refuse(&sandbox, "b.test/"))).await;
    assert_eq!(times.iter().filter(|seconds| **seconds > 0).count(), 256);
}

#[tokio::test]
async fn a_refusal_is_announced_once_to_each_asker() {
    let (_mock, sandbox, _asker) = start(Duration::ZERO).await;
    let queue = &sandbox.harness.proxy.queue;
    let is_announced = async || {
        let news = queue.subscribe();
        sandbox.get("b.test/").await;
        news.has_changed().unwrap()
    };
    assert_eq!([is_announced().await, is_announced().await], [true, false]);
    let _later = queue.attach(Duration::ZERO);
    assert!(is_announced().await);
}

#[tokio::test]
async fn noise_is_refused_unasked_unless_a_rule_allows_it() {
    let (_mock, sandbox, _asker) = start(LONG).await;
    let harness = &sandbox.harness;
    let page = Entry { paths: vec!["/page".parse().unwrap()], ..Entry::new(Effect::Allow, "b.test".parse().unwrap()) };
    harness.change(|access| access.policy.noise = page.rules("test", &|_| vec![]));
    assert_has(&sandbox.get("b.test/page").await, &["403"]);
    let log = harness.proxy.log.summary();
    assert!(log.waiting.is_empty() && log.blocked[0].cause == Cause::Noise, "{log:?}");
    tokio::join!(sandbox.get("b.test/other"), allow_held(harness, 1, Extent::AsAsked));
    assert_has(&sandbox.get("b.test/page").await, &["200 OK"]);
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_sends_nothing_is_noise_where_some_requests_are() {
    let harness = Harness::new().await;
    let noise = Entry::read_only("b.test".parse().unwrap());
    harness.change(|access| access.policy.noise = noise.rules("test", &|_| vec![]));
    drop((harness.dial("b.test", 443).await, harness.dial("c.test", 443).await));
    sleep(WAIT).await;
    let waiting = harness.proxy.log.summary().waiting;
    assert_eq!(Vec::from_iter(waiting.iter().map(|row| row.wanted.subject())), ["c.test"]);
}

#[tokio::test]
async fn the_refusal_of_a_documentation_site_offers_its_group() {
    let harness = Harness::new().await;
    for (method, is_offered) in [("GET", true), ("POST", false)] {
        let mut guest = harness.dial_tls("docs.python.org", "docs.python.org").await;
        guest.write_all(format!("{method} /3/ HTTP/1.1\r\nhost: docs.python.org\r\n\r\n").as_bytes()).await.unwrap();
        let mut response = String::new();
        guest.read_to_string(&mut response).await.unwrap();
        assert_eq!(response.contains("sbx policy allow network @docs --sandbox box"), is_offered, "{response}");
    }
    let row = harness.proxy.log.summary().waiting.remove(0);
    assert_eq!(row.attempt.request().unwrap().group, "@docs".parse().ok());
}

#[tokio::test]
async fn a_rejected_key_is_noted_until_it_is_taken() {
    let harness = Harness::new().await;
    for (status, rejected) in [(401, &["anthropic"][..]), (500, &["anthropic"]), (200, &[])] {
        let mut guest = harness.dial_tls(API, API).await;
        guest.write_all(post(API, "").as_bytes()).await.unwrap();
        let mut server = harness.accept_tls(API).await.unwrap();
        head(&mut server).await;
        server.write_all(format!("HTTP/1.1 {status} A\r\ncontent-length: 0\r\n\r\n").as_bytes()).await.unwrap();
        head(&mut guest).await;
        assert_eq!(Vec::from_iter(harness.proxy.log.summary().rejected_keys), rejected);
    }
}

#[tokio::test]
async fn a_rule_that_is_enforced_just_before_a_request_is_queued_ends_its_wait() {
    let harness = Harness::new().await;
    let _asker = harness.proxy.queue.attach(LONG);
    let session = crate::session::Session::new(harness.proxy.clone(), "b.test:80".parse().unwrap());
    let refused_under = session.snapshot();
    harness.change(|access| access.policy = policy(&["b.test"]));
    let wait = session.ask(&refused_under, &ApprovalRequest::host(&session.destination), Attempt::Unknown).unwrap();
    assert_eq!(wait.outcome(), Some(crate::approval::Outcome::Answered));
}
