//! What happens to connections when the user changes their mind.

use super::*;
use crate::ApprovalRequest;

async fn is_closed(stream: &mut impl Port) -> bool {
    matches!(stream.read(&mut [0; 64]).await, Ok(0) | Err(_))
}

#[tokio::test]
async fn a_change_cuts_what_it_no_longer_allows_and_nothing_else() {
    let harness = Harness::new().await;
    let mut tunnel = harness.dial("a.test", 5432).await;
    let mut database = harness.server.accept().await.unwrap().0;
    database.write_all(b"1").await.unwrap();
    tunnel.read_u8().await.unwrap();
    let mut stream = harness.dial_tls(API, API).await;
    stream.write_all(post(API, "").as_bytes()).await.unwrap();
    let mut model = harness.accept_tls(API).await.unwrap();
    head(&mut model).await;
    model.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    head(&mut stream).await;

    harness.change(|access| access.broker = Broker::default());
    assert!(is_closed(&mut stream).await && is_closed(&mut model).await);
    database.write_all(b"2").await.unwrap();
    assert_eq!(tunnel.read_u8().await.unwrap(), b'2');
    harness.change(|access| access.policy = policy(&[API]));
    assert!(is_closed(&mut tunnel).await && is_closed(&mut database).await);
}

#[tokio::test]
async fn a_refusal_queues_and_a_single_yes_is_good_for_one_connection() {
    let harness = Harness::new().await;
    let ask = async || {
        let mut guest = harness.dial("b.test", 80).await;
        guest.write_all(get("b.test", "").as_bytes()).await.unwrap();
        guest
    };
    assert!(head(&mut ask().await).await.starts_with("HTTP/1.1 403"));
    let wanted = ApprovalRequest::host(&"b.test:80".parse().unwrap());
    assert_eq!(harness.proxy.log.summary().waiting[0].wanted, wanted);
    harness.proxy.allow_once(&wanted, Default::default());
    let (_guest, (mut server, _)) = (ask().await, harness.server.accept().await.unwrap());
    assert!(head(&mut server).await.starts_with("GET / "));
    assert!(head(&mut ask().await).await.starts_with("HTTP/1.1 403"));
}

#[tokio::test]
async fn a_webhook_responds_to_or_changes_a_request_and_cannot_be_done_without() {
    let harness = Harness::new().await;
    let handler = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/hook", handler.local_addr().unwrap());
    let handled = Entry { handler: Some(url.parse().unwrap()), ..Entry::new(Effect::Allow, API.parse().unwrap()) };
    let denied = Entry { paths: vec!["/admin".parse().unwrap()], ..Entry::new(Effect::Deny, API.parse().unwrap()) };
    harness.change(|access| {
        access.policy = Policy::new([handled, denied].iter().flat_map(|entry| entry.rules("test", &|_| vec![])))
    });
    let ask = async || {
        let mut guest = harness.dial_tls(API, API).await;
        guest.write_all(post(API, "").as_bytes()).await.unwrap();
        guest
    };
    let answered = async |json: &str| {
        let (guest, (mut call, _)) = (ask().await, handler.accept().await.unwrap());
        let (_, mut question) = (head(&mut call).await, String::new());
        while !question.ends_with("\"body\":\"\"}") {
            question.push(call.read_u8().await.unwrap().into());
        }
        assert!(question.contains(PLACEHOLDER) && !question.contains(KEY));
        call.write_all(format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{json}", json.len()).as_bytes())
            .await
            .unwrap();
        guest
    };
    assert!(head(&mut answered(r#"{"action":"respond","status":418}"#).await).await.starts_with("HTTP/1.1 418"));
    for refused in [r#"{"action":"continue","path":"/admin"}"#, "nonsense"] {
        assert!(head(&mut answered(refused).await).await.starts_with("HTTP/1.1 403"));
    }
    let _guest = answered(r#"{"action":"continue","path":"/other","headers":{"x-new":"1"}}"#).await;
    let sent = head(&mut harness.accept_tls(API).await.unwrap()).await;
    assert!(sent.starts_with("POST /other ") && sent.contains("x-new: 1") && sent.contains(KEY), "{sent}");
    drop(handler);
    assert!(head(&mut ask().await).await.starts_with("HTTP/1.1 403"));
}
