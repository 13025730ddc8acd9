//! Injects keys: gets the values of a request's secrets, and puts them where the guest sent placeholders.

use super::exchange::Exchange;
use crate::failure::{Failure, unreachable};
use crate::session::AccessSnapshot;
use crate::state::Proxy;
use hyper::StatusCode;
use hyper::header::{self, HeaderValue};
use sbx_base::error::causes;
use sbx_policy::Permit;
use sbx_secrets::{Grant, Redactions, RequestRoute, Secret};
use std::sync::Arc;

/// What one request was given.
#[derive(Default)]
pub struct InjectedSecrets {
    secrets: Vec<(Arc<Grant>, Secret)>,
    redactions: Redactions,
}

pub async fn inject_secrets(exchange: &mut Exchange<'_>, permit: &Permit) -> Result<InjectedSecrets, Failure> {
    let session = exchange.session;
    let route = RequestRoute {
        destination: &session.destination,
        is_encrypted: session.is_encrypted,
        is_same_host_link: permit.is_same_host_link,
        is_package: exchange.is_for_package(),
    };
    let mut injected = InjectedSecrets::default();
    for injection in exchange.access.broker.plan(&route, &mut exchange.head).map_err(Failure::Credential)? {
        if injection.needs_body() {
            exchange.read_body().await?;
        }
        let secret = value(&session.proxy, &injection.grant, &exchange.access).await?;
        let redactions = injection.apply(&secret, &mut exchange.head, exchange.body.as_ref()).map_err(|error| {
            Failure::Credential(injection.grant.unavailable(format!("cannot be used: {}", causes(&error))))
        })?;
        injected.redactions.join(redactions);
        injected.secrets.push((injection.grant, secret));
        // The response must be readable, to be redacted.
        let headers = &mut exchange.head.headers;
        headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        headers.remove("grpc-accept-encoding");
    }
    Ok(injected)
}

async fn value(proxy: &Arc<Proxy>, grant: &Arc<Grant>, access: &AccessSnapshot) -> Result<Secret, Failure> {
    if let Some(secret) = proxy.secret_values.get_now(grant) {
        return Ok(secret);
    }
    let proxy = proxy.clone();
    let grant = grant.clone();
    let access = access.clone();
    let get = move || {
        let refresh = |url: &_, form, login: Option<&str>| proxy.api_client.post_form(&access, url, form, login);
        proxy.secret_values.get(&grant, &access.command_env, &refresh)
    };
    // A thread goes on if the guest hangs up, so a refresh that has begun is also stored.
    tokio::task::spawn_blocking(get).await.map_err(unreachable)?.map_err(Failure::Credential)
}

impl InjectedSecrets {
    pub fn grants(&self) -> Vec<Arc<Grant>> {
        self.secrets.iter().map(|(grant, _)| grant.clone()).collect()
    }

    /// `None` if it was given nothing, and so its response passes unchanged.
    pub fn redactions(&self) -> Option<&Redactions> {
        (!self.secrets.is_empty()).then_some(&self.redactions)
    }

    /// After a 401 the values are worth fetching again, and the user should know of a service's key.
    pub fn note_status(&self, proxy: &Proxy, status: StatusCode) {
        let is_rejected = status == StatusCode::UNAUTHORIZED;
        let is_taken = status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS;
        for (grant, secret) in &self.secrets {
            if is_rejected {
                proxy.secret_values.reject(grant, secret);
            }
            if grant.is_for_service() && (is_rejected || is_taken) {
                proxy.log.note_key(grant.label(), is_rejected);
            }
        }
    }
}
