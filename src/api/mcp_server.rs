//! `sbx mcp serve`: one sandbox for one MCP client, on standard input and output.

use crate::server_progress::ServerProgress;
use anyhow::{Context, Result, ensure};
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt, schemars};
use sbx_base::progress::Progress;
use sbx_protocol::Exec;
use sbx_sandbox::client::exec_stream::Finished;
use sbx_sandbox::create::GrantedScope;
use sbx_sandbox::create::api_scope::{ApiScope, CreateRequest};
use sbx_sandbox::{Name, Purpose, RunningSandbox, Sandbox, Unreachable, client, create, driver, removal};
use serde::Deserialize;
use std::sync::{Arc, Mutex};
use std::time::Duration;

const TOOL: &str = "run_code";
/// It is passed as an argument, and Linux limits one to 128 KiB.
const MAX_CODE: usize = 100 << 10;
/// For each of stdout and stderr, since a model has to read them.
const MAX_OUTPUT: usize = 64 << 10;
const DEFAULT_TIMEOUT_SECONDS: f64 = 120.0;

#[derive(Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(crate = "rmcp::schemars")]
struct Call {
    /// The whole program. Only what it prints comes back.
    code: String,
    /// By default python.
    #[serde(default)]
    language: Language,
    /// It is then killed. By default 120.
    timeout_seconds: Option<f64>,
}

#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(crate = "rmcp::schemars", inline)]
enum Language {
    #[default]
    Python,
    Javascript,
    Bash,
}

struct McpSession {
    scope: ApiScope,
    progress: ServerProgress,
    /// Created at the first call, and removed when this process ends, even if it is killed.
    created: Mutex<Option<RunningSandbox>>,
}

struct Handler(Arc<McpSession>);

impl McpSession {
    fn running(&self) -> Result<Sandbox> {
        let ctx = self.scope.context(&self.progress)?;
        let mut created = sbx_base::sync::lock(&self.created);
        if let Some(RunningSandbox { sandbox, .. }) = created.as_ref().filter(|created| created.sandbox.folder.exists())
        {
            driver::start_with(&ctx, sandbox, driver::StartOptions { follow_owner: true, kits: None })?;
            return Ok(sandbox.clone());
        }
        let granted =
            GrantedScope { shares: self.scope.shares.clone(), secrets: self.scope.secrets.clone(), lease: None };
        let name = Name::derive("mcp", &sbx_base::random::hex::<6>()?);
        let options = self.scope.options(CreateRequest { granted, ..CreateRequest::default() }, name)?;
        Ok(created.insert(create::find_or_create(&ctx, options, Purpose::RunUnattended)?).sandbox.clone())
    }

    async fn run(self: Arc<Self>, arguments: serde_json::Value) -> Result<Finished> {
        let Call { code, language, timeout_seconds } = serde_path_to_error::deserialize(arguments)?;
        ensure!(code.len() <= MAX_CODE, "the code is over {} KiB: write it to a file in parts", MAX_CODE >> 10);
        let program = match language {
            Language::Python => &["python3", "-u", "-c"][..],
            Language::Javascript => &["node", "-e"],
            Language::Bash => &["bash", "-lc"],
        };
        // A leading dash would be parsed as a flag.
        let code = if code.starts_with('-') { format!("\n{code}") } else { code };
        let command = program.iter().map(ToString::to_string).chain([code]).collect();
        let timeout = Duration::try_from_secs_f64(timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS))
            .context("timeout_seconds")?;
        let exec = Exec { command, ..Exec::default() };
        let mut restarts = 0;
        let process = loop {
            let session = self.clone();
            let sandbox = tokio::task::spawn_blocking(move || session.running()).await??;
            match client::spawn(&sandbox, exec.clone(), Some(timeout)).await {
                Err(error) if error.is::<Unreachable>() && restarts < Unreachable::MAX_RESTARTS => restarts += 1,
                spawned => break spawned?,
            }
        };
        Ok(process.finish(std::io::empty(), MAX_OUTPUT).await)
    }

    fn clean_up(&self) -> Result<()> {
        // A sandbox that is still being created is left to its supervisor.
        let Some(created) = self.created.try_lock().ok().and_then(|mut created| created.take()) else { return Ok(()) };
        let owner = created.owner.as_ref().context("the sandbox is not this process's own")?;
        removal::remove_or_keep(&self.scope.context(&self.progress)?, &created.sandbox, owner)?.map_or(Ok(()), Err)
    }
}

fn report(all: Finished) -> CallToolResult {
    let text = |bytes: &[u8]| sbx_base::text::printable(String::from_utf8_lossy(bytes).trim_end());
    let ending = all.ending;
    let mut parts = Vec::new();
    if !all.output.is_empty() {
        parts.push(text(&all.output));
    }
    if !all.errors.is_empty() {
        parts.push(format!("[stderr]\n{}", text(&all.errors)));
    }
    if all.is_truncated {
        parts.push(format!("[cut at {} KiB]", MAX_OUTPUT >> 10));
    }
    if ending.timed_out {
        parts.push("[killed at its timeout]".into());
    }
    if let Some(problem) = ending.problem {
        parts.push(format!("[{problem}]"));
    }
    if ending.status != 0 || all.output.is_empty() {
        parts.push(format!("[exit code {}]", ending.status));
    }
    let content = vec![ContentBlock::text(parts.join("\n"))];
    if ending.status == 0 { CallToolResult::success(content) } else { CallToolResult::error(content) }
}

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("sbx", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let folder = |share: &sbx_workspace::Share| {
            format!("{}{}", share.target, if share.read_only { " (read-only)" } else { "" })
        };
        let folders = sbx_base::text::some_of(self.0.scope.shares.iter().map(folder), 8).unwrap_or("none".into());
        let description = format!(
            "Run code in a private Linux VM, and get what it prints. Files and installed packages last between calls; \
             variables do not. It has sudo, and reaches only the hosts that the user allows, which usually include those \
             of apt, pip and npm. The user's folders in it: {folders}."
        );
        let tool = Tool::new(TOOL, description, serde_json::Map::new()).with_input_schema::<Call>();
        Ok(ListToolsResult::with_all_items(vec![tool]))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if request.name != TOOL {
            return Err(ErrorData::invalid_params(format!("the only tool is {TOOL}"), None));
        }
        let ran =
            context.ct.run_until_cancelled(self.0.clone().run(request.arguments.unwrap_or_default().into())).await;
        let failure = |error| CallToolResult::error(vec![ContentBlock::text(sbx_base::error::with_hint(&error))]);
        Ok(ran.unwrap_or_else(|| Err(anyhow::anyhow!("it was cancelled"))).map_or_else(failure, report).into())
    }
}

/// Serves until the client hangs up.
pub fn serve(scope: ApiScope, progress: Arc<dyn Progress + Send>) -> Result<()> {
    let session = Arc::new(McpSession { scope, progress: ServerProgress::new(progress), created: Mutex::default() });
    let served = crate::until_stopped(async {
        match Handler(session.clone()).serve((tokio::io::stdin(), tokio::io::stdout())).await {
            Err(rmcp::service::ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            service => Ok(service?.waiting().await.map(drop)?),
        }
    });
    session.clean_up().and(served)
}
