//! One connection from the guest, from its wish to its end.

use super::dial::Upstream;
use super::http::Session;
use super::refusal::Failure;
use super::sniff::{Client, Protocol};
use super::{Access, Proxy};
use crate::policy::{Denial, Destination, Host, Permit, Verdict};
use crate::protocol::channel::Port;
use crate::protocol::{self, Connect, relay};
use anyhow::Result;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;

/// How long the guest may take over its wish, or over a TLS handshake.
const PATIENCE: Duration = Duration::from_secs(60);
const OTHER_NAME: &str = "its TLS server name is not the host that was dialled";

pub async fn serve(proxy: Arc<Proxy>, mut stream: impl Port) -> Result<()> {
    let wish: Connect = timeout(PATIENCE, protocol::receive(&mut stream, protocol::MAX_FROM_GUEST)).await??;
    let Ok(host) = wish.host.parse() else {
        let shown = wish.host.chars().take(253).flat_map(char::escape_default).collect();
        proxy.log.block(shown, wish.port, "it is not a valid host name".into());
        return Ok(());
    };
    let destination = Destination { host, port: wish.port };
    let access = (proxy.access)();
    let verdict = access.policy.decide(&destination, &proxy.links());
    let (session, client) = (Session::new(proxy, destination), Client::new(stream));
    match verdict {
        Verdict::Denied(denial) => open(session.refused(Failure::Denied(denial)), client).await,
        Verdict::Allowed(permit) if !access.broker.covers(&session.destination.host) => {
            tunnel(session, client, &permit, &access).await
        }
        Verdict::Allowed(_) | Verdict::PerRequest => open(session, client).await,
    }
}

fn agrees(server_name: Option<&str>, host: &Host) -> bool {
    server_name.is_none_or(|name| name.parse::<Host>().is_ok_and(|name| name == *host))
}

/// Carries the bytes unread, once the start of them has been checked.
async fn tunnel(session: Session, mut client: Client<impl Port>, permit: &Permit, access: &Access) -> Result<()> {
    let Upstream { stream, reach } = match session.proxy.dialler.dial(permit, access).await {
        Ok(upstream) => upstream,
        Err(failure @ Failure::Unreachable(_)) => {
            session.proxy.log.allow(&session.destination, permit.rule());
            return open(session.refused(failure), client).await;
        }
        Err(failure) => return open(session.refused(failure), client).await,
    };
    // In SSH, SMTP and MySQL the server may speak first.
    let mut server = Client::new(stream);
    let protocol = tokio::select! {
        biased;
        spoke = client.speaks() => { spoke?; client.protocol(session.destination.port).await? }
        spoke = server.speaks() => { spoke?; Protocol::Other }
    };
    match protocol {
        Protocol::Tls { server_name } if !agrees(server_name.as_deref(), &session.destination.host) => {
            open(session.refused(Failure::Irregular(OTHER_NAME)), client).await
        }
        Protocol::Http => {
            session.dialled(Upstream { stream: Box::new(server.rewind()), reach }).serve(client.rewind()).await
        }
        Protocol::Tls { .. } | Protocol::Other => {
            session.proxy.log.allow(&session.destination, permit.rule());
            Ok(relay::join(client.rewind(), server.rewind()).await?)
        }
    }
}

/// Answers as the server would, so that each request can be read, or refused in words.
async fn open(mut session: Session, mut client: Client<impl Port>) -> Result<()> {
    // A refused client that waits for its server to speak should not wait long.
    let is_web = matches!(session.destination.port, 80 | 443);
    let patience = if session.is_refused() && !is_web { Duration::from_secs(2) } else { PATIENCE };
    match timeout(patience, client.protocol(session.destination.port)).await {
        Ok(Ok(Protocol::Tls { server_name })) => {
            if !agrees(server_name.as_deref(), &session.destination.host) {
                session = session.refused(Failure::Irregular(OTHER_NAME));
            }
            let config =
                session.proxy.authority.server(&server_name.unwrap_or_else(|| session.destination.host.bare()))?;
            let stream = timeout(PATIENCE, tokio_rustls::TlsAcceptor::from(config).accept(client.rewind())).await??;
            session.encrypted().serve(stream).await
        }
        Ok(Ok(Protocol::Http)) => session.serve(client.rewind()).await,
        _ => {
            session.refused(Failure::Denied(Denial::NoRuleForRequest));
            Ok(())
        }
    }
}
