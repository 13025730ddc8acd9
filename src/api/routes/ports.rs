//! A sandbox's published ports.

use super::{SandboxParam, ServerState};
use crate::extract::{InScopeSandbox, Integer, Json, Owner, VisibleSandbox};
use crate::problem::{ApiResult, Code, WithCode};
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

fn ports(sandbox: &Sandbox) -> ApiResult<Vec<Port>> {
    let port = |(_, PortMapping { host, guest })| Port {
        sandbox_port: guest,
        host_ip: host.ip().to_string(),
        host_port: Some(host.port()).filter(|port| *port != 0),
    };
    Ok(driver::published_ports(sandbox)?.into_iter().map(port).collect())
}

/// List the published ports
#[utoipa::path(get, path = "/v1/sandboxes/{name}/ports", params(SandboxParam), responses((status = 200, description = "As they are now", body = Vec<Port>)))]
pub async fn list_ports(
    State(server): ServerState,
    VisibleSandbox(sandbox): VisibleSandbox,
) -> ApiResult<axum::Json<Vec<Port>>> {
    server.work_on(&sandbox, |_, _, sandbox| ports(sandbox)).await.map(axum::Json)
}

/// Publish a port
///
/// On the loopback of the server's host, where any process can reach it with no token.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/ports", params(SandboxParam), request_body = NewPort, responses((status = 200, description = "It is open", body = Port)))]
pub async fn publish_port(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    _: Owner,
    Json(new): Json<NewPort>,
) -> ApiResult<axum::Json<Port>> {
    let wanted = on_any_port(new.sandbox_port.get());
    let published = server.work_on(&sandbox, move |_, ctx, sandbox| {
        let known = sandbox.spec()?.ports;
        if known.len() >= MAX_PORTS && !known.contains(&wanted) {
            return Err(Code::Conflict.because(format!("a sandbox may publish {MAX_PORTS} ports"), "unpublish one"));
        }
        driver::publish(ctx, sandbox, &[wanted])?;
        driver::start(ctx, sandbox)?;
        let open = ports(sandbox)?.into_iter().find(|port| port.sandbox_port == wanted.guest);
        open.ok_or_else(|| Code::Conflict.because("another request has unpublished it", "publish it again"))
    });
    published.await.map(axum::Json)
}

/// Unpublish a port
#[utoipa::path(delete, path = "/v1/sandboxes/{name}/ports/{sandbox_port}",
    params(SandboxParam, ("sandbox_port" = u16, Path, description = "The guest's port.", minimum = 1, maximum = 65535)),
    responses((status = 204, description = "It is closed")),
)]
pub async fn unpublish_port(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    _: Owner,
    path: Result<Path<(String, Integer<u16>)>, PathRejection>,
) -> ApiResult<StatusCode> {
    let Path((_, Integer(port))) =
        path.map_err(|_| Code::Malformed.because("that is not a port", "one from 1 to 65535"))?;
    let closed = server.work_on(&sandbox, move |_, ctx, sandbox| {
        let is_open = sandbox.spec()?.ports.iter().any(|known| known.guest == port);
        driver::unpublish(ctx, sandbox, &[on_any_port(port)]).with_code(if is_open {
            Code::Failed
        } else {
            Code::NotFound
        })
    });
    closed.await.map(|()| StatusCode::NO_CONTENT)
}
