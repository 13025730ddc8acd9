//! Saves and restores a guest through QMP. Its RAM is shared, so QEMU leaves that out.

use crate::VmCommand;
use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

const MAX_LINE: u64 = 64 << 10;

pub struct Remote {
    socket: BufReader<UnixStream>,
    /// The state's file, as QEMU opens it.
    address: String,
    /// Numbers each command, so that the answer to one that was given up on is not taken for the next's.
    sent: u64,
}

impl Remote {
    pub(super) fn new(socket: UnixStream, state: i32) -> Self {
        Self { socket: BufReader::new(socket), address: format!("file:/proc/self/fd/{state}"), sent: 0 }
    }

    async fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.sent += 1;
        self.socket
            .write_all(json!({ "execute": command, "arguments": arguments, "id": self.sent }).to_string().as_bytes())
            .await?;
        loop {
            let mut line = Vec::new();
            ensure!((&mut self.socket).take(MAX_LINE).read_until(b'\n', &mut line).await? > 0, "QEMU has ended");
            let mut answer: Value = serde_json::from_slice(&line)?;
            if answer["id"] == self.sent {
                ensure!(answer["error"].is_null(), "QEMU refused {command}: {}", answer["error"]["desc"]);
                return Ok(answer["return"].take());
            }
        }
    }

    async fn migrate(&mut self, command: &str) -> Result<()> {
        let capabilities = json!({ "capabilities": [{ "capability": "x-ignore-shared", "state": true }] });
        self.call("migrate-set-capabilities", capabilities).await?;
        self.call(command, json!({ "uri": self.address })).await?;
        loop {
            let progress = self.call("query-migrate", json!({})).await?;
            match progress["status"].as_str() {
                // It reports that a moment before it takes orders again.
                Some("completed") if self.call("query-status", json!({})).await?["status"] != "finish-migrate" => {
                    return Ok(());
                }
                Some("failed" | "cancelled") => bail!("QEMU failed: {}", progress["error-desc"]),
                _ => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    }

    pub async fn order(&mut self, order: VmCommand) -> Result<()> {
        if self.sent == 0 {
            self.call("qmp_capabilities", json!({})).await?;
        }
        match order {
            VmCommand::Save => {
                self.call("stop", json!({})).await?;
                self.migrate("migrate").await
            }
            VmCommand::Load => self.migrate("migrate-incoming").await,
            VmCommand::Go => self.call("cont", json!({})).await.map(drop),
        }
    }
}
