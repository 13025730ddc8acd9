//! A sandbox's audit log, a page at a time.

use super::{SandboxParam, ServerState};
use crate::extract::{Integer, Query, VisibleSandbox};
use crate::problem::{ApiResult, Code};
use axum::extract::State;
use sbx_audit::{Decision, Filter, Kind};
use sbx_sandbox::client;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::openapi::{Object, ObjectBuilder, Type};
use utoipa::{IntoParams, ToSchema};

const MAX_PAGE: u16 = 1000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct EventQuery {
    /// Only those after this `seq`. To follow the log, pass the last that you have.
    #[serde(default)]
    #[param(value_type = u64, required = false, maximum = 9007199254740991_u64)]
    after: Integer<u64>,
    /// By default the maximum.
    #[param(value_type = Option<u16>, minimum = 1, maximum = 1000)]
    limit: Option<Integer<u16>>,
    #[param(schema_with = enum_schema::<Kind>, required = false)]
    kind: Option<Kind>,
    #[param(schema_with = enum_schema::<Decision>, required = false)]
    decision: Option<Decision>,
}

/// As `sbx audit --json` prints it. Each kind has further fields.
#[derive(ToSchema)]
#[expect(dead_code, reason = "records are passed on as they are stored")]
struct AuditEvent {
    seq: u64,
    #[schema(format = DateTime)]
    time: String,
    sandbox: String,
    kind: String,
    action: String,
    decision: String,
}

fn enum_schema<T: clap::ValueEnum + Serialize>() -> Object {
    let all = T::value_variants().iter().map(|word| serde_json::json!(word));
    ObjectBuilder::new().schema_type(Type::String).enum_values(Some(all)).build()
}

/// List audit events
///
/// Those of a removed sandbox are still there for `sbx audit`.
#[utoipa::path(get, path = "/v1/sandboxes/{name}/events", params(SandboxParam, EventQuery), responses((status = 200, description = "The oldest first", body = Vec<AuditEvent>)))]
pub async fn list_events(
    State(server): ServerState,
    VisibleSandbox(sandbox): VisibleSandbox,
    Query(query): Query<EventQuery>,
) -> ApiResult<axum::Json<Vec<Box<RawValue>>>> {
    let most = query.limit.map_or(MAX_PAGE, |limit| limit.0);
    if !(1..=MAX_PAGE).contains(&most) || query.after.0 >= 1 << 53 {
        return Err(Code::Malformed.because("limit or after is out of range", format!("a limit from 1 to {MAX_PAGE}")));
    }
    let filter =
        Filter { kinds: Vec::from_iter(query.kind), decisions: Vec::from_iter(query.decision), ..Filter::default() };
    let page = server.work_on(&sandbox, move |server, _, sandbox| {
        // A status request makes the supervisor flush its audit log.
        client::status(sandbox);
        let records = server.store.audit.page(sandbox.name.as_str(), &filter, query.after.0, most.into())?;
        Ok(records.into_iter().map(|record| RawValue::from_string(record.line)).collect::<Result<_, _>>()?)
    });
    page.await.map(axum::Json)
}
