//! Decides on a connection, before its name is looked up: it is tunnelled, or its requests are read, or it is refused.

use super::no_rule::NoRuleConnection;
use super::sniff::Sniffer;
use super::{http_server, opaque, tunnel};
use crate::approval::ApprovalRequest;
use crate::failure::{AUDIT_LOG_DOWN, Failure};
use crate::http::package_gateway;
use crate::mcp;
use crate::session::{AccessSnapshot, Session, State};
use anyhow::Result;
use sbx_policy::{Denial, Verdict};
use sbx_protocol::channel::Port;

pub async fn serve(mut session: Session, stream: impl Port) -> Result<()> {
    let mut client = Sniffer::new(stream);
    if session.proxy.audit.problem().is_some() {
        session.refuse(AUDIT_LOG_DOWN);
        return http_server::serve(session, client).await;
    }
    if mcp::is_gateway(&session.destination) {
        session.state = State::McpGateway;
        return http_server::serve(session, client).await;
    }
    let to = session.destination.clone();
    session.take_approval(&ApprovalRequest::host(&to));
    session.proxy.watch_name(&session.snapshot(), &to.host, false);
    if !opaque::hold(&mut session, &mut client).await? {
        return Ok(());
    }
    let access = session.snapshot();
    let verdict = access.policy.decide(&to, &session.proxy.grants());
    if !matches!(verdict, Verdict::Denied(Denial::NoRule)) {
        session.account_for();
        session.state = State::Open;
    }
    let _watch = match verdict {
        Verdict::Denied(_) => None,
        _ => Some(session.watch(Some(&access), move |access, grants| {
            !matches!(access.policy.decide(&to, grants), Verdict::Denied(_))
        })?),
    };
    match verdict {
        Verdict::Allowed(permit) if !must_read_requests(&session, &access).await => {
            return tunnel::serve(session, client, &permit, &access).await;
        }
        Verdict::Allowed(_) | Verdict::PerRequest => {}
        Verdict::Denied(Denial::NoRule) if session.is_refused() => {}
        Verdict::Denied(Denial::NoRule) => {
            session.state = State::NoRule(NoRuleConnection::open(&session.proxy, &session.destination))
        }
        Verdict::Denied(denial) => session.refuse(Failure::Denied(denial)),
    }
    http_server::serve(session, client).await
}

/// For a host that a rule allows whole. On other ports, the tunnel finds that out from the client's first bytes.
async fn must_read_requests(session: &Session, access: &AccessSnapshot) -> bool {
    let to = &session.destination;
    package_gateway::is_file_host(session, access).await
        || to.port == 80
        || (to.port == 443 && access.broker.covers(to))
}
