//! The proxy between a scripted guest and a server on loopback, with no VM.

use super::{Access, Authority, Log, Proxy, Redirect, connection};
use crate::policy::{Effect, Entry, Policy};
use crate::protocol::channel::Port;
use crate::protocol::{self, Connect};
use crate::secret::{Broker, Secret, Service};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;

const API: &str = "api.anthropic.com";

struct Bench {
    proxy: Arc<Proxy>,
    server: TcpListener,
    /// Signs for the server, and is what the host trusts.
    world: Authority,
}

fn certificate(authority: &Authority) -> CertificateDer<'static> {
    CertificateDer::from_pem_slice(authority.pem().as_bytes()).unwrap()
}

async fn head(stream: &mut (impl Port + ?Sized)) -> String {
    let mut bytes = Vec::new();
    while !bytes.ends_with(b"\r\n\r\n") {
        bytes.push(stream.read_u8().await.unwrap());
    }
    String::from_utf8(bytes).unwrap()
}

impl Bench {
    /// Allows `a.test` and the API, and sends `a.test`, `b.test` and the API to the server.
    async fn new() -> Self {
        let (server, world) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Authority::temporary().unwrap());
        let to = server.local_addr().unwrap();
        let rules = ["a.test", API]
            .iter()
            .flat_map(|host| Entry::new(Effect::Allow, host.parse().unwrap()).rules("test", &|_| vec![]));
        let access = Arc::new(Access {
            policy: Policy { rules: rules.collect() },
            broker: Broker { services: vec![(Service::find("anthropic").unwrap(), Secret::new("real").ok())] },
            redirects: ["a.test", "b.test", API].map(|host| Redirect { host: host.parse().unwrap(), to }).into(),
            ..Access::default()
        });
        let source = Box::new(move || access.clone());
        let proxy = Proxy::new(
            Some("box".into()),
            source,
            Authority::temporary().unwrap(),
            &[certificate(&world)],
            Log::default(),
        );
        Self { proxy: proxy.unwrap(), server, world }
    }

    async fn dial(&self, host: &str, port: u16) -> impl Port + use<> {
        let (mut guest, stream) = tokio::io::duplex(1 << 16);
        tokio::spawn(connection::serve(self.proxy.clone(), stream));
        protocol::send(&mut guest, &Connect { host: host.into(), port }).await.unwrap();
        guest
    }

    /// Trusts only the sandbox's CA, so it succeeds only if the proxy opened the connection.
    async fn dial_tls(&self, host: &str, server_name: &'static str) -> impl Port + use<> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add(certificate(&self.proxy.authority)).unwrap();
        let config =
            rustls::ClientConfig::builder_with_provider(crate::roots::provider()).with_safe_default_protocol_versions();
        let connector = tokio_rustls::TlsConnector::from(Arc::new(
            config.unwrap().with_root_certificates(roots).with_no_client_auth(),
        ));
        connector.connect(server_name.try_into().unwrap(), self.dial(host, 443).await).await.unwrap()
    }

    async fn accept_tls(&self, name: &str) -> std::io::Result<impl Port + use<>> {
        let acceptor = tokio_rustls::TlsAcceptor::from(self.world.server(name).unwrap());
        acceptor.accept(self.server.accept().await?.0).await
    }
}

fn post(host: &str, extra: &str) -> String {
    format!("POST /v1/messages HTTP/1.1\r\nhost: {host}\r\nx-api-key: sbx-placeholder-anthropic\r\n{extra}\r\n")
}

#[tokio::test]
async fn an_event_reaches_the_guest_before_the_server_sends_the_next() {
    let bench = Bench::new().await;
    let mut guest = bench.dial_tls(API, API).await;
    guest.write_all(post(API, "").as_bytes()).await.unwrap();
    let mut server = bench.accept_tls(API).await.unwrap();
    assert!(head(&mut server).await.contains("x-api-key: real\r\n"));
    server.write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n").await.unwrap();
    head(&mut guest).await;
    for event in ["one", "two"] {
        server.write_all(format!("5\r\n{event}\r\n\r\n").as_bytes()).await.unwrap();
        assert!(head(&mut guest).await.contains(event));
    }
}

#[tokio::test]
async fn a_websocket_gets_the_key_and_then_flows_both_ways() {
    let bench = Bench::new().await;
    let upgrade = "connection: upgrade\r\nupgrade: websocket\r\n";
    let mut guest = bench.dial_tls(API, API).await;
    guest.write_all(post(API, upgrade).replace("POST", "GET").as_bytes()).await.unwrap();
    let mut server = bench.accept_tls(API).await.unwrap();
    assert!(head(&mut server).await.contains("x-api-key: real\r\n"));
    server.write_all(format!("HTTP/1.1 101 Switching Protocols\r\n{upgrade}\r\ns").as_bytes()).await.unwrap();
    assert!(head(&mut guest).await.starts_with("HTTP/1.1 101"));
    guest.write_all(b"g").await.unwrap();
    assert_eq!((guest.read_u8().await.unwrap(), server.read_u8().await.unwrap()), (b's', b'g'));
}

#[tokio::test]
async fn the_key_is_not_sent_to_a_server_with_another_hosts_certificate() {
    let bench = Bench::new().await;
    let mut guest = bench.dial_tls(API, API).await;
    guest.write_all(post(API, "").as_bytes()).await.unwrap();
    assert!(bench.accept_tls("a.test").await.is_err());
    assert!(head(&mut guest).await.starts_with("HTTP/1.1 502"));
}

#[tokio::test]
async fn the_dialled_name_the_server_name_and_every_host_must_agree() {
    let bench = Bench::new().await;
    for (dialled, server_name, host) in
        [(API, API, "b.test"), (API, "b.test", API), ("a.test", "b.test", "b.test"), ("b.test", "b.test", "b.test")]
    {
        let mut guest = bench.dial_tls(dialled, server_name).await;
        guest.write_all(post(host, "").as_bytes()).await.unwrap();
        assert!(head(&mut guest).await.starts_with("HTTP/1.1 403"), "{dialled} {server_name} {host}");
    }
    let log = bench.proxy.log.summary();
    assert_eq!((log.allowed.len(), log.blocked.len()), (0, 4));

    let bench = Bench::new().await;
    let mut guest = bench.dial("a.test", 80).await;
    guest.write_all(b"GET / HTTP/1.1\r\nhost: a.test\r\n\r\n").await.unwrap();
    let mut server = bench.server.accept().await.unwrap().0;
    head(&mut server).await;
    server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    assert!(head(&mut guest).await.starts_with("HTTP/1.1 204"));
    guest.write_all(b"GET http://b.test/ HTTP/1.1\r\nhost: a.test\r\n\r\n").await.unwrap();
    assert!(head(&mut guest).await.starts_with("HTTP/1.1 403"));
}

#[tokio::test]
async fn another_protocol_is_tunnelled_and_a_reply_after_the_clients_end_arrives() {
    let bench = Bench::new().await;
    let mut guest = bench.dial("a.test", 22).await;
    let mut server = bench.server.accept().await.unwrap().0;
    server.write_all(b"!").await.unwrap();
    assert_eq!(guest.read_u8().await.unwrap(), b'!');
    guest.write_all(b"question").await.unwrap();
    guest.shutdown().await.unwrap();
    let mut text = String::new();
    server.read_to_string(&mut text).await.unwrap();
    server.write_all(b", answer").await.unwrap();
    drop(server);
    guest.read_to_string(&mut text).await.unwrap();
    assert_eq!(text, "question, answer");
}
