//! Keeps a clone's branch and its number of commits on record, so that a listing need not ask the guest.

use super::Supervisor;
use crate::model::activity::Head;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::versioned_file::Format;
use sbx_protocol::Exec;
use std::time::{Duration, Instant};
use tokio::time::{sleep, timeout};

const TICK: Duration = Duration::from_secs(1);
/// While the guest is in constant use. It is also asked as soon as that ends.
const INTERVAL: Duration = Duration::from_secs(15);
const MAX_BRANCH: usize = 200;
const SCRIPT: &str =
    "git rev-list --count --ignore-missing HEAD --not refs/sbx/start --remotes=origin; git branch --show-current";

impl Supervisor {
    pub(super) async fn follow_clone_head(&self) {
        let Some(cloning) = self.live.current().spec.clone.clone() else { return };
        let mut asked: Option<Instant> = None;
        loop {
            sleep(TICK).await;
            let last_active = self.activity.last_active();
            let has_settled = last_active.elapsed() > TICK;
            let is_due = asked.is_none_or(|asked| asked < last_active && (has_settled || asked.elapsed() > INTERVAL));
            if is_due && self.sandbox.cloned_mark().exists() {
                asked = Some(Instant::now());
                if let Err(error) = self.record_head(&cloning.top).await {
                    tracing::debug!("cannot find the clone's branch: {}", causes(&error));
                }
            }
        }
    }

    async fn record_head(&self, top: &str) -> Result<()> {
        let command = ["sh", "-c", SCRIPT].map(Into::into).into();
        let exec = Exec { command, folder: Some(top.into()), ..Exec::default() };
        let output = timeout(4 * INTERVAL, self.guest.output(exec)).await??;
        let output = String::from_utf8_lossy(&output);
        let mut lines = output.lines();
        let commits = lines.next().and_then(|count| count.parse().ok());
        let head = Head { commits, branch: lines.next().map(|name| name.chars().take(MAX_BRANCH).collect()) };
        let path = self.sandbox.head_path();
        if Head::load(&path).ok().flatten().as_ref() != Some(&head) {
            head.save(&path)?;
        }
        Ok(())
    }
}
