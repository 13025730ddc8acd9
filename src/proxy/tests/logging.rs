//! What sbx's own log says about failed connections, and what it never says.

use super::*;
use std::fmt::Write;
use std::thread::ThreadId;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata};

const CANARY: &str = "canary";

/// Every test's lines. A subscriber for one thread would miss the blocking threads.
static LINES: Mutex<Vec<(ThreadId, String)>> = Mutex::new(Vec::new());

/// Takes all that sbx's crates log, down to `TRACE`.
struct Capture;

impl Capture {
    fn start() {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| tracing::subscriber::set_global_default(Self).unwrap());
    }

    fn keep(label: impl ToString, record: impl FnOnce(&mut dyn tracing::field::Visit)) {
        let mut line = label.to_string();
        record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| write!(line, " {value:?}").unwrap());
        lock(&LINES).push((std::thread::current().id(), line));
    }
}

impl tracing::Subscriber for Capture {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("sbx")
    }

    fn event(&self, event: &Event<'_>) {
        Self::keep(event.metadata().level(), |visitor| event.record(visitor));
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        Self::keep("SPAN", |visitor| span.record(visitor));
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, values: &Record<'_>) {
        Self::keep("SPAN", |visitor| values.record(visitor));
    }

    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn own_lines() -> Vec<String> {
    let thread = std::thread::current().id();
    lock(&LINES).iter().filter(|(from, _)| *from == thread).map(|(_, line)| line.clone()).collect()
}

/// Waits until this test has logged a line with all of `parts`.
async fn logged(parts: &[&str]) {
    for _ in 0..3000 {
        if own_lines().iter().any(|line| parts.iter().all(|part| line.contains(part))) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("wanted {parts:?} in {:#?}", own_lines());
}

fn with_canaries(host: &str) -> String {
    let body = format!("{CANARY}-body");
    let headers = format!("x-note: {CANARY}-header\r\ncontent-length: {}\r\n", body.len());
    post(host, &headers).replace("/v1/messages", &format!("/{CANARY}-path?q={CANARY}-query")) + &body
}

#[tokio::test]
async fn the_log_has_each_failure_with_its_host_and_nothing_of_the_request() {
    Capture::start();
    let harness = Harness::new().await;
    let send = async |host: &'static str| {
        let mut guest = harness.dial_tls(host, host).await;
        guest.write_all(with_canaries(host).as_bytes()).await.unwrap();
        guest
    };
    let api = format!("{API}:443");

    // The server quotes the key: in a response, and then in something that is not HTTP.
    for (response, status) in
        [(format!("HTTP/1.1 204 {KEY}\r\nx: {KEY}\r\n\r\n"), "204"), (format!("{KEY}\r\n\r\n"), "502")]
    {
        let mut guest = send(API).await;
        let mut server = harness.accept_tls(API).await.unwrap();
        assert!(head(&mut server).await.contains(KEY));
        server.write_all(response.as_bytes()).await.unwrap();
        assert!(head(&mut guest).await.contains(status));
    }
    logged(&["WARN", &api, "broke off", "invalid HTTP"]).await;

    let _guest = send(API).await;
    assert!(harness.accept_tls("a.test").await.is_err());
    logged(&["WARN", "cannot reach", &api, "certificate"]).await;

    let _guest = send("b.test").await;
    logged(&["INFO", "refused b.test:443", "no rule allows it"]).await;

    let rule = Entry {
        paths: vec![format!("/{CANARY}-path").parse().unwrap()],
        ..Entry::new(Effect::Deny, API.parse().unwrap())
    };
    harness.change(|access| access.policy = access.policy.with(&rule.rules("test", &|_| vec![])));
    let _guest = send(API).await;
    logged(&["INFO", "refused", &api, "a deny rule"]).await;

    // Bound and not listening, so that it refuses connections and no other test can take the port.
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let closed = closed.local_addr().unwrap();
    let url = format!("http://{closed}/{CANARY}-hook?q={CANARY}");
    let rule = Entry { handler: Some(url.parse().unwrap()), ..Entry::new(Effect::Allow, API.parse().unwrap()) };
    harness.change(|access| access.policy = Policy::new(rule.rules("test", &|_| vec![])));
    let _guest = send(API).await;
    logged(&["WARN", "webhook", &closed.port().to_string(), &api]).await;

    harness.change(|access| {
        access.policy = policy(&[API]);
        access.host_overrides[2].to = closed;
    });
    let _guest = send(API).await;
    logged(&["WARN", "cannot reach", &api, "refused"]).await;

    let lines = lock(&LINES).clone();
    let leaks =
        Vec::from_iter(lines.iter().filter(|(_, line)| [CANARY, KEY, PLACEHOLDER].iter().any(|it| line.contains(it))));
    assert!(leaks.is_empty(), "{leaks:#?}");
}

#[tokio::test]
async fn a_client_that_rejects_the_certificate_is_said_to_distrust_the_ca() {
    Capture::start();
    let harness = Harness::new().await;
    // One that has never heard of the CA sends unknown_ca. One that trusts another sandbox's sends decrypt_error.
    for (roots, alert) in [(vec![], "UnknownCA"), (vec![certificate(&harness.server_ca)], "DecryptError")] {
        assert!(connector(roots, &[]).connect(API.try_into().unwrap(), harness.dial(API, 443).await).await.is_err());
        logged(&["WARN", "does not trust the sandbox's CA", &format!("{API}:443"), alert]).await;
    }
}

#[tokio::test]
async fn a_client_that_hangs_up_during_the_handshake_is_said_to_distrust_the_ca() {
    Capture::start();
    let harness = Harness::new().await;
    let config = connector(vec![], &[]).config().clone();
    let mut hello = Vec::new();
    rustls::ClientConnection::new(config, API.try_into().unwrap()).unwrap().write_tls(&mut hello).unwrap();
    let mut guest = harness.dial(API, 443).await;
    guest.write_all(&hello).await.unwrap();
    guest.read_u8().await.unwrap();
    drop(guest);
    logged(&["WARN", "does not trust the sandbox's CA", &format!("{API}:443"), "hung up during"]).await;
}

#[tokio::test]
async fn a_client_that_hangs_up_straight_after_the_handshake_is_said_to_distrust_the_ca() {
    Capture::start();
    let harness = Harness::new().await;
    let mut guest = harness.dial_tls(API, API).await;
    guest.shutdown().await.unwrap();
    logged(&["WARN", "does not trust the sandbox's CA", &format!("{API}:443"), "hung up straight after"]).await;
}

#[tokio::test]
async fn an_ordinary_request_and_close_log_nothing_above_debug() {
    Capture::start();
    let harness = Harness::new().await;
    let mut guest = harness.dial_tls(API, API).await;
    guest.write_all(post(API, "").as_bytes()).await.unwrap();
    let mut server = harness.accept_tls(API).await.unwrap();
    head(&mut server).await;
    server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    head(&mut guest).await;
    drop(guest);
    logged(&["DEBUG", "closed", &format!("{API}:443")]).await;
    assert!(
        own_lines().iter().all(|line| line.starts_with("DEBUG") || line.starts_with("TRACE")),
        "{:#?}",
        own_lines()
    );
}
