//! A plain web server for the harness, and sandboxes that have a log and share a cache.

use std::collections::HashMap;
use std::net::SocketAddr;

use http_body_util::{BodyExt, Full};
use hyper_util::rt::TokioIo;
use serde_json::Value;

use super::*;
use sbx_audit::{Filter, Kind, Recorder};
use sbx_base::home::Home;
use sbx_packages::{Cache, Registries};

#[derive(Clone)]
pub struct MockServer {
    pub address: SocketAddr,
    /// By path. One that starts with `->` is a redirect.
    content: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    asked: Arc<Mutex<Vec<String>>>,
    last_request: Arc<Mutex<Option<hyper::Request<bytes::Bytes>>>>,
}

impl MockServer {
    pub async fn open() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mock = Self {
            address: listener.local_addr().unwrap(),
            content: Arc::default(),
            asked: Arc::default(),
            last_request: Arc::default(),
        };
        let shared = mock.clone();
        let service = hyper::service::service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
            let path = request.uri().path().to_owned();
            let response = hyper::Response::builder();
            lock(&shared.asked).push(path.clone());
            let response = match lock(&shared.content).get(&path).cloned() {
                Some(to) if to.starts_with(b"->") => {
                    response.status(302).header("location", &to[2..]).body(Full::default())
                }
                Some(content) => response.body(Full::<bytes::Bytes>::from(content)),
                None => response.status(404).body(Full::default()),
            };
            let last_request = shared.last_request.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await.ok();
                *lock(&last_request) = body.map(|body| hyper::Request::from_parts(head, body.to_bytes()));
                response
            }
        });
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(client), service.clone()),
                );
            }
        });
        mock
    }

    pub fn serve(&self, path: &str, content: impl AsRef<[u8]>) {
        lock(&self.content).insert(path.into(), content.as_ref().into());
    }

    pub fn last_request(&self) -> hyper::Request<bytes::Bytes> {
        lock(&self.last_request).take().unwrap()
    }

    /// The paths since the last call.
    pub fn asked(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.asked))
    }
}

pub struct TestSandbox {
    pub harness: Harness,
    pub log: sbx_audit::Log,
    pub home: tempfile::TempDir,
}

impl TestSandbox {
    /// `a.test` is allowed, and has the registries. `b.test` leads to the mock server too. `npm:locked` is in a lock file.
    pub async fn new(mock: &MockServer, cache: &tempfile::TempDir) -> Self {
        Self::trusting(mock, cache, false).await
    }

    pub async fn trusting(mock: &MockServer, cache: &tempfile::TempDir, has_own_root: bool) -> Self {
        let home = tempfile::tempdir().unwrap();
        let log = sbx_audit::Log::new(&Home::under(home.path()));
        let harness = Harness::with(
            Records {
                audit: Recorder::new(log.clone(), "box", Default::default()).into(),
                cache: Some(Cache::new(cache.path(), None)),
                is_locked: Some(Arc::new(|name| name.as_str() == "locked")),
                ..Records::default()
            },
            has_own_root,
        );
        let harness = harness.await;
        let root = |name| format!("http://a.test/{name}/").parse().ok();
        harness.change(|access| {
            access.host_overrides.iter_mut().take(2).for_each(|redirect| redirect.to = mock.address);
            access.registries = Registries {
                npm: root("npm"),
                pypi: root("simple"),
                cargo: root("cargo"),
                apt: root("debian"),
                ..Registries::default()
            };
        });
        Self { harness, log, home }
    }

    pub fn set_rules(&self, toml: &str) {
        self.harness.change(|access| access.policy.packages = sbx_base::text::parse_toml(toml, "test").unwrap());
    }

    /// The whole response, however it ends. `url` is a host and a target.
    pub async fn send(&self, method: &str, url: &str, headers: &str, body: impl AsRef<[u8]>) -> String {
        let body = body.as_ref();
        let (host, target) = url.split_at(url.find('/').unwrap());
        let mut stream = self.harness.dial(host, 80).await;
        let mut answer = Vec::new();
        let head = format!(
            "{method} {target} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n",
            body.len()
        );
        // The proxy may refuse a request, or break a response off, halfway.
        let _ = stream.write_all(&[head.as_bytes(), body].concat()).await;
        let _ = stream.read_to_end(&mut answer).await;
        String::from_utf8_lossy(&answer).into()
    }

    pub async fn get(&self, url: &str) -> String {
        self.send("GET", url, "", "").await
    }

    pub fn records(&self, kind: Kind) -> Vec<Value> {
        let mut reader = self.log.reader(Filter { kinds: vec![kind], ..Filter::default() });
        let mut all = Vec::new();
        reader
            .read(|record| serde_json::from_str(&record.line).map(|value| all.push(value)).map_err(Into::into))
            .unwrap();
        all
    }
}

#[track_caller]
pub fn assert_has(answer: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| answer.contains(part)), "wanted {parts:?} in {:.2000}", answer);
}
