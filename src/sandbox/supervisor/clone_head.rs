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
/// It prints the number of commits, the branch, and a word if the files are as they were committed.
const SCRIPT: &str = r#"
git rev-list --count --ignore-missing HEAD --not refs/sbx/start --remotes=origin || echo
echo "$(git branch --show-current)"
if [ "$1" = settled ] && changes=$(git --no-optional-locks status --porcelain) && [ -z "$changes" ]; then echo clean; fi
"#;

impl Supervisor {
    pub(super) async fn follow_clone_head(&self) {
        let Some(cloning) = self.live.current().spec.clone.clone() else { return };
        let mut asked: Option<(Instant, bool)> = None;
        loop {
            sleep(TICK).await;
            let last_active = self.activity.last_active();
            let has_settled = last_active.elapsed() > TICK;
            let is_due = asked.is_none_or(|(asked, had_settled)| match has_settled {
                true => asked < last_active || !had_settled,
                false => asked.elapsed() > INTERVAL,
            });
            if is_due && self.sandbox.cloned_mark().exists() {
                asked = Some((Instant::now(), has_settled));
                if let Err(error) = self.record_head(&cloning.top, has_settled).await {
                    tracing::debug!("cannot find the clone's branch: {}", causes(&error));
                }
            }
        }
    }

    async fn record_head(&self, top: &str, has_settled: bool) -> Result<()> {
        let command = ["sh", "-c", SCRIPT, "sh", if has_settled { "settled" } else { "busy" }].map(Into::into).into();
        let exec = Exec { command, folder: Some(top.into()), ..Exec::default() };
        let output = timeout(4 * INTERVAL, self.guest.output(exec)).await??;
        let output = String::from_utf8_lossy(&output);
        let mut lines = output.lines();
        let commits = lines.next().and_then(|count| count.parse().ok());
        let branch = lines.next().filter(|name| !name.is_empty()).map(|name| name.chars().take(MAX_BRANCH).collect());
        let head = Head { commits, branch, is_clean: lines.next() == Some("clean") };
        let path = self.sandbox.head_path();
        if Head::load(&path).ok().flatten().as_ref() != Some(&head) {
            head.save(&path)?;
        }
        Ok(())
    }
}
