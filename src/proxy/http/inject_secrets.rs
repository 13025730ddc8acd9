//! Gets the values of a request's secrets, and puts them in.

use super::exchange::Exchange;
use crate::refusal::{Failure, unreachable};
use crate::{Access, Proxy};
use hyper::header::{self, HeaderValue};
use sbx_base::error::causes;
use sbx_secrets::{Grant, Injection, Redactions, Secret};
use std::sync::Arc;

/// What one request was given.
#[derive(Default)]
pub struct InjectedSecrets {
    secrets: Vec<(Arc<Grant>, Secret)>,
    swaps: Redactions,
}

async fn value(proxy: &Arc<Proxy>, grant: &Arc<Grant>, access: &Access) -> Result<Secret, Failure> {
    let (proxy, grant, surroundings, is_at_hand) =
        (proxy.clone(), grant.clone(), access.surroundings.clone(), grant.is_at_hand());
    let runtime = tokio::runtime::Handle::current();
    let get =
        move || proxy.values.get(&grant, &surroundings, &|url, form| runtime.block_on(proxy.post_form(url, form)));
    // A thread goes on if the guest hangs up, so a refresh that has begun is also stored.
    if is_at_hand { get() } else { tokio::task::spawn_blocking(get).await.map_err(unreachable)? }
        .map_err(Failure::Credential)
}

impl InjectedSecrets {
    pub async fn inject(
        exchange: &mut Exchange<'_>,
        injections: Vec<Injection>,
        access: &Access,
    ) -> Result<Self, Failure> {
        let mut given = Self::default();
        for injection in injections {
            if injection.needs_body() {
                exchange.read_body().await?;
            }
            let secret = value(&exchange.session.proxy, &injection.grant, access).await?;
            let applied = injection.apply(&secret, &mut exchange.head, exchange.body.as_ref());
            let unusable =
                |error| Failure::Credential(injection.grant.unavailable(format!("cannot be used: {}", causes(&error))));
            given.swaps.join(applied.map_err(unusable)?);
            given.secrets.push((injection.grant, secret));
            // The answer must be readable, to be scrubbed.
            exchange.head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
            exchange.head.headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
            exchange.head.headers.remove("grpc-accept-encoding");
        }
        Ok(given)
    }

    pub fn grants(&self) -> Vec<Arc<Grant>> {
        self.secrets.iter().map(|(grant, _)| grant.clone()).collect()
    }

    /// `None` if it was given nothing, and so its answer passes unchanged.
    pub fn swaps(&self) -> Option<&Redactions> {
        (!self.secrets.is_empty()).then_some(&self.swaps)
    }

    pub fn reject(&self, proxy: &Proxy) {
        self.secrets.iter().for_each(|(grant, secret)| proxy.values.reject(grant, secret));
    }
}
