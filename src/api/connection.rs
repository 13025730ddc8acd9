//! Accepts connections, and serves TLS and HTTP on each.

use crate::Settings;
use crate::address::{Client, Listener, Tls};
use crate::auth::LocalIp;
use crate::write_timeout::{CLIENT_TIMEOUT, WriteTimeout};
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

/// Further connections wait in the listen backlog.
const MAX_CONNECTIONS: usize = 512;
/// A client that is still sending a refused body would otherwise lose the response to a reset.
const LINGER: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub async fn accept(listener: &Listener, router: Router, settings: &Settings) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        match listener.accept().await {
            Ok(client) => {
                let router = router.clone();
                let tls = settings.tls.clone();
                tokio::spawn(async move {
                    serve(client, router, tls).await;
                    drop(permit);
                });
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
            }
        }
    }
}

/// Returns once the client has hung up. hyper notices that only when it reads, which it does not while it has unused bytes.
async fn wait_for_hangup(socket: OwnedFd) -> std::io::Result<()> {
    // It is only watched, so its family does not matter.
    let socket = UnixStream::from_std(socket.into())?;
    while !socket.ready(Interest::READABLE).await?.is_read_closed() {
        // The error is our own, and only clears the readiness.
        let _ = socket.try_io(Interest::READABLE, || Err::<(), _>(std::io::ErrorKind::WouldBlock.into()));
    }
    // A last request may still be on its way to a route.
    tokio::time::sleep(LINGER).await;
    Ok(())
}

async fn serve(Client { stream, socket, local_ip }: Client, router: Router, tls: Option<Tls>) {
    let client = WriteTimeout::new(stream);
    let mut client: Box<dyn Port> = match tls {
        Some(Tls(acceptor)) => match timeout(CLIENT_TIMEOUT, acceptor.accept(client)).await {
            Ok(Ok(client)) => Box::new(client),
            Ok(Err(error)) => return tracing::warn!("a TLS handshake failed: {error}"),
            Err(_) => return tracing::warn!("a TLS handshake timed out"),
        },
        None => Box::new(client),
    };
    let router = TowerToHyperService::new(router);
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(LocalIp(local_ip));
        router.call(request)
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(CLIENT_TIMEOUT).max_buf_size(128 << 10);
    tokio::select! {
        served = http.serve_connection(TokioIo::new(&mut client), service) => match served {
            Ok(()) => {}
            // hyper's message names the kind of failure, and quotes nothing of the request.
            Err(error) if error.is_timeout() => tracing::debug!("closing an idle connection: {error}"),
            Err(error) => tracing::warn!("a connection failed: {error}"),
        },
        Ok(()) = wait_for_hangup(socket) => return,
    }
    let linger = async { client.shutdown().await.and(tokio::io::copy(&mut client, &mut tokio::io::sink()).await) };
    // The connection is closed next, whether or not it could be drained.
    let _ = timeout(LINGER, linger).await;
}
