//! Asks the policy about a request. It asks again only if something new is known: an approval, a grant or the body.

use super::exchange::Exchange;
use super::{ask, body_rules, normalize, package_gateway};
use crate::failure::Failure;
use sbx_policy::{Denial, Permit, Request};

pub async fn decide(exchange: &mut Exchange<'_>) -> Result<Permit, Failure> {
    exchange.has_reached_policy = true;
    exchange.request.is_websocket = exchange.is_websocket();
    let proxy = &exchange.session.proxy;
    let overridden = normalize::method_override(&exchange.head)?;
    let overridden = overridden.map(|method| Request { method, ..exchange.request.clone() });

    let mut verdict = proxy.decide_request(&exchange.access, &exchange.request);
    if matches!(verdict, Err(Denial::NoRule | Denial::NoRuleForRequest)) {
        package_gateway::discover_download(exchange).await;
        verdict = ask::ask(exchange).await;
    }

    // A body is read only for a request that could then be allowed.
    if matches!(verdict, Ok(_) | Err(Denial::Body(_))) {
        let requests = overridden.iter().chain([&exchange.request]);
        let conditions = Vec::from_iter(requests.flat_map(|request| exchange.access.policy.conditions(request)));
        if !conditions.is_empty() {
            exchange.request.met = body_rules::conditions_met(exchange, conditions).await?;
            verdict = proxy.decide_request(&exchange.access, &exchange.request);
        }
    }
    let permit = verdict.map_err(Failure::Denied)?;

    // A server may go by either method, so both must be allowed.
    if let Some(overridden) = overridden {
        let overridden = Request { met: exchange.request.met.clone(), ..overridden };
        if proxy.decide_request(&exchange.access, &overridden).is_err() {
            return Err(Failure::Rejected("it overrides its method with one that is not allowed"));
        }
    }
    Ok(permit)
}
