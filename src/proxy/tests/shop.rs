//! A plain web server for the bench, and sandboxes that have a log and share a cache.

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
pub struct Shop {
    pub address: SocketAddr,
    /// By path. One that starts with `->` is a redirect.
    goods: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    asked: Arc<Mutex<Vec<String>>>,
}

impl Shop {
    pub async fn open() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let shop = Self { address: listener.local_addr().unwrap(), goods: Arc::default(), asked: Arc::default() };
        let keeper = shop.clone();
        let service = hyper::service::service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
            let (path, response) = (request.uri().path().to_owned(), hyper::Response::builder());
            lock(&keeper.asked).push(path.clone());
            let response = match lock(&keeper.goods).get(&path).cloned() {
                Some(to) if to.starts_with(b"->") => {
                    response.status(302).header("location", &to[2..]).body(Full::default())
                }
                Some(goods) => response.body(Full::<bytes::Bytes>::from(goods)),
                None => response.status(404).body(Full::default()),
            };
            async move { (request.collect().await.is_ok(), response).1 }
        });
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(client), service.clone()),
                );
            }
        });
        shop
    }

    pub fn stock(&self, path: &str, goods: impl AsRef<[u8]>) {
        lock(&self.goods).insert(path.into(), goods.as_ref().into());
    }

    /// The paths since the last call.
    pub fn asked(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.asked))
    }
}

pub struct Customer {
    pub bench: Bench,
    pub log: sbx_audit::Log,
    pub home: tempfile::TempDir,
}

impl Customer {
    /// `a.test` is allowed, and has the registries. `b.test` leads to the shop too. `npm:locked` is in a lock file.
    pub async fn new(shop: &Shop, cache: &tempfile::TempDir) -> Self {
        Self::trusting(shop, cache, false).await
    }

    pub async fn trusting(shop: &Shop, cache: &tempfile::TempDir, has_own_root: bool) -> Self {
        let home = tempfile::tempdir().unwrap();
        let log = sbx_audit::Log::new(&Home::under(home.path()));
        let bench = Bench::with(
            Records {
                audit: Recorder::new(log.clone(), "box", Default::default()).into(),
                cache: Some(Cache::new(cache.path(), None)),
                is_locked: Some(Arc::new(|name| name.as_str() == "locked")),
                ..Records::default()
            },
            has_own_root,
        );
        let (bench, root) = (bench.await, |name| format!("http://a.test/{name}/").parse().ok());
        bench.change(|access| {
            access.redirects.iter_mut().take(2).for_each(|redirect| redirect.to = shop.address);
            access.registries = Registries {
                npm: root("npm"),
                pypi: root("simple"),
                cargo: root("cargo"),
                apt: root("debian"),
                ..Registries::default()
            };
        });
        Self { bench, log, home }
    }

    pub fn set_rules(&self, toml: &str) {
        self.bench.change(|access| access.policy.packages = sbx_base::text::parse_toml(toml, "test").unwrap());
    }

    /// The whole answer, however it ends. `place` is a host and a target.
    pub async fn send(&self, method: &str, place: &str, headers: &str, body: &str) -> String {
        let (host, target) = place.split_at(place.find('/').unwrap());
        let (mut stream, mut answer) = (self.bench.dial(host, 80).await, Vec::new());
        let head = format!(
            "{method} {target} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\ncontent-length: {}\r\n{headers}\r\n",
            body.len()
        );
        let _ = (stream.write_all((head + body).as_bytes()).await, stream.read_to_end(&mut answer).await);
        String::from_utf8_lossy(&answer).into()
    }

    pub async fn get(&self, place: &str) -> String {
        self.send("GET", place, "", "").await
    }

    pub fn records(&self, kind: Kind) -> Vec<Value> {
        let (mut reader, mut all) = (self.log.reader(Filter { kinds: vec![kind], ..Filter::default() }), Vec::new());
        reader
            .read(|record| serde_json::from_str(&record.line).map(|value| all.push(value)).map_err(Into::into))
            .unwrap();
        all
    }
}

#[track_caller]
pub fn says(answer: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| answer.contains(part)), "wanted {parts:?} in {:.2000}", answer);
}
