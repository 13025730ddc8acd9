//! One connection from the guest, from its wish to its end.

mod tls_intercept;

use crate::audit::UNLOGGED;
use crate::diagnostics::{error_summary, is_hang_up, log_failure};
use crate::refusal::Failure;
use crate::session::{Session, Version};
use crate::sniff::{Client, Protocol};
use crate::upstream::dial::{DialMode, Upstream};
use crate::upstream::meter::Metered;
use crate::{Access, ApprovalRequest, Proxy, mcp, packages, ssh_agent};
use anyhow::Result;
use sbx_audit::{Event, Kind};
use sbx_net::{Destination, Host};
use sbx_policy::{Denial, Permit, Verdict};
use sbx_protocol::channel::Port;
use sbx_protocol::{GuestRequest, relay};
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;
use tracing::{debug, info, warn};

/// How long the guest may take over its wish, or over a TLS handshake.
const PATIENCE: Duration = Duration::from_secs(60);
const OTHER_NAME: &str = "its TLS server name is not the host that was dialled";

pub async fn serve(proxy: Arc<Proxy>, stream: impl Port) {
    if let Err(error) = dispatch(proxy, stream).await {
        log_end("the proxy", &error);
    }
}

/// Clients hang up in many ways, none of which is worth a warning.
fn log_end(peer: impl std::fmt::Display, error: &anyhow::Error) {
    let is_ordinary = error.chain().any(|cause| {
        cause.downcast_ref().is_some_and(is_hang_up)
            || cause.downcast_ref::<hyper::Error>().is_some_and(|error| !error.is_parse())
    });
    if is_ordinary {
        debug!("the guest's connection to {peer} closed: {}", error_summary(error));
    } else {
        warn!("the guest's connection to {peer} failed: {}", error_summary(error));
    }
}

async fn dispatch(proxy: Arc<Proxy>, mut stream: impl Port) -> Result<()> {
    let (host, port) =
        match timeout(PATIENCE, sbx_protocol::receive(&mut stream, sbx_protocol::MAX_FROM_GUEST)).await?? {
            GuestRequest::Connect { host, port } => (host, port),
            GuestRequest::SshAgent => {
                if let Err(error) = ssh_agent::serve(&proxy, stream).await {
                    log_end("the SSH agent", &error);
                }
                return Ok(());
            }
            GuestRequest::LookedUp(names) => {
                proxy.looked_up(&names);
                return Ok(());
            }
        };
    let Some(parsed) = host.parse().ok().filter(|_| port != 0) else {
        let (host, reason) =
            (String::from_iter(host.chars().take(253).flat_map(char::escape_default)), "it is not a valid host name");
        proxy.audit.record(Event::new(Kind::Connection, "open").with("host", &host).with("port", port).denied(reason));
        info!("refused {host}:{port}: {reason}");
        proxy.log.block(host, port, reason.into());
        return Ok(());
    };
    let (session, client) = (Session::new(proxy, Destination { host: parsed, port }), Client::new(stream));
    let to = session.destination.clone();
    match session.cut.clone().run_until_cancelled(decide(session, client)).await {
        Some(Ok(())) => debug!("the guest's connection to {to} closed"),
        Some(Err(error)) => log_end(&to, &error),
        None => info!("cut the guest's connection to {to}, which is no longer allowed"),
    }
    Ok(())
}

async fn decide(session: Session, client: Client<impl Port>) -> Result<()> {
    if session.proxy.audit.problem().is_some() {
        return open(session.refused(UNLOGGED), client).await;
    } else if mcp::is_gateway(&session.destination) {
        return open(session, client).await;
    }
    session.take_pass(&ApprovalRequest::host(&session.destination));
    let (access, to) = (session.access(), session.destination.clone());
    session.proxy.watch_name(&access, &to.host, false);
    let verdict = access.policy.decide(&to, &session.proxy.links());
    let denied = to.clone();
    let _lease = (!matches!(verdict, Verdict::Denied(_))).then(|| {
        session.lease(move |access, links| !matches!(access.policy.decide(&denied, links), Verdict::Denied(_)))
    });
    match verdict {
        // Its request may yet turn out to be a download that a registry links to.
        Verdict::Denied(Denial::NoRule) => open(session.unless_heard(Denial::NoRule), client).await,
        Verdict::Denied(denial) => open(session.refused(Failure::Denied(denial)), client).await,
        Verdict::Allowed(_) if packages::is_file_host(&session, &access).await => open(session, client).await,
        Verdict::Allowed(_) if to.port == 80 || (to.port == 443 && access.broker.covers(&to)) => {
            open(session, client).await
        }
        Verdict::Allowed(permit) => tunnel(session, client, &permit, &access).await,
        Verdict::PerRequest => open(session, client).await,
    }
}

fn agrees(server_name: Option<&str>, host: &Host) -> bool {
    server_name.is_none_or(|name| name.parse::<Host>().is_ok_and(|name| name == *host))
}

fn opens_tls(access: &Access, destination: &Destination) -> bool {
    access.opens_all || access.broker.covers(destination) || packages::is_registry(&access.registries, destination)
}

/// Carries the bytes unread, unless the start of them shows that they must be read.
async fn tunnel(session: Session, mut client: Client<impl Port>, permit: &Permit, access: &Access) -> Result<()> {
    let (dialer, to) = (&session.proxy.dialer, session.destination.clone());
    let Upstream { stream, place } = match dialer.dial(permit, access, DialMode::Bytes).await {
        Ok(upstream) => upstream,
        Err(failure @ Failure::Unreachable(_)) => {
            session.proxy.unreached(permit, None, &failure);
            // A proxy that refuses a tunnel to this port may still carry plain HTTP.
            if dialer.uses_proxy(&to) {
                log_failure(&to, &failure);
                return open(session, client).await;
            }
            return open(session.refused(failure), client).await;
        }
        Err(failure) => return open(session.refused(failure), client).await,
    };
    // In SSH, SMTP and MySQL the server may speak first.
    let mut server = Client::new(stream);
    let protocol = tokio::select! {
        biased;
        spoke = client.speaks() => { spoke?; client.protocol(to.port).await? }
        spoke = server.speaks() => { spoke?; Protocol::Other }
    };
    let is_tls = matches!(protocol, Protocol::Tls { .. });
    match protocol {
        Protocol::Tls { server_name } if !agrees(server_name.as_deref(), &to.host) => {
            open(session.refused(Failure::Irregular(OTHER_NAME)), client).await
        }
        Protocol::Tls { .. } | Protocol::Other if !(is_tls && opens_tls(access, &to)) => {
            let passage = match session.proxy.pass(access, permit, None, &[]) {
                Ok(passage) => passage,
                Err(failure) => return open(session.refused(failure), client).await,
            };
            let address = place.address;
            // A secret that is added later needs the client to come again, on a connection that is opened.
            let _lease = session.lease(move |access, links| match access.policy.decide(&to, links) {
                Verdict::Allowed(permit) => {
                    address.is_allowed(&access.policy, &permit) && !(is_tls && opens_tls(access, &to))
                }
                _ => false,
            });
            Ok(relay::join(client.rewind(), Metered(Box::new(server.rewind()), passage.meter.clone())).await?)
        }
        _ => open(session.dialled(Upstream { stream: Box::new(server.rewind()), place }), client).await,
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
            let (authority, to) = (&session.proxy.authority, &session.destination);
            let Some(stream) = tls_intercept::accept(authority, client.rewind(), to, server_name).await else {
                return Ok(());
            };
            let version = Version::of_alpn(stream.get_ref().1.alpn_protocol());
            session.encrypted().serve(stream, version).await
        }
        Ok(Ok(Protocol::Http)) => session.serve(client.rewind(), Version::One).await,
        Ok(Ok(Protocol::Http2)) => session.serve(client.rewind(), Version::Two).await,
        Ok(Ok(Protocol::Other)) if !session.is_refused() && client.has_spoken() => {
            session.refused(Failure::Irregular("it is not HTTP, and requests to this host must be read"));
            Ok(())
        }
        Ok(Err(error)) => Err(error.into()),
        Ok(Ok(Protocol::Other)) | Err(_) => Ok(()),
    }
}
