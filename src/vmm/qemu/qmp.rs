//! Saves and restores a guest through QMP.

use super::{LOAD_SET, SAVE_SET, set_path};
use crate::VmCommand;
use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

const MAX_LINE: u64 = 64 << 10;
/// In bytes a second. By default QEMU spares a network that is not there.
const UNLIMITED_BANDWIDTH: u64 = 1 << 40;

pub(super) enum Migration {
    /// The RAM is shared, so QEMU leaves it out. The path is as QEMU opens it.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only Linux shares a guest's RAM"))]
    DevicesOnly(String),
    /// To one descriptor set, and from another.
    Stream,
}

pub struct Qmp {
    socket: BufReader<UnixStream>,
    migration: Migration,
    /// Whether it still has the stream open that it loaded.
    holds_snapshot: bool,
    /// Numbers each command, so that the response to one that was given up on is not taken for the next's.
    sent: u64,
}

impl Qmp {
    pub(super) fn new(socket: UnixStream, migration: Migration) -> Self {
        Self { socket: BufReader::new(socket), migration, holds_snapshot: false, sent: 0 }
    }

    async fn call(&mut self, command: &str, arguments: Value) -> Result<Value> {
        self.sent += 1;
        self.socket
            .write_all(json!({ "execute": command, "arguments": arguments, "id": self.sent }).to_string().as_bytes())
            .await?;
        loop {
            let mut line = Vec::new();
            ensure!((&mut self.socket).take(MAX_LINE).read_until(b'\n', &mut line).await? > 0, "QEMU has ended");
            let mut response: Value = serde_json::from_slice(&line)?;
            if response["id"] == self.sent {
                ensure!(response["error"].is_null(), "QEMU refused {command}: {}", response["error"]["desc"]);
                return Ok(response["return"].take());
            }
        }
    }

    async fn migrate(&mut self, command: &str, set: usize) -> Result<()> {
        let path = if let Migration::DevicesOnly(path) = &self.migration {
            let path = path.clone();
            let capabilities = json!({ "capabilities": [{ "capability": "x-ignore-shared", "state": true }] });
            self.call("migrate-set-capabilities", capabilities).await?;
            path
        } else {
            self.call("migrate-set-parameters", json!({ "max-bandwidth": UNLIMITED_BANDWIDTH })).await?;
            set_path(set)
        };
        self.call(command, json!({ "uri": format!("file:{path}") })).await?;
        loop {
            let progress = self.call("query-migrate", json!({})).await?;
            match progress["status"].as_str() {
                // It reports that a moment before it takes commands again.
                Some("completed") if self.call("query-status", json!({})).await?["status"] != "finish-migrate" => {
                    return Ok(());
                }
                Some("failed" | "cancelled") => bail!("QEMU failed: {}", progress["error-desc"]),
                _ => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
    }

    pub(crate) async fn execute(&mut self, command: VmCommand) -> Result<()> {
        if self.sent == 0 {
            self.call("qmp_capabilities", json!({})).await?;
        }
        match command {
            VmCommand::Save => {
                self.call("stop", json!({})).await?;
                self.migrate("migrate", SAVE_SET).await
            }
            VmCommand::Load => {
                self.holds_snapshot = matches!(self.migration, Migration::Stream);
                self.migrate("migrate-incoming", LOAD_SET).await
            }
            VmCommand::Resume => {
                self.call("cont", json!({})).await?;
                // Or a deleted snapshot would keep its space. QEMU before 9.1 closes it only while the guest runs.
                if std::mem::take(&mut self.holds_snapshot) {
                    self.call("remove-fd", json!({ "fdset-id": LOAD_SET })).await?;
                }
                Ok(())
            }
        }
    }
}
