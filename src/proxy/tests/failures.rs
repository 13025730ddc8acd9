//! When either side gives up or breaks, the other hears of it.

use super::mock_server::assert_has;
use super::*;
use http_body_util::{BodyExt, Full};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sbx_net::body::whole;

const OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

async fn rest(stream: &mut impl Port) -> String {
    let mut text = String::new();
    tokio::time::timeout(Duration::from_secs(120), stream.read_to_string(&mut text)).await.unwrap().unwrap();
    text
}

#[tokio::test]
async fn a_request_that_the_guest_abandons_is_cancelled_before_or_during_its_response() {
    let harness = Harness::new().await;
    let abandon = async |start: &[u8]| {
        let mut guest = harness.dial("a.test", 80).await;
        guest.write_all(get("a.test", "").as_bytes()).await.unwrap();
        let mut server = harness.server.accept().await.unwrap().0;
        head(&mut server).await;
        server.write_all(start).await.unwrap();
        if !start.is_empty() {
            head(&mut guest).await;
        }
        server
    };
    for mut server in [abandon(b"").await, abandon(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n").await] {
        assert_eq!(rest(&mut server).await, "");
    }
}

#[tokio::test]
async fn a_client_that_has_only_finished_writing_gets_its_response() {
    let harness = Harness::new().await;
    let mut guest = harness.dial("a.test", 80).await;
    guest.write_all(get("a.test", "").as_bytes()).await.unwrap();
    guest.shutdown().await.unwrap();
    let mut server = harness.server.accept().await.unwrap().0;
    head(&mut server).await;
    server.write_all(OK).await.unwrap();
    assert_has(&rest(&mut guest).await, &["200 OK"]);
}

#[tokio::test]
async fn a_broken_response_gives_a_502_that_says_why_and_is_logged() {
    let harness = Harness::new().await;
    let many = format!("HTTP/1.1 200 OK\r\n{}\r\n", "set-cookie: a=b\r\n".repeat(300));
    for (answer, cause) in [("", "closed before"), ("nonsense\r\n\r\n", "invalid HTTP"), (&many, "too large")] {
        let mut guest = harness.dial("a.test", 80).await;
        guest.write_all(get("a.test", "").as_bytes()).await.unwrap();
        let mut server = harness.server.accept().await.unwrap().0;
        head(&mut server).await;
        server.write_all(answer.as_bytes()).await.unwrap();
        drop(server);
        assert_has(&rest(&mut guest).await, &["502", "no usable answer", cause]);
        assert!(harness.proxy.log.summary().allowed.iter().any(|row| row.reason.contains(cause)));
    }
}

#[tokio::test]
async fn a_download_is_asked_for_again_if_its_idle_connection_closes() {
    let harness = Harness::new().await;
    let mut guest = harness.dial("a.test", 80).await;
    let mut idle = None;
    for _ in 0..2 {
        guest.write_all(get("a.test", "").as_bytes()).await.unwrap();
        if let Some(mut server) = idle.take() {
            head(&mut server).await;
        }
        let server = idle.insert(harness.server.accept().await.unwrap().0);
        head(server).await;
        server.write_all(OK).await.unwrap();
        assert_has(&head(&mut guest).await, &["200 OK"]);
    }
}

#[tokio::test]
async fn too_many_headers_give_a_431_that_says_why() {
    let harness = Harness::new().await;
    let mut guest = harness.dial("a.test", 80).await;
    let headers = String::from_iter((0..110).map(|number| format!("x{number}: a\r\n")));
    guest.write_all(get("a.test", &headers).as_bytes()).await.unwrap();
    assert_has(&rest(&mut guest).await, &["431", "100 headers"]);
    assert_eq!(harness.proxy.log.summary().blocked.len(), 1);
}

#[tokio::test]
async fn many_large_listings_over_one_http2_connection_all_arrive() {
    const LISTINGS: usize = 50;
    let harness = Harness::new().await;
    harness.change(|access| access.registries.pypi = "https://a.test/simple/".parse().ok());
    let guest = TokioIo::new(harness.dial_with("a.test", "a.test", &[b"h2"]).await);
    let (sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), guest).await.unwrap();
    tokio::spawn(connection);
    let ask = |number| {
        let request = hyper::Request::get(format!("https://a.test/simple/p{number}/")).body(whole("")).unwrap();
        let answer = sender.clone().send_request(request);
        tokio::spawn(async move { answer.await.unwrap().into_body().collect().await.unwrap().to_bytes().len() })
    };
    let answers = Vec::from_iter((0..LISTINGS).map(ask));
    // All begin at once, so that their frames take turns.
    let together = Arc::new(tokio::sync::Barrier::new(LISTINGS));
    let service = hyper::service::service_fn(move |_| {
        let together = together.clone();
        async move {
            together.wait().await;
            let page = Full::<bytes::Bytes>::from(format!("<html>{}</html>", " ".repeat(600 << 10)));
            hyper::Response::builder().header("content-type", "text/html").body(page)
        }
    });
    let server = TokioIo::new(harness.accept_tls("a.test").await.unwrap());
    tokio::spawn(hyper::server::conn::http2::Builder::new(TokioExecutor::new()).serve_connection(server, service));
    for answer in answers {
        assert!(tokio::time::timeout(Duration::from_secs(120), answer).await.unwrap().unwrap() > 600 << 10);
    }
}
