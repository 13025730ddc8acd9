//! The routes, one file for each resource. The OpenAPI document comes from the same declarations.

mod commands;
mod events;
mod fields;
mod files;
mod metrics;
mod policy;
mod ports;
mod sandboxes;

use crate::problem::{Code, Problem};
use crate::server::Server;
use axum::Router;
use std::sync::Arc;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, RefOr, Required, ResponseBuilder};
use utoipa::{IntoParams, OpenApi as _};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

type ServerState = axum::extract::State<Arc<Server>>;

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "sbx", description = "Run code in microVMs on your own host."),
    components(schemas(Problem)),
    security(("token" = []))
)]
struct ApiDoc;

/// Only declares what the extractors read.
#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code)]
struct SandboxParam {
    /// The sandbox.
    name: String,
}

/// Read this document
#[utoipa::path(get, path = "/openapi.json", tag = "server", responses((status = 200, description = "OpenAPI 3.1", body = Object)))]
async fn read_document() -> axum::Json<OpenApi> {
    axum::Json(document())
}

fn declared() -> OpenApiRouter<Arc<Server>> {
    OpenApiRouter::with_openapi(ApiDoc::openapi())
        .routes(routes!(sandboxes::create_sandbox, sandboxes::list_sandboxes))
        .routes(routes!(sandboxes::inspect_sandbox, sandboxes::remove_sandbox))
        .routes(routes!(sandboxes::pause_sandbox))
        .routes(routes!(sandboxes::resume_sandbox))
        .routes(routes!(sandboxes::fork_sandbox))
        .routes(routes!(sandboxes::renew_sandbox))
        .routes(routes!(commands::run_command))
        .routes(routes!(commands::stream_command))
        .routes(routes!(commands::write_stdin))
        .routes(routes!(commands::send_signal))
        .routes(routes!(files::read_file, files::write_file, files::remove_file))
        .routes(routes!(files::list_folder))
        .routes(routes!(policy::read_policy, policy::change_policy))
        .routes(routes!(ports::list_ports, ports::publish_port))
        .routes(routes!(ports::unpublish_port))
        .routes(routes!(events::list_events))
        .routes(routes!(metrics::read_metrics))
        .routes(routes!(read_document))
}

/// The error responses that the middleware and the extractors can give for a route.
fn problems(path: &str, has_body: bool) -> impl Iterator<Item = (Code, &'static str)> {
    let names_one = path.contains("{name}");
    let all = [
        (true, Code::Malformed, "The JSON or the query does not parse, or a path has `..`"),
        (true, Code::Unauthorized, "The token is missing or wrong"),
        (true, Code::Forbidden, "The token or the server does not allow this, or the Host or Origin is foreign"),
        (names_one, Code::NotFound, "There is no such thing, or this token cannot see it"),
        (has_body, Code::TooSlow, "The body stopped coming"),
        (names_one, Code::Conflict, "It cannot be done as things stand"),
        (has_body, Code::TooLarge, "The body is over its limit"),
        (has_body, Code::Invalid, "A field is unknown, missing or wrong"),
        (true, Code::Failed, "sbx or the host failed"),
    ];
    all.into_iter().filter_map(|(applies, code, meaning)| applies.then_some((code, meaning)))
}

pub fn document() -> OpenApi {
    let mut document = declared().into_openapi();
    for (path, item) in &mut document.paths.paths {
        for operation in
            [&mut item.get, &mut item.put, &mut item.post, &mut item.patch, &mut item.delete].into_iter().flatten()
        {
            if let Some(RefOr::T(body)) = &mut operation.request_body
                && !body.content.contains_key("application/json")
            {
                // A binary body may be empty.
                body.required = Some(Required::False);
            }
            for (code, meaning) in problems(path, operation.request_body.is_some()) {
                let content = Content::new(Some(Ref::from_schema_name("Problem")));
                let response = ResponseBuilder::new().description(meaning).content("application/json", content);
                operation.responses.responses.insert(code.status().as_str().into(), response.build().into());
            }
        }
    }
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    document
}

pub fn router(server: &Arc<Server>) -> Router {
    let hint = "the routes in /openapi.json";
    Router::from(declared())
        .fallback(async move || Code::NotFound.because("there is no such route", hint))
        .method_not_allowed_fallback(async move || Code::WrongMethod.because("the route has no such method", hint))
        .layer(axum::middleware::from_fn_with_state(server.clone(), crate::auth::authenticate))
        .with_state(server.clone())
}
