//! Runs commands, either to completion or with their output streamed and their input open.

use super::{SandboxParam, ServerState, fields};
use crate::extract::{InScopeSandbox, Json, Query, Upload};
use crate::problem::{ApiResult, Code, Problem};
use crate::server::Server;
use crate::write_timeout::CLIENT_TIMEOUT;
use axum::body::Body;
use axum::extract::{RawPathParams, State, rejection::RawPathParamsRejection};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, stream};
use sbx_base::size::Size;
use sbx_protocol::Exec;
use sbx_sandbox::client::exec_stream::{Event, ExitInfo, Input, Process};
use sbx_sandbox::{Name, Sandbox, Unreachable, client, driver};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::timeout;
use utoipa::{IntoParams, ToSchema};

/// For each of stdout and stderr, unless they are streamed.
const MAX_OUTPUT: usize = 4 << 20;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Command {
    /// The program and its arguments. No shell reads them.
    #[schema(min_items = 1)]
    command: Vec<String>,
    #[serde(default)]
    #[schema(schema_with = fields::variables)]
    env: BTreeMap<String, String>,
    /// `USER` or `USER:GROUP`, by name or number. By default `agent`, who has sudo.
    user: Option<String>,
    /// By default the sandbox's working folder.
    workdir: Option<String>,
    /// All of its input. Without this, a streamed command's input stays open.
    stdin: Option<String>,
    /// It is then killed. By default only the sandbox's end limits it.
    #[schema(value_type = Option<u32>, minimum = 1, maximum = 4294967295_u32)]
    timeout_seconds: Option<NonZeroU32>,
}

#[derive(Serialize, ToSchema)]
pub struct Exit {
    /// As a shell reports it: 124 at its timeout, 125 if sbx failed, 127 for no such program, 128 + N for a signal.
    exit_code: u8,
    timed_out: bool,
    /// What the sandbox had to do with a failure, such as running out of memory.
    problem: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
pub struct Outcome {
    #[serde(flatten)]
    exit: Exit,
    /// Bytes that are not UTF-8 are replaced. Stream it to get them as they are.
    stdout: String,
    stderr: String,
    /// One of the two was cut at 4 MiB.
    truncated: bool,
}

/// One line of a stream: `started`, any output, then `exit`.
#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum StreamEvent {
    Started { id: String },
    Stdout { base64: String },
    Stderr { base64: String },
    Exit(Exit),
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Signal {
    /// Its number: 2 interrupts, 15 terminates and 9 kills.
    #[schema(minimum = 1, maximum = 31)]
    signal: u8,
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[expect(dead_code)]
struct ProcessParam {
    /// From its `started` event.
    id: String,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StdinQuery {
    /// End its input after this body.
    #[serde(default)]
    close: bool,
}

/// A streamed command, which other requests can find for as long as its stream lasts.
struct RegisteredProcess {
    server: Arc<Server>,
    key: (Name, String),
    process: Process,
}

impl Drop for RegisteredProcess {
    fn drop(&mut self) {
        self.server.inputs().remove(&self.key);
    }
}

impl From<ExitInfo> for Exit {
    fn from(ExitInfo { status, timed_out, problem }: ExitInfo) -> Self {
        Self { exit_code: status, timed_out, problem }
    }
}

impl From<Event> for StreamEvent {
    fn from(event: Event) -> Self {
        match event {
            Event::Output(data) => Self::Stdout { base64: BASE64_STANDARD.encode(data) },
            Event::ErrorOutput(data) => Self::Stderr { base64: BASE64_STANDARD.encode(data) },
            Event::Ended(ending) => Self::Exit(ending.into()),
        }
    }
}

/// Spawns a command, and first starts or resumes the sandbox if need be.
pub async fn start(
    server: &Arc<Server>,
    sandbox: &Sandbox,
    exec: Exec,
    timeout: Option<Duration>,
) -> ApiResult<Process> {
    let mut restarts = 0;
    loop {
        server.work_on(sandbox, |_, ctx, sandbox| Ok(driver::start(ctx, sandbox)?)).await?;
        match client::spawn(sandbox, exec.clone(), timeout).await {
            Err(error) if error.is::<Unreachable>() && restarts < Unreachable::MAX_RESTARTS => restarts += 1,
            spawned => return spawned.map_err(|error| server.unless_gone(&sandbox.name, Code::Conflict.of(error))),
        }
    }
}

impl Command {
    /// Also returns the text for its standard input.
    async fn start(self, server: &Arc<Server>, sandbox: &Sandbox) -> ApiResult<(Process, Option<String>)> {
        if self.command.is_empty() {
            return Err(Code::Invalid.because("command: it is empty", "a program and its arguments"));
        }
        fields::check_variables(&self.env)?;
        let exec =
            Exec { command: self.command, env: self.env, user: self.user, folder: self.workdir, ..Exec::default() };
        let timeout = self.timeout_seconds.map(|seconds| Duration::from_secs(seconds.get().into()));
        Ok((start(server, sandbox, exec, timeout).await?, self.stdin))
    }
}

fn ended() -> Problem {
    Code::NotFound.because("there is no such process, or it or its input has ended", "the id in a `started` event")
}

fn input_of(
    server: &Server,
    sandbox: Sandbox,
    path: Result<RawPathParams, RawPathParamsRejection>,
) -> ApiResult<Input> {
    let id = path.ok().and_then(|path| path.iter().last().map(|(_, id)| id.to_owned())).unwrap_or_default();
    server.inputs().get(&(sandbox.name, id)).cloned().ok_or_else(ended)
}

/// Run a command to its end
///
/// A command that fails is still a 200. If the client leaves, the command is killed.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/exec", params(SandboxParam), request_body = Command, responses((status = 200, description = "It has ended", body = Outcome)))]
pub async fn run_command(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    Json(command): Json<Command>,
) -> ApiResult<axum::Json<Outcome>> {
    let (process, stdin) = command.start(&server, &sandbox).await?;
    let all = process.finish(stdin.unwrap_or_default().as_bytes(), MAX_OUTPUT).await;
    let [stdout, stderr] = [all.output, all.errors].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Ok(axum::Json(Outcome { exit: all.ending.into(), stdout, stderr, truncated: all.is_truncated }))
}

/// Start a command and stream its output
///
/// The command is killed if the client leaves, or leaves output unread for 30 seconds.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/processes", params(SandboxParam), request_body = Command, responses(
    (status = 200, description = "One event on each line", body = StreamEvent, content_type = "application/x-ndjson"),
))]
pub async fn stream_command(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    Json(command): Json<Command>,
) -> ApiResult<impl IntoResponse> {
    let (process, stdin) = command.start(&server, &sandbox).await?;
    let id = sbx_base::random::hex::<8>()?;
    let key = (sandbox.name, id.clone());
    let input = process.input.clone();
    server.inputs().insert(key.clone(), input.clone());
    if let Some(text) = stdin {
        // A command that ends without reading its input has not failed.
        tokio::spawn(async move { input.write(text.as_bytes()).await && input.close().await });
    }
    let rest = stream::unfold(RegisteredProcess { server, key, process }, async |mut listed| {
        listed.process.next().await.map(|event| (event.into(), listed))
    });
    let events = stream::iter([StreamEvent::Started { id }]).chain(rest);
    let lines = events.map(|event| serde_json::to_string(&event).map(|line| line + "\n"));
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)))
}

/// Write to a streamed command's input
///
/// It responds once the command has read all but the last 256 KiB, so keep reading the stream meanwhile.
/// It gives up on a command that reads nothing for 30 seconds.
#[utoipa::path(post, path = "/v1/sandboxes/{name}/processes/{id}/stdin", params(SandboxParam, ProcessParam, StdinQuery),
    request_body(content = inline(fields::Bytes), content_type = "application/octet-stream"),
    responses((status = 204, description = "It is on its way")),
)]
pub async fn write_stdin(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    path: Result<RawPathParams, RawPathParamsRejection>,
    Query(StdinQuery { close }): Query<StdinQuery>,
    body: Body,
) -> ApiResult<StatusCode> {
    let input = input_of(&server, sandbox, path)?;
    let mut upload = Upload::new(body, Size(u64::MAX));
    while let Some(data) = upload.next().await? {
        let unread = |_| Code::Conflict.because("the command has stopped reading, and has only part of this", "a file");
        let is_written = timeout(CLIENT_TIMEOUT, input.write(&data)).await.map_err(unread)?;
        if !is_written {
            return Err(ended());
        }
    }
    if close {
        // If the command has ended meanwhile, its input is closed anyway.
        input.close().await;
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Signal a streamed command
#[utoipa::path(post, path = "/v1/sandboxes/{name}/processes/{id}/signal", params(SandboxParam, ProcessParam), request_body = Signal,
    responses((status = 204, description = "It is on its way to the command's process group")),
)]
pub async fn send_signal(
    State(server): ServerState,
    InScopeSandbox(sandbox): InScopeSandbox,
    path: Result<RawPathParams, RawPathParamsRejection>,
    Json(Signal { signal }): Json<Signal>,
) -> ApiResult<StatusCode> {
    if !(1..=31).contains(&signal) {
        return Err(Code::Invalid.because(format!("signal: there is no signal {signal}"), "one from 1 to 31"));
    }
    let is_sent = input_of(&server, sandbox, path)?.signal(signal).await;
    if is_sent { Ok(StatusCode::NO_CONTENT) } else { Err(ended()) }
}
