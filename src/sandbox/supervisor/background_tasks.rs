//! What a supervisor does by itself: it follows the settings, the clock and the limits, and keeps its records saved.

use super::Supervisor;
use super::saving::IfInUse;
use super::shutdown::Ending;
use crate::model::jobs::TIMED_OUT;
use crate::model::limits::{Limit, Usage};
use crate::model::{lease, system_log, usage};
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::versioned_file::Format;
use sbx_protocol::Request;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};
use tokio::time::sleep;

/// A new connection or request sees a change at once. This is for those that are open, and for times that run out.
const TICK: Duration = Duration::from_millis(250);
const LOG_INTERVAL: Duration = Duration::from_secs(1);
const CLOCK_INTERVAL: Duration = Duration::from_secs(5);

/// In a debug build SIGUSR2 causes a panic, so that tests can see what one leaves behind.
async fn panic_on_signal() {
    use tokio::signal::unix::{SignalKind, signal};
    if cfg!(debug_assertions)
        && let Ok(mut signals) = signal(SignalKind::user_defined2())
    {
        signals.recv().await;
        panic!("SIGUSR2 asked for a panic");
    }
}

impl Supervisor {
    pub(super) async fn run_background_tasks(self: &Arc<Self>) {
        tokio::join!(
            self.follow_settings(),
            self.keep_log_saved(),
            self.keep_time(),
            self.keep_reserve(),
            self.keep_counting(),
            self.keep_witness(),
            self.pause_when_idle(),
            self.pause_when_moved(),
            self.end_with_lease(),
            panic_on_signal()
        );
    }

    async fn follow_settings(self: &Arc<Self>) {
        let (mut enforced, mut wall_time) = (self.live.current().access, self.live.current().spec.limits.wall_time());
        loop {
            sleep(TICK).await;
            let settings = self.live.current();
            // A new limit is for the run that is about to begin.
            if std::mem::replace(&mut wall_time, settings.spec.limits.wall_time()) != wall_time {
                self.begin_run();
            }
            if wall_time.is_some_and(|most| self.run_time() >= most) {
                self.time_out();
                return;
            }
            if !Arc::ptr_eq(&settings.access, &enforced) {
                self.proxy.audit.record_all(super::audit::change_of_rules(&enforced, &settings.access));
                self.locked.follow(&settings.access.policy.packages);
                enforced = settings.access;
                self.proxy.enforce();
                // Apart, since a guest need not answer.
                let server = self.clone();
                self.written.try_lock().is_ok().then(|| tokio::spawn(async move { server.guest_config().await }));
            }
        }
    }

    /// The guest gets to flush its disk, but sends nothing more.
    fn time_out(&self) {
        tracing::info!("its time limit has run out");
        self.is_timed_out.store(true, Relaxed);
        self.proxy.meter().limit(0);
        let _ = Usage { reached: vec![Limit::Time], ..usage::load(&self.sandbox).unwrap_or_default() }
            .save(&self.sandbox.usage_path());
        self.tracker.end_all(TIMED_OUT, Some(Limit::Time));
        self.end(Ending::Graceful);
    }

    /// It does not count on the server that made it, which may be gone. The sweep at its end then removes it.
    async fn end_with_lease(&self) {
        while self.sandbox.lease_path().exists() {
            if lease::has_expired(&self.sandbox) {
                tracing::info!("its time to live has run out");
                return self.end(Ending::Graceful);
            }
            sleep(4 * TICK).await;
        }
    }

    async fn pause_when_idle(self: &Arc<Self>) {
        loop {
            sleep(4 * TICK).await;
            if self.tracker.has_detached_work() {
                self.activity.touch();
            }
            let spec = self.live.current().spec;
            if spec.limits.idle_time().is_some_and(|most| self.activity.idle_for() >= most) && !self.is_owned {
                // If that fails, it is tried again after as long.
                if let Err(error) = self.pause(IfInUse::Refuse).await {
                    tracing::warn!("it is idle, but did not pause: {}", causes(&error));
                }
                self.activity.touch();
            }
        }
    }

    pub(super) fn save_log(&self) -> Result<()> {
        let mut saved = sbx_base::sync::lock(&self.saved_log);
        let summary = self.proxy.log.summary();
        if summary != *saved {
            summary.save(&self.sandbox.log_path())?;
            *saved = summary;
        }
        Ok(())
    }

    async fn keep_log_saved(self: &Arc<Self>) {
        loop {
            self.proxy.log.changed().await;
            let server = self.clone();
            let _ = tokio::task::spawn_blocking(move || server.save_log()).await;
            sleep(LOG_INTERVAL).await;
        }
    }

    /// Applies the limits on bytes, and saves what has been used of them. The RAM alone is worth that only `in_full`.
    pub(super) async fn measure(&self, in_full: bool) -> Result<()> {
        let ([most_written, most_sent], meter, before) =
            (self.live.current().spec.limits.left(&self.used_before), self.proxy.meter(), &self.used_before);
        let mut controls = self.controls.lock().await;
        let (quota, is_timed_out) = (controls.files.count(most_written).await?, self.is_timed_out.load(Relaxed));
        meter.limit(if is_timed_out { 0 } else { most_sent });
        let reached = [
            (is_timed_out, Limit::Time),
            (quota.has_refused, Limit::Write),
            (self.room.is_overrun(), Limit::DiskReserveOverrun),
            (meter.is_used_up() && !is_timed_out, Limit::Upload),
        ];
        let saved = usage::load(&self.sandbox)?;
        let usage = Usage {
            written: before.written.saturating_add(quota.used),
            sent: before.sent + meter.sent.load(Relaxed),
            received: before.received + meter.received.load(Relaxed),
            seconds: self
                .live
                .current()
                .spec
                .limits
                .wall_time()
                .map_or(0, |_| self.run_time().as_secs_f64().round() as u64),
            ram: if in_full { controls.ram.metadata()?.blocks() * 512 } else { saved.ram },
            reached: reached.into_iter().filter_map(|(is_reached, limit)| is_reached.then_some(limit)).collect(),
        };
        if usage == saved { Ok(()) } else { usage.save(&self.sandbox.usage_path()) }
    }

    async fn keep_counting(&self) {
        loop {
            sleep(CLOCK_INTERVAL).await;
            let _ = self.measure(false).await;
            system_log::trim_log(&self.sandbox);
        }
    }

    /// A guest's clock stands still while the laptop sleeps or its VM is held.
    async fn keep_time(&self) {
        loop {
            sleep(CLOCK_INTERVAL).await;
            let asked = SystemTime::now();
            // A time that waited for the guest was stale on arrival, so it is followed by a fresh one.
            if self.guest.ask(&Request::SetClock(asked)).await.is_ok()
                && asked.elapsed().is_ok_and(|wait| wait.as_millis() > 500)
            {
                let _ = self.guest.ask(&Request::SetClock(SystemTime::now())).await;
            }
        }
    }
}
