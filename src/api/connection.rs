//! Takes connections, and speaks TLS and HTTP on each.

use crate::Settings;
use crate::address::{Client, Listener, Tls};
use crate::auth::Dialled;
use crate::write_timeout::{TIMEOUT, WriteTimeout};
use axum::Router;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use sbx_protocol::channel::Port;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;

/// Further ones wait their turn.
const MAX_CONNECTIONS: usize = 512;
/// A client that is still sending a refused body would lose the refusal to a reset.
const LINGER: Duration = Duration::from_secs(2);

pub async fn accept(listener: &Listener, router: Router, settings: &Settings) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        match listener.accept().await {
            Ok(client) => {
                let (router, tls) = (router.clone(), settings.tls.clone());
                tokio::spawn(async move { (serve(client, router, tls).await, place).0 });
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}

/// hyper sees that only when it reads, and it does not while it has bytes that it has no use for yet.
async fn has_left(socket: OwnedFd) -> std::io::Result<()> {
    // It is only watched, so its family does not matter.
    let socket = UnixStream::from_std(socket.into())?;
    while !socket.ready(Interest::READABLE).await?.is_read_closed() {
        let _ = socket.try_io(Interest::READABLE, || Err::<(), _>(std::io::ErrorKind::WouldBlock.into()));
    }
    // A last request may still be on its way to a route.
    tokio::time::sleep(LINGER).await;
    Ok(())
}

async fn serve(Client { stream, socket, dialled }: Client, router: Router, tls: Option<Tls>) -> std::io::Result<()> {
    let client = WriteTimeout::new(stream);
    let mut client: Box<dyn Port> = match tls {
        Some(Tls(acceptor)) => Box::new(timeout(TIMEOUT, acceptor.accept(client)).await??),
        None => Box::new(client),
    };
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(Dialled(dialled));
        router.call(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(TIMEOUT).max_buf_size(128 << 10);
    tokio::select! {
        _ = http.serve_connection(TokioIo::new(&mut client), service) => {}
        Ok(()) = has_left(socket) => return Ok(()),
    }
    let linger = async { client.shutdown().await.and(tokio::io::copy(&mut client, &mut tokio::io::sink()).await) };
    timeout(LINGER, linger).await?.map(drop)
}
