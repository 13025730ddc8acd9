//! Looks in a request for what the guest may not send, whatever the rules allow.

use super::exchange::Exchange;
use super::leak_check;
use super::request_body::RequestBody;
use super::scanner::RequestScanner;
use crate::failure::Failure;

/// So much of a model request is checked before any of it is sent, so that its provider hears nothing of a short one.
const READ_AHEAD: usize = 64 << 10;

/// Checks the head, and has the body checked as it is read.
pub fn start(exchange: &mut Exchange<'_>) -> Result<(), Failure> {
    let is_websocket = exchange.is_websocket();
    if let Some(scanner) = RequestScanner::new(exchange.session, &exchange.access, &mut exchange.head, is_websocket)? {
        exchange.body = RequestBody::new(scanner.wrap(exchange.body.take(), &exchange.head.headers)?);
        exchange.scanner = Some(scanner);
    }
    Ok(())
}

/// The checks that buffer the body, and so are made only for a request that has been allowed.
pub async fn read_ahead(exchange: &mut Exchange<'_>) -> Result<(), Failure> {
    if exchange.scanner.as_ref().is_some_and(RequestScanner::is_of_model) {
        exchange.read_body_until(|start| start.len() >= READ_AHEAD).await?;
    }
    if exchange.access.refuses_credentials {
        if !exchange.is_websocket() {
            exchange.read_body().await?;
        }
        let to = &exchange.session.destination;
        leak_check::refuse_credentials(&exchange.access, to, &exchange.head, exchange.body.as_ref()).await?;
    }
    Ok(())
}
