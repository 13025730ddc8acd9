//! Plays the server to the guest, so that each request can be read, or refused in words.

use super::half_close::{HalfClose, InFlight};
use super::sniff::{Protocol, Sniffer};
use super::tls_intercept::HandshakeFailure;
use super::{opaque, tls_intercept};
use crate::failure::Failure;
use crate::http::exchange::Exchange;
use crate::http::normalize::MAX_HEADERS;
use crate::http::{pipeline, refuse};
use crate::mcp;
use crate::session::{Session, State};
use crate::upstream::pool::MAX_HEAD;
use crate::upstream::version::HttpVersion;
use anyhow::Result;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::{Method, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sbx_net::body::{self, Body};
use sbx_protocol::channel::Port;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(60);
/// A refused client that waits for its server to speak should not wait long.
const REFUSED_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_STREAMS: u32 = 100;
/// What a guest may have sent on one HTTP/2 connection that no server has taken yet.
const WINDOW: u32 = 512 << 10;

pub fn first_bytes_timeout(session: &Session) -> Duration {
    let is_web_port = matches!(session.destination.port, 80 | 443);
    if session.is_refused() && !is_web_port { REFUSED_TIMEOUT } else { FIRST_BYTES_TIMEOUT }
}

pub async fn serve(mut session: Session, mut client: Sniffer<impl Port>) -> Result<()> {
    let port = session.destination.port;
    let limit = first_bytes_timeout(&session);
    // A client that says nothing has asked for nothing.
    let Ok(protocol) = timeout(limit, client.protocol(port)).await else { return Ok(()) };
    match protocol? {
        Protocol::Tls { sni } => {
            if !tls_intercept::sni_matches(sni.as_deref(), &session.destination.host) {
                session.refuse(tls_intercept::SNI_MISMATCH);
            }
            let accepted = tls_intercept::accept(&session.proxy.authority, client.rewind(), &session.destination, sni);
            let (stream, version) = match accepted.await {
                Ok(accepted) => accepted,
                Err(HandshakeFailure::Distrust) => {
                    opaque::report_distrust(&session);
                    return Ok(());
                }
                Err(HandshakeFailure::Other) => return Ok(()),
            };
            session.is_encrypted = true;
            serve_http(session, Box::new(stream), version).await
        }
        Protocol::Http => serve_http(session, Box::new(client.rewind()), HttpVersion::Http1).await,
        Protocol::Http2 => serve_http(session, Box::new(client.rewind()), HttpVersion::Http2).await,
        Protocol::Other => {
            if !session.is_refused() && client.has_spoken() {
                session.refuse(Failure::Rejected("it is not HTTP, and requests to this host must be read"));
            }
            Ok(())
        }
    }
}

async fn serve_http(mut session: Session, client: Box<dyn Port>, version: HttpVersion) -> Result<()> {
    session.version = version;
    let session = Arc::new(session);
    let requests = InFlight::default();
    let client = TokioIo::new(HalfClose::new(client, &requests));
    let service = hyper::service::service_fn(|request: Request<Incoming>| {
        let session = session.clone();
        let in_flight = requests.clone();
        async move {
            let is_head = request.method() == Method::HEAD;
            let response = respond(&session, request).await;
            // Over HTTP/2, hyper would send the body of a response of our own, and the client would see a broken stream.
            let finish = |body| body::keeping(if is_head { Body::default() } else { body }, in_flight);
            Ok::<_, Infallible>(response.map(finish))
        }
    });
    if version == HttpVersion::Http2 {
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.auto_date_header(false).max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD as u32);
        http.initial_connection_window_size(WINDOW).initial_stream_window_size(WINDOW / 2).max_send_buf_size(64 << 10);
        return Ok(http.serve_connection(client, service).await?);
    }
    let mut http = http1::Builder::new();
    // Past its own limits hyper responds by itself, and cannot say why.
    http.preserve_header_case(true).auto_date_header(false).max_buf_size(MAX_HEAD).max_headers(MAX_HEADERS * 10);
    let served = http.serve_connection(client, service).with_upgrades().await;
    if served.as_ref().is_err_and(hyper::Error::is_parse_too_large) {
        session.proxy.record_failure(&session.destination, None, &Failure::HeadTooLarge);
    }
    Ok(served?)
}

async fn respond(session: &Arc<Session>, request: Request<Incoming>) -> Response<Body> {
    let mut exchange = Exchange::from_guest(session, request);
    session.proxy.watch_placeholders(&exchange.access, &session.destination, &exchange.head);
    session.account_for();
    let result = match &session.state {
        State::Refused(failure) => return refuse::response(session, failure, None),
        State::McpGateway => mcp::serve(&mut exchange).await,
        State::Open | State::NoRule(_) | State::McpServer(_) => pipeline::run(&mut exchange).await,
    };
    refuse::on_failure(&mut exchange, result).await
}
