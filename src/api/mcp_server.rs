//! `sbx mcp serve`: one sandbox for one MCP client, on standard input and output.

use crate::unattended::Unattended;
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
/// Of each output. A model has to read it.
const MAX_OUTPUT: usize = 64 << 10;
const USUAL_TIMEOUT: f64 = 120.0;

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
    offer: ApiScope,
    progress: Unattended,
    /// It is made at the first call, and goes with this process even if that is killed.
    made: Mutex<Option<RunningSandbox>>,
}

struct Handler(Arc<McpSession>);

impl McpSession {
    fn running(&self) -> Result<Sandbox> {
        let ctx = self.offer.context(&self.progress)?;
        let mut made = sbx_base::sync::lock(&self.made);
        if let Some(RunningSandbox { sandbox, .. }) = made.as_ref().filter(|made| made.sandbox.folder.exists()) {
            return driver::start_with(&ctx, sandbox, driver::StartOptions { follow_owner: true, kits: None })
                .map(|()| sandbox.clone());
        }
        let granted =
            GrantedScope { shares: self.offer.shares.clone(), secrets: self.offer.secrets.clone(), lease: None };
        let name = Name::derive("mcp", &sbx_base::random::hex::<6>()?);
        let options = self.offer.options(CreateRequest { granted, ..CreateRequest::default() }, name)?;
        Ok(made.insert(create::find_or_create(&ctx, options, Purpose::RunUnattended)?).sandbox.clone())
    }

    async fn run(self: Arc<Self>, arguments: serde_json::Value) -> Result<Finished> {
        let Call { code, language, timeout_seconds } = serde_path_to_error::deserialize(arguments)?;
        ensure!(code.len() <= MAX_CODE, "the code is over {} KiB: write it to a file in parts", MAX_CODE >> 10);
        let program = match language {
            Language::Python => &["python3", "-u", "-c"][..],
            Language::Javascript => &["node", "-e"],
            Language::Bash => &["bash", "-lc"],
        };
        // Or it would be taken for a flag.
        let code = if code.starts_with('-') { format!("\n{code}") } else { code };
        let command = program.iter().map(ToString::to_string).chain([code]).collect();
        let timeout =
            Duration::try_from_secs_f64(timeout_seconds.unwrap_or(USUAL_TIMEOUT)).context("timeout_seconds")?;
        let exec = Exec { command, ..Exec::default() };
        let mut restarts = 0;
        let process = loop {
            let bench = self.clone();
            let sandbox = tokio::task::spawn_blocking(move || bench.running()).await??;
            match client::spawn(&sandbox, exec.clone(), Some(timeout)).await {
                Err(error) if error.is::<Unreachable>() && restarts < Unreachable::MAX_RESTARTS => restarts += 1,
                spawned => break spawned?,
            }
        };
        Ok(process.finish(std::io::empty(), MAX_OUTPUT).await)
    }

    fn clear_away(&self) -> Result<()> {
        // One that is still being made is left to its supervisor.
        let Some(made) = self.made.try_lock().ok().and_then(|mut made| made.take()) else { return Ok(()) };
        let owner = made.owner.as_ref().context("the sandbox is not this process's own")?;
        removal::remove_or_keep(&self.offer.context(&self.progress)?, &made.sandbox, owner)?.map_or(Ok(()), Err)
    }
}

fn report(all: Finished) -> CallToolResult {
    let text = |bytes: &[u8]| sbx_base::text::printable(String::from_utf8_lossy(bytes).trim_end());
    let ending = all.ending;
    let parts = [
        (!all.output.is_empty()).then(|| text(&all.output)),
        (!all.errors.is_empty()).then(|| format!("[stderr]\n{}", text(&all.errors))),
        all.is_truncated.then(|| format!("[cut at {} KiB]", MAX_OUTPUT >> 10)),
        ending.timed_out.then(|| "[killed at its timeout]".into()),
        ending.problem.map(|problem| format!("[{problem}]")),
        (ending.status != 0 || all.output.is_empty()).then(|| format!("[exit code {}]", ending.status)),
    ];
    let content = vec![ContentBlock::text(Vec::from_iter(parts.into_iter().flatten()).join("\n"))];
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
        let folders = sbx_base::text::some_of(self.0.offer.shares.iter().map(folder), 8).unwrap_or("none".into());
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

/// Until the client hangs up.
pub fn serve(offer: ApiScope, progress: Arc<dyn Progress + Send>) -> Result<()> {
    let bench = Arc::new(McpSession { offer, progress: Unattended::new(progress), made: Mutex::default() });
    let served = crate::until_stopped(async {
        match Handler(bench.clone()).serve((tokio::io::stdin(), tokio::io::stdout())).await {
            Err(rmcp::service::ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            service => Ok(service?.waiting().await.map(drop)?),
        }
    });
    bench.clear_away().and(served)
}
