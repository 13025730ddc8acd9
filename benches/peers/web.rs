//! The one HTTPS server on loopback, and the one client, that every side of a proxy's comparison uses.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Empty, Full, StreamBody, combinators::BoxBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http1::SendRequest;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject};
use sbx_protocol::channel::{Channel, Port};
use sbx_protocol::{self, GuestRequest};
use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

pub const HOST: &str = "api.bench.test";
/// The server serves no request without it.
pub const KEY: &str = "sk-bench-3d9f0c1e7b5a48268e14c7a9f02b6d35";
const EVENTS: usize = 200;
const EVENT_GAP: Duration = Duration::from_millis(3);

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
/// Random, so that looking for a secret in it is real work.
static MEBIBYTE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut bytes = vec![0; 1 << 20];
    aws_lc_rs::rand::fill(&mut bytes).unwrap();
    bytes.into()
});

pub fn runtime() -> Runtime {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

pub struct Server {
    _runtime: Runtime,
    pub port: u16,
    /// As PEM.
    pub authority: String,
}

fn respond(request: &Request<Incoming>) -> Response<BoxBody<Bytes, Infallible>> {
    let response = Response::builder();
    let frame = |data| Ok(Frame::data(data));
    let has_key =
        request.headers().get("authorization").is_some_and(|value| value.as_bytes().ends_with(KEY.as_bytes()));
    match request.uri().path().split_once("/mib/") {
        _ if !has_key => response.status(401).body(Empty::new().boxed()),
        Some((_, count)) => {
            let count: usize = count.parse().unwrap();
            let body = StreamBody::new(stream::repeat(MEBIBYTE.clone()).take(count).map(frame));
            response.header("content-length", count << 20).body(BodyExt::boxed(body))
        }
        None if request.uri().path() == "/events" => {
            let events = stream::iter(0..EVENTS).then(|_| tokio::time::sleep(EVENT_GAP));
            let events = events.map(|()| format!("data: {}\n\n", EPOCH.elapsed().as_secs_f64()).into());
            response
                .header("content-type", "text/event-stream")
                .body(BodyExt::boxed(StreamBody::new(events.map(frame))))
        }
        None => response.header("content-type", "text/plain").body(Full::from(&[b'.'; 256][..]).boxed()),
    }
    .unwrap()
}

impl Server {
    pub fn start() -> Self {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, "benchmark CA");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
        let key = KeyPair::generate().unwrap();
        let leaf =
            CertificateParams::new([HOST.into(), "localhost".into()]).unwrap().signed_by(&key, &authority).unwrap();
        let config = rustls::ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let key = PrivatePkcs8KeyDer::from(key.serialize_der()).into();
        let config = config.unwrap().with_no_client_auth().with_single_cert(vec![leaf.der().clone()], key).unwrap();

        let runtime = runtime();
        let tls = tokio_rustls::TlsAcceptor::from(Arc::new(config));
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                client.set_nodelay(true).unwrap();
                let handshake = tls.accept(client);
                tokio::spawn(async {
                    let service = hyper::service::service_fn(async |request| Ok::<_, Infallible>(respond(&request)));
                    let client = TokioIo::new(handshake.await.ok()?);
                    hyper::server::conn::http1::Builder::new().serve_connection(client, service).await.ok()
                });
            }
        });
        Self { _runtime: runtime, port, authority: authority.pem() }
    }
}

/// The least that any proxy does: on a thread of its own, it copies bytes between its port and `server`.
pub fn start_relay(server: u16) -> (Runtime, u16) {
    let runtime = runtime();
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let port = listener.local_addr().unwrap().port();
    runtime.spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            client.set_nodelay(true).unwrap();
            tokio::spawn(async move {
                tokio::io::copy_bidirectional_with_sizes(&mut client, &mut dial(server).await, 1 << 18, 1 << 18).await
            });
        }
    });
    (runtime, port)
}

#[derive(Clone)]
pub enum RequestRoute {
    Direct(u16),
    /// Through an HTTP proxy on the first port, to the second.
    Proxy(u16, u16),
    Channel(Channel),
}

#[derive(Clone)]
pub struct Client {
    way: RequestRoute,
    tls: tokio_rustls::TlsConnector,
    authorization: String,
}

struct Connection(SendRequest<Empty<Bytes>>, [String; 2]);

async fn dial(port: u16) -> TcpStream {
    let stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    stream.set_nodelay(true).unwrap();
    stream
}

impl Client {
    /// It trusts `authority` alone.
    pub fn new(way: RequestRoute, authority: &str, token: &str) -> Self {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(authority.as_bytes()).flatten());
        let config = rustls::ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
        Self { way, tls: Arc::new(config).into(), authorization: format!("Bearer {token}") }
    }

    async fn connect(&self) -> Connection {
        let (stream, name, port): (Box<dyn Port>, _, _) = match self.way {
            RequestRoute::Direct(port) => (Box::new(dial(port).await), "localhost", port),
            RequestRoute::Proxy(proxy, port) => {
                let mut stream = dial(proxy).await;
                let mut head = Vec::new();
                stream.write_all(format!("CONNECT localhost:{port} HTTP/1.1\r\n\r\n").as_bytes()).await.unwrap();
                while !head.ends_with(b"\r\n\r\n") {
                    head.push(stream.read_u8().await.unwrap());
                }
                (Box::new(stream), "localhost", port)
            }
            RequestRoute::Channel(ref channel) => {
                let mut stream = channel.open().await.unwrap();
                sbx_protocol::send(&mut stream, &GuestRequest::Connect { host: HOST.into(), port: 443 }).await.unwrap();
                (Box::new(stream), HOST, 443)
            }
        };
        let stream = self.tls.connect(name.try_into().unwrap(), stream).await.unwrap();
        let (sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Connection(sender, [format!("{name}:{port}"), self.authorization.clone()])
    }

    /// The seconds that it takes to open so many `connections`, and to make so many `requests` on each, all at once.
    pub async fn load(self, connections: usize, requests: usize) -> f64 {
        let start = Instant::now();
        let all_open = Arc::new(tokio::sync::Barrier::new(connections));
        let one = |client: Self, all_open: Arc<tokio::sync::Barrier>| async move {
            let mut connection = client.connect().await;
            connection.get("/small", drop).await;
            all_open.wait().await;
            for _ in 1..requests {
                connection.get("/small", drop).await;
            }
        };
        tokio::task::JoinSet::from_iter((0..connections).map(|_| one(self.clone(), all_open.clone()))).join_all().await;
        start.elapsed().as_secs_f64()
    }

    /// The seconds of each of many requests in turn.
    pub async fn latencies(self) -> Vec<f64> {
        let mut connection = self.connect().await;
        let mut times = Vec::new();
        for _ in 0..500 {
            let start = Instant::now();
            connection.get("/small", drop).await;
            times.push(start.elapsed().as_secs_f64());
        }
        times
    }

    /// The seconds that each event of a stream was on its way.
    pub async fn delays(self) -> Vec<f64> {
        let mut text = String::new();
        let mut delays = Vec::new();
        let arrived = |piece: Bytes| {
            let now = EPOCH.elapsed().as_secs_f64();
            text.push_str(str::from_utf8(&piece).unwrap());
            while let Some((event, rest)) = text.split_once("\n\n") {
                delays.push(now - event.trim_start_matches("data: ").parse::<f64>().unwrap());
                text = rest.into();
            }
        };
        self.connect().await.get("/events", arrived).await;
        assert_eq!(delays.len(), EVENTS);
        delays
    }

    /// The seconds that it takes.
    pub async fn download(self, mebibytes: usize) -> f64 {
        let start = Instant::now();
        let mut received = 0;
        self.connect().await.get(&format!("/mib/{mebibytes}"), |piece| received += piece.len()).await;
        assert_eq!(received, mebibytes << 20);
        start.elapsed().as_secs_f64()
    }
}

impl Connection {
    async fn get(&mut self, path: &str, mut arrived: impl FnMut(Bytes)) {
        let Self(sender, [host, authorization]) = self;
        let request = Request::get(path).header("host", &*host).header("authorization", &*authorization);
        sender.ready().await.unwrap();
        let mut response = sender.send_request(request.body(Empty::new()).unwrap()).await.unwrap();
        assert_eq!(response.status(), 200);
        while let Some(frame) = response.frame().await {
            arrived(frame.unwrap().into_data().unwrap());
        }
    }
}
