//! Counts what a running guest uses, applies the limits on bytes, and keeps `usage.json`.

use super::Supervisor;
use crate::model::limits::{Limit, Usage};
use crate::model::usage;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::sync::lock;
use sbx_base::versioned_file::Format;
use std::sync::atomic::Ordering::Relaxed;

#[derive(Clone, Copy, PartialEq)]
pub enum Measure {
    Counters,
    /// The RAM's size changes all the time, so it is worth a write only when someone asks.
    CountersAndRam,
}

impl Supervisor {
    /// Applies the limits on bytes, and saves what has been used of them.
    pub(super) async fn update_usage(&self, measure: Measure) -> Result<()> {
        let limits = self.live.current().spec.limits;
        let before = &self.used_before;
        let [most_written, most_sent] = limits.left(before);
        let meter = self.proxy.meter();
        let mut controls = self.controls.lock().await;
        let quota = controls.files.count(most_written).await?;
        let is_timed_out = self.is_timed_out.load(Relaxed);
        meter.limit(if is_timed_out { 0 } else { most_sent });
        let tokens = self.proxy.tokens.used();
        let reached = [
            (is_timed_out, Limit::Time),
            (quota.has_refused, Limit::Write),
            (self.reserve_guard.is_overrun(), Limit::DiskReserveOverrun),
            (meter.is_used_up() && !is_timed_out, Limit::Upload),
            (limits.max_tokens.is_some_and(|most| tokens.total() >= most.0), Limit::Tokens),
        ];
        let saved = usage::load(&self.sandbox)?;
        let usage = Usage {
            written: before.written.saturating_add(quota.used),
            sent: before.sent + meter.sent.load(Relaxed),
            received: before.received + meter.received.load(Relaxed),
            tokens,
            tokens_before_run: *lock(&self.tokens_before_run),
            seconds: limits.wall_time().map_or(0, |_| self.run_time().as_secs_f64().round() as u64),
            ram: if measure == Measure::CountersAndRam { controls.ram.shared_bytes()? } else { saved.ram },
            reached: reached.into_iter().filter_map(|(is_reached, limit)| is_reached.then_some(limit)).collect(),
        };
        if usage == saved { Ok(()) } else { usage.save(&self.sandbox.usage_path()) }
    }

    /// For callers that must go on even if the disk is full, or the file server has gone.
    pub(super) async fn update_usage_or_warn(&self) {
        if let Err(error) = self.update_usage(Measure::Counters).await {
            tracing::warn!("cannot update the usage: {}", causes(&error));
        }
    }
}
