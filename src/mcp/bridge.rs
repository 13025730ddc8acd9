//! Runs a stdio server on the host, one process for each client's session.

use crate::{Message, Program};
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, WaitIdStatus, kill_process_group, waitid};
use sbx_base::sync::lock;
use sbx_secrets::CommandEnv;
use serde_json::Value;
use std::collections::HashMap;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::sync::{broadcast, oneshot};

/// Of one server, in one sandbox. Past it, the one that was used longest ago ends.
const MAX_SESSIONS: usize = 8;
const MAX_LINE: u64 = 64 << 20;
const ENDED: &str = "it has ended; run its command on the host, in /, to see why";

/// By the request's id. `None` once the server has ended.
type Pending = Arc<Mutex<Option<HashMap<String, oneshot::Sender<String>>>>>;

pub struct Bridge {
    server: String,
    program: Program,
    pub session: String,
    /// It is never reaped, so its group's number stays its own.
    _child: Child,
    pid: Pid,
    input: tokio::sync::Mutex<ChildStdin>,
    pending: Pending,
    unasked: broadcast::WeakSender<String>,
}

#[derive(Default)]
pub struct Bridges(Mutex<Vec<Arc<Bridge>>>);

async fn listen(output: ChildStdout, pending: Pending, unasked: broadcast::Sender<String>) {
    let mut output = BufReader::new(output);
    let mut line = Vec::new();
    while (&mut output).take(MAX_LINE).read_until(b'\n', &mut line).await.is_ok() && line.ends_with(b"\n") {
        // Many servers print other things as well.
        if let Ok(message @ Value::Object(_)) = serde_json::from_slice(&line) {
            if message.get("method").is_some() {
                // It fails only if no client is listening.
                let _ = unasked.send(message.to_string());
            } else if let Some(waiter) = lock(&pending).as_mut().and_then(|all| all.remove(&message["id"].to_string()))
            {
                // It fails only if the client has given up.
                let _ = waiter.send(message.to_string());
            }
        }
        line.clear();
    }
    lock(&pending).take();
}

/// How `pid` ended, without reaping it. `None` if it only closed its output, or has been reaped already.
async fn exit_status(pid: Pid) -> Option<WaitIdStatus> {
    // A process closes its output just before it can be waited for.
    for _ in 0..50 {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        if let Some(status) = waitid(WaitId::Pid(pid), options).ok()? {
            return Some(status);
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    None
}

async fn log_exit(server: &str, pid: Pid) {
    let status = exit_status(pid).await;
    let code = status.as_ref().and_then(WaitIdStatus::exit_status);
    let signal = status.as_ref().and_then(WaitIdStatus::terminating_signal);
    let pid = pid.as_raw_pid();
    if code.is_some_and(|code| code != 0) || signal.is_some_and(|signal| signal != Signal::KILL.as_raw()) {
        tracing::warn!(server, pid, code, signal, "an MCP server failed");
    } else {
        tracing::info!(server, pid, code, signal, "an MCP server ended");
    }
}

impl Bridge {
    fn start(server: &str, program: &Program, session: String, env: &CommandEnv) -> Result<Self> {
        let mut shell = tokio::process::Command::from(env.shell(&program.command));
        shell.envs(&program.env).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = shell.spawn().context("cannot start /bin/sh")?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("it has pipes")?;
        let pid = child.id().and_then(|id| Pid::from_raw(id as i32)).context(ENDED)?;
        tracing::info!(server, pid = pid.as_raw_pid(), "started an MCP server on the host");
        let pending = Arc::new(Mutex::new(Some(HashMap::new())));
        let sender = broadcast::Sender::new(16);
        let unasked = sender.downgrade();
        let listening = listen(output, pending.clone(), sender);
        let name = server.to_owned();
        tokio::spawn(async move {
            listening.await;
            log_exit(&name, pid).await;
        });
        Ok(Self {
            server: server.into(),
            program: program.clone(),
            session,
            _child: child,
            pid,
            input: input.into(),
            pending,
            unasked,
        })
    }

    /// Returns the response, if the message wants one.
    pub async fn send(&self, message: &Message) -> Result<Option<String>> {
        let (waiter, response) = oneshot::channel();
        if let Some(id) = message.request_id().map(Value::to_string) {
            let mut pending = lock(&self.pending);
            let pending = pending.as_mut().context(ENDED)?;
            pending.retain(|_, waiter| !waiter.is_closed());
            ensure!(!pending.contains_key(&id), "another request has that id");
            pending.insert(id, waiter);
        }
        self.input.lock().await.write_all((message.text() + "\n").as_bytes()).await.ok().context(ENDED)?;
        if message.request_id().is_some() { response.await.ok().context(ENDED).map(Some) } else { Ok(None) }
    }

    /// What the server says of its own accord from now on.
    pub fn unasked(&self) -> Option<broadcast::Receiver<String>> {
        Some(self.unasked.upgrade()?.subscribe())
    }

    pub fn end(&self) {
        lock(&self.pending).take();
        if let Err(error) = kill_process_group(self.pid, Signal::KILL) {
            tracing::debug!(server = self.server, %error, "cannot kill an MCP server");
        }
    }
}

impl Bridges {
    /// A client with no sessions has the empty one.
    pub fn start(&self, server: &str, program: &Program, session: String, host: &CommandEnv) -> Result<Arc<Bridge>> {
        let bridge = Arc::new(Bridge::start(server, program, session, host)?);
        let mut all = lock(&self.0);
        if all.iter().filter(|other| other.server == server).count() >= MAX_SESSIONS
            && let Some(oldest) = all.iter().position(|other| other.server == server)
        {
            all.remove(oldest).end();
        }
        all.push(bridge.clone());
        Ok(bridge)
    }

    pub fn find(&self, server: &str, session: &str) -> Option<Arc<Bridge>> {
        self.keep(|_, _| true);
        let mut all = lock(&self.0);
        let at = all.iter().position(|bridge| bridge.server == server && bridge.session == session)?;
        all[at..].rotate_left(1);
        all.last().cloned()
    }

    /// Ends the others.
    pub fn keep(&self, is_wanted: impl Fn(&str, &Program) -> bool) {
        let is_over = |it: &mut Arc<Bridge>| lock(&it.pending).is_none() || !is_wanted(&it.server, &it.program);
        for bridge in lock(&self.0).extract_if(.., is_over) {
            bridge.end();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_servers_exit_status_is_read_without_reaping_it() {
        let mut child = std::process::Command::new("sh").args(["-c", "exit 3"]).spawn().unwrap();
        let pid = Pid::from_child(&child);
        waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT).unwrap();
        assert_eq!(exit_status(pid).await.unwrap().exit_status(), Some(3));
        assert_eq!(child.wait().unwrap().code(), Some(3));
    }
}
