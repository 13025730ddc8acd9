//! A GET of sbx's own, under the guest's rules and with its secrets. No webhook and no gateway sees it.

use super::exchange::Exchange;
use super::inject_secrets::inject_secrets;
use super::redact_response::redact;
use super::registry_redirects;
use super::send::{self, Sent};
use crate::failure::Failure;
use crate::session::Session;
use hyper::http::request::Parts;
use sbx_net::body::Body;
use std::sync::Arc;

pub async fn get(session: &Arc<Session>, head: Parts) -> Result<Sent, Failure> {
    let exchange = &mut Exchange::new(session, head, Body::default());
    let permit = session.proxy.decide_request(&exchange.access, &exchange.request).map_err(Failure::Denied)?;
    let slot = send::reserve_slot(exchange)?;
    let secrets = inject_secrets(exchange, &permit).await?;
    let mut sent = send::send(exchange, &permit, &secrets, slot).await?;
    sent.response = redact(sent.response, secrets.redactions(), &exchange.head.method)?;
    registry_redirects::grant(exchange, &permit, &sent);
    Ok(sent)
}
