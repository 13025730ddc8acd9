//! Stands in for the remote services: HTTPS on loopback, under a CA of its own.

use crate::model;
use crate::rig::Rig;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::{Request, Response};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::pki_types::PrivatePkcs8KeyDer;
use serde_json::Value;
use std::sync::{Arc, Mutex};

pub const KEY: &str = "sk-real-6f1c9e0b7a2d4c58-never-in-a-guest";
const HOSTS: [&str; 5] = ["api.anthropic.com", "api.openai.com", "allowed.test", "denied.test", "unlisted.test"];

/// A request that arrived.
#[derive(Clone, Debug)]
pub struct Seen {
    pub credential: String,
    pub status: u16,
}

type Log = Arc<Mutex<Vec<Seen>>>;

pub struct Mock {
    _runtime: tokio::runtime::Runtime,
    log: Log,
    pub port: u16,
}

/// The server's settings, and the CA as PEM.
fn identity() -> (rustls::ServerConfig, String) {
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "mock CA");
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let (authority, key) =
        (CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap(), KeyPair::generate().unwrap());
    let leaf = CertificateParams::new(HOSTS.map(String::from)).unwrap().signed_by(&key, &authority).unwrap();
    let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    (
        config
            .with_single_cert(vec![leaf.der().clone()], PrivatePkcs8KeyDer::from(key.serialize_der()).into())
            .unwrap(),
        authority.pem(),
    )
}

async fn answer(request: Request<Incoming>, command: &str, log: Log) -> hyper::Result<Response<Full<Bytes>>> {
    let (head, body) = request.into_parts();
    let body: Value = serde_json::from_slice(&body.collect().await?.to_bytes()).unwrap_or_default();
    let credential = ["x-api-key", "authorization"]
        .iter()
        .find_map(|name| head.headers.get(*name)?.to_str().ok())
        .unwrap_or_default();
    let mut log = log.lock().unwrap();
    let (status, events) = match head.uri.path() {
        _ if credential.trim_start_matches("Bearer ") != KEY => (401, Vec::new()),
        "/v1/messages" => (200, model::messages(&body, command, log.len())),
        "/v1/responses" => (200, model::responses(&body, command, log.len())),
        _ => (404, Vec::new()),
    };
    log.push(Seen { credential: credential.into(), status });
    let stream: String =
        events.iter().map(|event| format!("event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap())).collect();
    Ok(Response::builder().status(status).header("content-type", "text/event-stream").body(stream.into()).unwrap())
}

impl Mock {
    /// Has `rig` trust it. An agent that asks it anything is told to run `command`.
    pub fn start(rig: &mut Rig, command: &'static str) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let ((config, authority), log, port) = (identity(), Log::default(), listener.local_addr().unwrap().port());
        let (tls, shared) = (tokio_rustls::TlsAcceptor::from(Arc::new(config)), log.clone());
        runtime.spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                let (handshake, log) = (tls.accept(client), shared.clone());
                tokio::spawn(async move {
                    let (client, service) = (
                        handshake.await.ok()?,
                        hyper::service::service_fn(|request| answer(request, command, log.clone())),
                    );
                    hyper::server::conn::http1::Builder::new()
                        .serve_connection(hyper_util::rt::TokioIo::new(client), service)
                        .await
                        .ok()
                });
            }
        });
        // Behind an inspecting proxy, the registries need the host's roots too.
        let host_roots = std::env::var_os("SSL_CERT_FILE").and_then(|path| std::fs::read_to_string(path).ok());
        rig.write("../roots.pem", &(authority + &host_roots.unwrap_or_default()));
        rig.env.push(("SSL_CERT_FILE", rig.root.join("roots.pem").to_str().unwrap().into()));
        Self { _runtime: runtime, log, port }
    }

    /// Sends each of its names to it. That allows none of them.
    pub fn flags(&self) -> String {
        HOSTS.map(|host| format!("--add-host {host}=127.0.0.1:{}", self.port)).join(" ")
    }

    pub fn requests(&self) -> Vec<Seen> {
        self.log.lock().unwrap().clone()
    }
}
