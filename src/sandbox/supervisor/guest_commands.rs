//! Logs the commands that the guest says that its programs have run.

use super::Supervisor;
use anyhow::Result;
use sbx_audit::{Event, Kind, command_line};
use sbx_protocol::{CommandReport, Request};
use sbx_secret_scan::{detectors, variable};
use std::sync::Arc;
use std::time::Duration;
use tokio::io::AsyncWriteExt;

/// After each report the guest waits at least this long, and several times as long as the report took to log.
const MIN_REST: Duration = Duration::from_millis(10);
const REST_FACTOR: u32 = 4;
const MAX_REST: Duration = Duration::from_secs(1);
/// Of the commands, and of the counted names, in one report. Init sends fewer.
const MAX_ITEMS: usize = 256;
/// A shorter value would be found in all sorts of commands.
const MIN_SECRET: usize = 6;

impl Supervisor {
    /// Without the values of the sandbox's secrets and secret environment variables, nor what looks like others.
    pub(super) fn without_secrets(&self, command: Vec<String>) -> Vec<String> {
        let settings = self.live.current();
        let is_secret = |(name, value): &(&String, &String)| value.len() >= MIN_SECRET && variable::names_secret(name);
        let values = Vec::from_iter(settings.spec.env.iter().filter(is_secret).map(|(_, value)| value));
        let redact = |word: &String| {
            let word = settings.access.broker.redact(word);
            values.iter().fold(word, |word, value| word.replace(*value, detectors::REDACTED))
        };
        command_line::redact(command.iter().map(redact).collect())
    }

    fn record_commands(&self, report: CommandReport) {
        let event = |program: &str| Event::new(Kind::Command, "run").with("program", program).by_guest();
        let program_of = |command: &[String]| command.first()?.rsplit('/').next().map(String::from);
        let mut events = Vec::new();
        for ran in report.commands.into_iter().take(MAX_ITEMS) {
            let Some(command) = command_line::unwrap(ran.command) else {
                self.proxy.audit.count(&event("(shell set-up)"), 1);
                continue;
            };
            let command = self.without_secrets(command);
            let program = program_of(&command).unwrap_or_default();
            events.push(event(&program).with("command", command).with("folder", ran.folder));
        }
        self.proxy.audit.record_all(events);
        // A sum names only the first few.
        let mut others = Vec::from_iter(report.others.into_iter().take(MAX_ITEMS));
        others.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        for (program, count) in others {
            self.proxy.audit.count(&event(&program), count.into());
        }
    }

    async fn follow_commands(self: &Arc<Self>) -> Result<()> {
        let mut stream = self.guest.open(&Request::ReportCommands).await?;
        loop {
            let report = sbx_protocol::receive(&mut stream, CommandReport::MAX_BYTES).await?;
            let began = std::time::Instant::now();
            let supervisor = self.clone();
            tokio::task::spawn_blocking(move || supervisor.record_commands(report)).await?;
            stream.write_all(&[0]).await?;
            stream.flush().await?;
            tokio::time::sleep((REST_FACTOR * began.elapsed()).clamp(MIN_REST, MAX_REST)).await;
        }
    }

    pub(super) async fn audit_guest_commands(self: &Arc<Self>) {
        // The error is left out, since it may quote a command.
        if self.follow_commands().await.is_err() {
            tracing::debug!("the guest no longer reports its commands");
        }
    }
}
