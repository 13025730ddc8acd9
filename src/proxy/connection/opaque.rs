//! Asks the user about a connection whose requests cannot be read, such as SSH's or PostgreSQL's.

use super::no_rule::NoRuleConnection;
use super::sniff::{Protocol, Sniffer};
use super::{half_close, http_server, tls_intercept};
use crate::approval::{ApprovalRequest, Attempt, Outcome};
use crate::failure::{Failure, Subject};
use crate::session::{Session, State};
use anyhow::Result;
use sbx_policy::{Denial, Verdict};
use sbx_protocol::channel::Port;
use tokio::time::{sleep, timeout};

fn verdict(session: &Session) -> Verdict {
    let access = session.snapshot();
    access.policy.decide(&session.destination, &session.proxy.grants())
}

/// Whether a rule for the whole host is all that it lacks.
fn lacks_rule(session: &Session) -> bool {
    let to = &session.destination;
    let access = session.snapshot();
    match verdict(session) {
        Verdict::Denied(denial) => denial == Denial::NoRule,
        Verdict::PerRequest => !tls_intercept::is_needed(&access, to) && access.policy.could_tunnel(to),
        Verdict::Allowed(_) => false,
    }
}

/// Looks at the first bytes of a connection that would not be tunnelled. Returns whether there is still one to serve.
pub async fn hold(session: &mut Session, client: &mut Sniffer<impl Port>) -> Result<bool> {
    match verdict(session) {
        Verdict::Denied(Denial::NoRule) => {
            session.state = State::NoRule(NoRuleConnection::open(&session.proxy, &session.destination));
        }
        Verdict::PerRequest => {}
        _ => return Ok(true),
    }
    let to = session.destination.clone();
    let wanted = ApprovalRequest::host(&to);
    let protocol =
        timeout(http_server::first_bytes_timeout(session), client.protocol(to.port)).await.ok().transpose()?;
    let is_opaque = match &protocol {
        // In MySQL and SMTP the server speaks first.
        None => session.is_refused() && !matches!(to.port, 80 | 443),
        Some(Protocol::Other) => client.has_spoken(),
        // That a client does not trust the CA shows only once its handshake has failed, so it is its retry that waits.
        Some(Protocol::Tls { .. }) => {
            session.is_refused() && session.proxy.queue.attempt(&wanted) == Some(Attempt::Opaque)
        }
        Some(Protocol::Http | Protocol::Http2) => false,
    };
    if !is_opaque {
        return Ok(protocol.is_some());
    }
    let subject = Subject { destination: &to, request: None };
    let access = session.snapshot();
    if !lacks_rule(session) || session.proxy.is_noise(subject) {
        return Ok(true);
    }

    let mut is_abandoned = false;
    if let Some(wait) = session.ask(&access, &wanted, Attempt::Opaque) {
        let gives_up = async {
            client.ends().await;
            sleep(half_close::GRACE).await;
        };
        tokio::select! {
            outcome = wait.end() => if let Outcome::AllowedOnce(extent) = outcome {
                session.approve_once(&wanted, &extent);
            },
            () = gives_up => is_abandoned = true,
        }
    }
    // A client of TLS may trust the CA after all, and can then be told why.
    let can_be_told = matches!(protocol, Some(Protocol::Tls { .. }));
    if !is_abandoned && (can_be_told || !lacks_rule(session)) {
        return Ok(true);
    }
    session.account_for();
    let denial = if session.is_refused() { Denial::NoRule } else { Denial::NoRuleForRequest };
    session.proxy.record_refusal(subject, &Failure::Denied(denial));
    Ok(false)
}

/// For a client that has refused the sandbox's certificate.
pub fn report_distrust(session: &Session) {
    let subject = Subject { destination: &session.destination, request: None };
    if !matches!(session.state, State::Refused(_)) && lacks_rule(session) && !session.proxy.is_noise(subject) {
        session.account_for();
        session.proxy.record_refusal(subject, &Failure::Denied(Denial::NoRule));
        session.proxy.ask(&ApprovalRequest::host(&session.destination), Attempt::Opaque, None);
    }
}
