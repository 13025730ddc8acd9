//! A sandbox's network rules.

use super::{SandboxParam, ServerState};
use crate::extract::{self, InScopeSandbox, Json, Owner, VisibleSandbox};
use crate::problem::{ApiResult, Code, WithCode};
use crate::server::Server;
use axum::extract::State;
use sbx_audit::{Event, Kind};
use sbx_base::time::{HumanDuration, Timestamp};
use sbx_net::{Method, PathGlob};
use sbx_policy::{Entry, PolicyFile, Target};
use sbx_sandbox::create::api_scope::ApiScope;
use sbx_sandbox::{Context, Sandbox, access, client};
use serde::{Deserialize, Serialize};
use std::num::NonZeroU32;
use std::time::Duration;
use utoipa::ToSchema;

/// The most rules that one sandbox may have of its own.
const MAX_RULES: usize = 1000;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// A deny always wins.
    #[schema(value_type = Effect)]
    effect: sbx_policy::Effect,
    /// `host`, `host:port`, `*.domain`, `**.domain`, `**` or a group such as `@npm`. To deny, also an address or a range.
    #[schema(value_type = String, example = "example.com")]
    network: Target,
    /// Only requests with these methods.
    #[serde(default)]
    #[schema(value_type = Vec<String>, example = json!(["GET"]))]
    methods: Vec<Method>,
    /// Only requests for these paths, in which `*` is one part and `**` any number.
    #[serde(default)]
    #[schema(value_type = Vec<String>, example = json!(["/v1/**"]))]
    paths: Vec<PathGlob>,
    /// The rule goes after this long.
    #[schema(value_type = Option<u32>, minimum = 1, maximum = 4294967295_u32)]
    ttl_seconds: Option<NonZeroU32>,
}

#[derive(ToSchema)]
#[schema(rename_all = "snake_case")]
#[expect(dead_code, reason = "only its schema is used")]
enum Effect {
    Allow,
    Deny,
}

/// What is allowed before any rule: `deny-all`, `agent-only`, `balanced` or `allow-all`.
#[derive(Deserialize)]
pub struct Preset(sbx_policy::Preset);

impl ToSchema for Preset {}

impl utoipa::PartialSchema for Preset {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        let text = utoipa::openapi::ObjectBuilder::new().schema_type(utoipa::openapi::Type::String);
        text.description(Some("What is allowed before any rule.")).enum_values(Some(sbx_policy::Preset::names())).into()
    }
}

/// All of it takes effect at once, on open connections too.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PolicyChange {
    preset: Option<Preset>,
    #[serde(default, deserialize_with = "extract::objects")]
    add: Vec<Rule>,
    /// The sandbox's own rules about each of these go first.
    #[serde(default)]
    #[schema(value_type = Vec<String>, example = json!(["example.com"]))]
    remove: Vec<Target>,
}

#[derive(Serialize, ToSchema)]
pub struct Policy {
    preset: String,
    /// All that are in force, with groups spelled out.
    rules: Vec<RuleInForce>,
}

#[derive(Serialize, ToSchema)]
pub struct RuleInForce {
    #[schema(value_type = Effect)]
    effect: sbx_policy::Effect,
    network: String,
    /// Empty means any, as for `paths`.
    #[schema(value_type = Vec<String>)]
    methods: Vec<Method>,
    #[schema(value_type = Vec<String>)]
    paths: Vec<PathGlob>,
    #[schema(value_type = Option<String>, format = DateTime)]
    expires_at: Option<Timestamp>,
    /// Who asked for it.
    origin: String,
}

fn check_count(count: usize) -> ApiResult<()> {
    if count > MAX_RULES {
        return Err(
            Code::Forbidden.because(format!("a sandbox may have {MAX_RULES} rules"), "wildcards, or remove some")
        );
    }
    Ok(())
}

pub fn file(preset: Option<Preset>, rules: Vec<Rule>) -> ApiResult<PolicyFile> {
    check_count(rules.len())?;
    let entry = |Rule { effect, network, methods, paths, ttl_seconds }| {
        let expires =
            ttl_seconds.map(|seconds| Timestamp::after(HumanDuration(Duration::from_secs(seconds.get().into()))));
        Entry { methods, paths, expires, ..Entry::new(effect, network) }
    };
    let mut file = PolicyFile::from(Vec::from_iter(rules.into_iter().map(entry)));
    file.preset = preset.map(|Preset(preset)| preset);
    file.entries.iter().try_for_each(Entry::check).with_code(Code::Invalid)?;
    Ok(file)
}

fn in_force(ctx: &Context<'_>, sandbox: &Sandbox) -> ApiResult<axum::Json<Policy>> {
    let (policy, preset) = access::policy_of(ctx, sandbox)?;
    let rules = policy.rules().iter().cloned().map(|rule| RuleInForce {
        effect: rule.effect,
        network: rule.hosts.to_string(),
        methods: rule.methods,
        paths: rule.paths,
        expires_at: rule.expires,
        origin: rule.origin,
    });
    Ok(axum::Json(Policy { preset: preset.to_string(), rules: rules.collect() }))
}

/// Read a sandbox's rules
#[utoipa::path(get, path = "/v1/sandboxes/{name}/policy", params(SandboxParam), responses((status = 200, description = "As they are now", body = Policy)))]
pub async fn read_policy(
    State(server): ServerState,
    VisibleSandbox(sandbox): VisibleSandbox,
) -> ApiResult<axum::Json<Policy>> {
    server.work_on(&sandbox, |_, ctx, sandbox| in_force(ctx, sandbox)).await
}

/// Change a sandbox's rules
///
/// A caller can allow only public names and groups, and cannot remove what the server's user denied.
#[utoipa::path(patch, path = "/v1/sandboxes/{name}/policy", params(SandboxParam), request_body = PolicyChange, responses((status = 200, description = "They are in force", body = Policy)))]
pub async fn change_policy(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    _: Owner,
    Json(PolicyChange { preset, add, remove }): Json<PolicyChange>,
) -> ApiResult<axum::Json<Policy>> {
    check_count(remove.len())?;
    let added = file(preset, add)?;
    ApiScope::check_rules(&added.entries).with_code(Code::Forbidden)?;
    let change = move |server: &Server, ctx: &Context<'_>, sandbox: &Sandbox| {
        let user_rules =
            sbx_sandbox::build::BuildNetworkPolicy::new(ctx, &server.settings.scope.rules.entries, &[])?.rules;
        let own = PolicyFile::load(&sandbox.policy_path())?;
        // Removing a rule with a handler would let a caller allow the same without one.
        let is_binding = |entry: &&Entry| entry.effect == sbx_policy::Effect::Deny || entry.handler.is_some();
        // A new rule replaces a temporary rule for the same target.
        let is_renewed =
            |entry: &Entry| entry.expires.is_some() && added.entries.iter().any(|it| it.network == entry.network);
        let is_touched = |entry: &&Entry| remove.contains(&entry.network) || is_renewed(entry);
        if let Some(entry) = user_rules.iter().filter(is_binding).find(is_touched) {
            return Err(
                Code::Forbidden.because(format!("the server's user has the rule `{entry}`"), "leave it as it is")
            );
        }
        let kept = own.entries.iter().filter(|entry| !entry.has_expired() && !remove.contains(&entry.network));
        check_count(if added.entries.is_empty() { 0 } else { kept.count() + added.entries.len() })?;
        added.replace_in(&sandbox.policy_path(), &remove)?;
        let changes = remove.iter().map(|target| format!("removed the rules about {target}"));
        let changes = changes.chain(added.preset.iter().map(|preset| format!("preset {preset}")));
        let changes = changes.chain(added.entries.iter().map(Entry::to_string));
        let events = Vec::from_iter(changes.map(|change| Event::new(Kind::Policy, "change").with("change", change)));
        let recorded = server.store.audit.record(sandbox.name.as_str(), &events);
        // A status request makes the supervisor close the connections that are no longer allowed.
        client::status(sandbox);
        recorded?;
        in_force(ctx, sandbox)
    };
    server.work_on(&sandbox, change).await
}
