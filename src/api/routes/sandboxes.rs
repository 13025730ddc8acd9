//! Creates, lists, pauses, forks and removes sandboxes.

use super::policy::{self, Rule};
use super::{SandboxParam, ServerState, fields};
use crate::auth::{Caller, check_path};
use crate::extract::{self, InScopeSandbox, Json, Owner, Query, VisibleSandbox};
use crate::problem::{ApiResult, Code, Problem, WithCode};
use crate::server::{CREATION_TTL, Reservation, Server};
use axum::Extension;
use axum::extract::State;
use axum::http::StatusCode;
use sbx_base::time::HumanDuration;
use sbx_sandbox::create::GrantedScope;
use sbx_sandbox::create::api_scope::CreateRequest;
use sbx_sandbox::model::lease;
use sbx_sandbox::{Context, Keep, Purpose, RemoveError, Sandbox, client, create, driver, removal, snapshot};
use sbx_workspace::Share;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use utoipa::{IntoParams, ToSchema};

type Created = ApiResult<(StatusCode, axum::Json<Description>)>;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSandbox {
    /// A built-in agent to have installed, such as `claude`. By default `shell`, which is none.
    agent: Option<String>,
    /// Of the server's `--mount` folders. The first is the working folder.
    #[serde(default, deserialize_with = "extract::objects")]
    mounts: Vec<Mount>,
    /// Of the server's `--secret` names.
    #[serde(default)]
    secrets: Vec<String>,
    #[serde(default)]
    #[schema(schema_with = fields::variables)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    #[schema(schema_with = fields::labels)]
    labels: BTreeMap<String, String>,
    preset: Option<policy::Preset>,
    #[serde(default, deserialize_with = "extract::objects")]
    rules: Vec<Rule>,
    /// It is removed this long after it is ready. By default the server's `--ttl`.
    #[schema(value_type = Option<u32>, minimum = 1, maximum = 4294967295_u32)]
    ttl_seconds: Option<NonZeroU32>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// On the host, absolute and with no links in it.
    path: String,
    /// In the guest. By default where the server's flag puts it.
    target: Option<String>,
    /// By default as the server's flag has it.
    read_only: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Lifetime {
    /// From now. By default the server's `--ttl`.
    #[schema(value_type = Option<u32>, minimum = 1, maximum = 4294967295_u32)]
    ttl_seconds: Option<NonZeroU32>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Sandbox)]
pub struct Description {
    name: String,
    /// Good for this sandbox alone.
    token: String,
    /// `running`, `paused` or `stopped`. Any command or file request wakes it.
    status: &'static str,
    agent: String,
    labels: BTreeMap<String, String>,
    mounts: Vec<Mount>,
    secrets: Vec<String>,
    /// Where commands start, and where relative paths are taken from.
    working_folder: String,
    cpus: u32,
    memory_mib: u64,
    #[schema(format = DateTime)]
    created_at: String,
    #[schema(format = DateTime)]
    expires_at: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    /// Only those with this label, as `KEY` or `KEY=VALUE`.
    label: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RemoveQuery {
    /// Even if changes to a mount are held, which then go to the trash on the host.
    #[serde(default)]
    force: bool,
}

fn describe(server: &Server, sandbox: &Sandbox) -> ApiResult<Description> {
    let spec = sandbox.spec()?;
    let lease = lease::load(sandbox)?;
    let lease = lease.ok_or_else(|| crate::server::missing(sandbox.name.as_str()))?;
    let mount = |it: Share| Mount { path: it.host, target: Some(it.target), read_only: Some(it.read_only) };
    Ok(Description {
        name: sandbox.name.to_string(),
        token: server.settings.tokens.of(&sandbox.name, &spec.id),
        status: sandbox.state().as_str(),
        working_folder: spec.working_folder().into(),
        agent: spec.agent,
        labels: spec.labels,
        mounts: spec.workspaces.into_iter().map(mount).collect(),
        secrets: spec.secrets.into_iter().flatten().collect(),
        cpus: spec.cpus,
        memory_mib: spec.memory.as_mib(),
        created_at: spec.created,
        expires_at: lease.expires.to_string(),
    })
}

/// Has `make` create the reserved sandbox, and starts its time to live.
async fn create_reserved(
    server: &Arc<Server>,
    reservation: Reservation,
    ttl: HumanDuration,
    make: impl FnOnce(&Context<'_>, &Reservation) -> ApiResult<()> + Send + 'static,
) -> Created {
    let work = move |server: &Server, ctx: &Context<'_>| {
        make(ctx, &reservation)?;
        let sandbox = server.store.get(&reservation.name)?;
        lease::save(&sandbox, &server.lease(ttl))?;
        Ok((describe(server, &sandbox)?, reservation))
    };
    let (description, reservation) = server.work(work).await?;
    reservation.keep();
    Ok((StatusCode::CREATED, axum::Json(description)))
}

/// Runs `work`, and describes the sandbox afterwards.
async fn change(
    server: Arc<Server>,
    sandbox: Sandbox,
    work: impl FnOnce(&Server, &Context<'_>, &Sandbox) -> ApiResult<()> + Send + 'static,
) -> ApiResult<axum::Json<Description>> {
    let both = |server: &Server, ctx: &Context<'_>, sandbox: &Sandbox| {
        work(server, ctx, sandbox).and_then(|()| describe(server, sandbox))
    };
    server.work_on(&sandbox, both).await.map(axum::Json)
}

/// Create a sandbox
///
/// It responds once the sandbox accepts commands. The very first also builds the guest, which takes minutes.
#[utoipa::path(post, path = "/v1/sandboxes", request_body = NewSandbox, responses(
    (status = 201, description = "It is running", body = Description),
    (status = 429, description = "The server has as many as it may", body = Problem),
))]
pub async fn create_sandbox(State(server): ServerState, _: Owner, Json(new): Json<NewSandbox>) -> Created {
    let scope = &server.settings.scope;
    let ttl = server.ttl(new.ttl_seconds)?;
    fields::check_variables(&new.env)?;
    fields::check_labels(&new.labels)?;
    let share = |Mount { path, target, read_only }| {
        check_path(&path)?;
        check_path(target.as_deref().unwrap_or_default())?;
        let in_scope = scope.share(&path).with_code(Code::Forbidden)?;
        let share = in_scope.at(target.as_ref().unwrap_or(&in_scope.target)).with_code(Code::Invalid)?;
        Ok(Share { read_only: read_only.unwrap_or(share.read_only), ..share })
    };
    let shares =
        sbx_workspace::agree(new.mounts.into_iter().map(share).collect::<ApiResult<_>>()?).with_code(Code::Invalid)?;
    let rules = policy::file(new.preset, new.rules)?;
    let reservation = server.reserve()?;
    let granted = GrantedScope {
        shares,
        secrets: new.secrets.into_iter().collect(),
        lease: Some((server.settings.name.clone(), CREATION_TTL)),
    };
    let request = CreateRequest { agent: new.agent, env: new.env, labels: new.labels, rules, granted };
    let options = scope.options(request, reservation.name.clone()).with_code(Code::Forbidden)?;
    create_reserved(&server, reservation, ttl, |ctx, _| {
        Ok(create::find_or_create(ctx, options, Purpose::Create).map(drop)?)
    })
    .await
}

/// List the sandboxes
///
/// Only those that this server made. A sandbox's own token sees that one.
#[utoipa::path(get, path = "/v1/sandboxes", params(ListQuery), responses((status = 200, description = "In order of name", body = Vec<Description>)))]
pub async fn list_sandboxes(
    State(server): ServerState,
    Extension(caller): Extension<Caller>,
    Query(ListQuery { label }): Query<ListQuery>,
) -> ApiResult<axum::Json<Vec<Description>>> {
    let is_chosen = move |it: &Description| {
        label.as_ref().is_none_or(|label| match label.split_once('=') {
            Some((key, wanted)) => it.labels.get(key).is_some_and(|value| value == wanted),
            None => it.labels.contains_key(label),
        })
    };
    let list = move |server: &Server, _: &Context<'_>| {
        let seen = server.list()?.into_iter().filter(|sandbox| caller.may_see(&sandbox.name));
        // A sandbox that is removed meanwhile is left out.
        Ok(seen.filter_map(|sandbox| describe(server, &sandbox).ok()).filter(is_chosen).collect())
    };
    server.work(list).await.map(axum::Json)
}

/// Inspect a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{name}", params(SandboxParam), responses((status = 200, description = "As it is now", body = Description)))]
pub async fn inspect_sandbox(
    State(server): ServerState,
    VisibleSandbox(sandbox): VisibleSandbox,
) -> ApiResult<axum::Json<Description>> {
    change(server, sandbox, |_, _, _| Ok(())).await
}

/// Remove a sandbox
///
/// Its commands are ended, and its disk is deleted. What it wrote to its mounts stays, and the old copies of what it
/// changed there go to the trash on the host.
#[utoipa::path(delete, path = "/v1/sandboxes/{name}", params(SandboxParam, RemoveQuery), responses((status = 204, description = "It is gone")))]
pub async fn remove_sandbox(
    State(server): ServerState,
    VisibleSandbox(sandbox): VisibleSandbox,
    Query(RemoveQuery { force }): Query<RemoveQuery>,
) -> ApiResult<StatusCode> {
    let remove = move |server: &Server, ctx: &Context<'_>| {
        if force {
            return Ok(removal::remove_unsaved(&server.store, &sandbox, Keep::OldCopies, &server.progress)?);
        }
        match removal::remove(ctx, &sandbox, Keep::OldCopies) {
            Ok(()) => Ok(()),
            Err(RemoveError::Unsaved(reason)) => Err(reason).with_code(Code::Conflict),
            Err(RemoveError::Failed(error)) => Err(error.into()),
        }
    };
    server.work(remove).await.map(|()| StatusCode::NO_CONTENT)
}

/// Pause a sandbox
///
/// Its memory goes to disk, and its processes continue when it is resumed. Its time to live keeps running.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/pause", params(SandboxParam), responses((status = 200, description = "It is paused", body = Description)))]
pub async fn pause_sandbox(
    State(server): ServerState,
    VisibleSandbox(sandbox): VisibleSandbox,
) -> ApiResult<axum::Json<Description>> {
    change(server, sandbox, |_, _, sandbox| {
        let paused = driver::pause_if_unused(sandbox);
        if paused.is_err() && client::attached(sandbox).is_some_and(|count| count > 0) {
            return Err(Code::Conflict.because("a command is running in it", "wait for that, or end it"));
        }
        paused.with_code(if sandbox.is_stopped() { Code::Conflict } else { Code::Failed })
    })
    .await
}

/// Resume a sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{name}/resume", params(SandboxParam), responses((status = 200, description = "It is running", body = Description)))]
pub async fn resume_sandbox(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
) -> ApiResult<axum::Json<Description>> {
    change(server, sandbox, |_, ctx, sandbox| Ok(driver::start(ctx, sandbox)?)).await
}

/// Fork a sandbox
///
/// The copy has its disk, running processes, rules and labels, and a token of its own. Mounts are shared, not copied.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/fork", params(SandboxParam), request_body = Lifetime, responses(
    (status = 201, description = "The copy", body = Description),
    (status = 429, description = "The server has as many as it may", body = Problem),
))]
pub async fn fork_sandbox(
    State(server): ServerState,
    InScopeSandbox(source): InScopeSandbox,
    _: Owner,
    Json(lifetime): Json<Lifetime>,
) -> Created {
    let ttl = server.ttl(lifetime.ttl_seconds)?;
    let name = source.name.clone();
    let lease = server.lease(CREATION_TTL);
    let fork = move |ctx: &Context<'_>, reservation: &Reservation| {
        Ok(snapshot::fork(ctx, &source, &reservation.name, Some(&lease))?)
    };
    create_reserved(&server, server.reserve()?, ttl, fork).await.map_err(|problem| server.unless_gone(&name, problem))
}

/// Renew a sandbox's time to live
#[utoipa::path(post, path = "/v1/sandboxes/{name}/renew", params(SandboxParam), request_body = Lifetime, responses((status = 200, description = "With its new end", body = Description)))]
pub async fn renew_sandbox(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    _: Owner,
    Json(lifetime): Json<Lifetime>,
) -> ApiResult<axum::Json<Description>> {
    let lease = server.lease(server.ttl(lifetime.ttl_seconds)?);
    change(server, sandbox, move |server, _, sandbox| {
        // Its time may have run out while the body came.
        server.find(&sandbox.name).ok_or_else(|| crate::server::missing(sandbox.name.as_str()))?;
        Ok(lease::save(sandbox, &lease)?)
    })
    .await
}
