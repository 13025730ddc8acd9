//! Relays a connection's bytes unread, unless the start of them shows that they must be read.

use super::sniff::{Protocol, Sniffer};
use super::{http_server, tls_intercept};
use crate::access::Access;
use crate::diagnostics::log_failure;
use crate::failure::Failure;
use crate::session::Session;
use crate::upstream::dial::{DialMode, Upstream};
use crate::upstream::meter::Metered;
use crate::upstream::pool::Pool;
use anyhow::Result;
use sbx_policy::{Permit, Verdict};
use sbx_protocol::channel::Port;
use sbx_protocol::relay;

pub async fn serve(
    mut session: Session,
    mut client: Sniffer<impl Port>,
    permit: &Permit,
    access: &Access,
) -> Result<()> {
    let to = session.destination.clone();
    let Upstream { stream, endpoint } = match session.proxy.dialer.dial(permit, access, DialMode::Bytes).await {
        Ok(upstream) => upstream,
        Err(failure) => {
            note_failed_dial(&mut session, permit, failure);
            return http_server::serve(session, client).await;
        }
    };
    // In SSH, SMTP and MySQL the server may speak first.
    let mut server = Sniffer::new(stream);
    let protocol = tokio::select! {
        biased;
        spoke = client.speaks() => { spoke?; client.protocol(to.port).await? }
        spoke = server.speaks() => { spoke?; Protocol::Other }
    };
    let is_tls = matches!(protocol, Protocol::Tls { .. });
    let must_be_read = match protocol {
        Protocol::Tls { sni } if !tls_intercept::sni_matches(sni.as_deref(), &to.host) => {
            session.refuse(tls_intercept::SNI_MISMATCH);
            drop(server);
            return http_server::serve(session, client).await;
        }
        Protocol::Tls { .. } => tls_intercept::is_needed(access, &to),
        Protocol::Http | Protocol::Http2 => true,
        Protocol::Other => false,
    };
    if must_be_read {
        session.pool = Pool::with(Upstream { stream: Box::new(server.rewind()), endpoint });
        return http_server::serve(session, client).await;
    }

    let span = match session.proxy.record_start(access, permit, None, &[]).await {
        Ok(span) => span,
        Err(failure) => {
            session.refuse(failure);
            return http_server::serve(session, client).await;
        }
    };
    // A secret that is added later needs the client to come again, on a connection that is intercepted.
    // A registry's link to this host has the same effect and changes no setting, so this is always checked at once.
    let watch = session.watch(None, move |access, grants| match access.policy.decide(&to, grants) {
        Verdict::Allowed(permit) => {
            endpoint.is_allowed(&access.policy, &permit) && !(is_tls && tls_intercept::is_needed(access, &to))
        }
        _ => false,
    });
    let _watch = watch?;
    let server = Metered { stream: Box::new(server.rewind()), meter: span.meter.clone() };
    Ok(relay::join(client.rewind(), server).await?)
}

fn note_failed_dial(session: &mut Session, permit: &Permit, failure: Failure) {
    if let Failure::Unreachable(_) = failure {
        session.proxy.record_unreachable(permit, None, &failure);
        // A proxy that refuses a tunnel to this port may still carry plain HTTP.
        if session.proxy.dialer.uses_proxy(&session.destination) {
            return log_failure(&session.destination, &failure);
        }
    }
    session.refuse(failure);
}
