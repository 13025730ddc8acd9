//! A sandbox's published ports.

use super::{Shared, Which};
use crate::extract::{Json, Owner, Seen, Usable, Whole};
use crate::problem::{Answer, Blame, Code};
use axum::extract::{Path, State, rejection::PathRejection};
use axum::http::StatusCode;
use sbx_net::PortMapping;
use sbx_sandbox::{Sandbox, driver};
use serde::{Deserialize, Serialize};
use std::net::Ipv4Addr;
use std::num::NonZeroU16;
use utoipa::ToSchema;

const MAX_PORTS: usize = 64;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewPort {
    #[schema(value_type = u16, minimum = 1, maximum = 65535)]
    sandbox_port: NonZeroU16,
}

#[derive(Serialize, ToSchema)]
pub struct Port {
    sandbox_port: u16,
    host_ip: String,
    /// A free one, chosen anew at each resume. Absent while the sandbox does not run.
    host_port: Option<u16>,
}

fn on_any_port(guest: u16) -> PortMapping {
    PortMapping { host: (Ipv4Addr::LOCALHOST, 0).into(), guest }
}

fn ports(sandbox: &Sandbox) -> Answer<Vec<Port>> {
    let port = |(_, PortMapping { host, guest })| Port {
        sandbox_port: guest,
        host_ip: host.ip().to_string(),
        host_port: Some(host.port()).filter(|port| *port != 0),
    };
    Ok(driver::published_ports(sandbox)?.into_iter().map(port).collect())
}

/// List the published ports
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ports", params(Which), responses((status = 200, description = "As they are now", body = Vec<Port>)))]
pub async fn list_ports(State(server): Shared, Seen(sandbox): Seen) -> Answer<axum::Json<Vec<Port>>> {
    server.work_on(&sandbox, |_, _, sandbox| ports(sandbox)).await.map(axum::Json)
}

/// Publish a port
///
/// On the loopback of the server's computer, where any program can reach it with no token.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/ports", params(Which), request_body = NewPort, responses((status = 200, description = "It is open", body = Port)))]
pub async fn publish_port(
    State(server): Shared,
    Usable(sandbox): Usable,
    _: Owner,
    Json(new): Json<NewPort>,
) -> Answer<axum::Json<Port>> {
    let wanted = on_any_port(new.sandbox_port.get());
    let published = server.work_on(&sandbox, move |_, ctx, sandbox| {
        let known = sandbox.spec()?.ports;
        if known.len() >= MAX_PORTS && !known.contains(&wanted) {
            return Err(Code::Conflict.because(format!("a sandbox may publish {MAX_PORTS} ports"), "unpublish one"));
        }
        driver::publish(ctx, sandbox, &[wanted]).and_then(|()| driver::start(ctx, sandbox))?;
        let open = ports(sandbox)?.into_iter().find(|port| port.sandbox_port == wanted.guest);
        open.ok_or_else(|| Code::Conflict.because("another request has unpublished it", "publish it again"))
    });
    published.await.map(axum::Json)
}

/// Unpublish a port
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/ports/{sandbox_port}",
    params(Which, ("sandbox_port" = u16, Path, description = "The guest's port.", minimum = 1, maximum = 65535)),
    responses((status = 204, description = "It is closed")),
)]
pub async fn unpublish_port(
    State(server): Shared,
    Usable(sandbox): Usable,
    _: Owner,
    path: Result<Path<(String, Whole<u16>)>, PathRejection>,
) -> Answer<StatusCode> {
    let Path((_, Whole(port))) =
        path.map_err(|_| Code::Malformed.because("that is not a port", "one from 1 to 65535"))?;
    let closed = server.work_on(&sandbox, move |_, ctx, sandbox| {
        let is_open = sandbox.spec()?.ports.iter().any(|known| known.guest == port);
        driver::unpublish(ctx, sandbox, &[on_any_port(port)]).blame(if is_open { Code::Failed } else { Code::NotFound })
    });
    closed.await.map(|()| StatusCode::NO_CONTENT)
}
