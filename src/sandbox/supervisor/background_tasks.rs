//! What a supervisor does by itself: it follows the settings, the clock and the limits, and keeps its records saved.

use super::Supervisor;
use super::audit;
use super::saving::IfInUse;
use super::shutdown::ShutdownKind;
use crate::model::jobs::TIMED_OUT;
use crate::model::limits::{Limit, Usage};
use crate::model::{lease, system_log, usage};
use anyhow::Result;
use sbx_base::error::causes;
use sbx_base::sync::lock;
use sbx_base::versioned_file::Format;
use sbx_protocol::Request;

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
            self.save_network_log_on_change(),
            self.sync_guest_clock(),
            self.guard_disk_reserve(),
            self.track_usage(),
            self.sync_audit_log(),
            self.audit_guest_commands(),
            self.pause_when_idle(),
            self.pause_when_moved(),
            self.end_with_lease(),
            self.stop_asking_at_shutdown(),
            self.watch_agents(),
            self.follow_clone_head(),
            panic_on_signal()
        );
    }

    async fn follow_settings(self: &Arc<Self>) {
        let mut enforced = self.live.current().access;
        let mut wall_time = self.live.current().spec.limits.wall_time();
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
                self.proxy.audit.record_all(audit::rule_change_event(&enforced, &settings.access));
                self.locked.follow(&settings.access.policy.packages);
                enforced = settings.access;
                self.proxy.enforce();
                // In a task of its own, since a guest need not respond.
                if self.guest_edits.try_lock().is_ok() {
                    let supervisor = self.clone();
                    tokio::spawn(async move {
                        // The error is left out, since it may quote one of the guest's files.
                        if supervisor.push_guest_config().await.is_err() {
                            tracing::warn!("cannot update the guest's files after a change of settings");
                        }
                    });
                }
            }
        }
    }

    /// The guest gets to flush its disk, but sends nothing more.
    fn time_out(&self) {
        tracing::info!("its time limit has run out");
        self.is_timed_out.store(true, Relaxed);
        self.proxy.meter().limit(0);
        let usage = Usage { reached: vec![Limit::Time], ..usage::load(&self.sandbox).unwrap_or_default() };
        if let Err(error) = usage.save(&self.sandbox.usage_path()) {
            tracing::warn!("cannot record that the time limit ran out: {}", causes(&error));
        }
        self.tracker.end_all(TIMED_OUT, Some(Limit::Time));
        self.end(ShutdownKind::Graceful);
    }

    /// Stops a leased sandbox on time even if the API server that made it is gone. The final sweep then removes it.
    async fn end_with_lease(&self) {
        while self.sandbox.lease_path().exists() {
            if lease::has_expired(&self.sandbox) {
                tracing::info!("its time to live has run out");
                return self.end(ShutdownKind::Graceful);
            }
            sleep(4 * TICK).await;
        }
    }

    async fn pause_when_idle(self: &Arc<Self>) {
        loop {
            sleep(4 * TICK).await;
            if self.tracker.has_detached_work() || self.proxy.queue.is_any_held() {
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

    pub(super) fn save_network_log(&self) -> Result<()> {
        let mut saved = lock(&self.saved_network_log);
        let summary = self.proxy.log.summary();
        if summary != *saved {
            summary.save(&self.sandbox.log_path())?;
            *saved = summary;
        }
        Ok(())
    }

    pub(super) fn save_network_log_or_warn(&self) {
        if let Err(error) = self.save_network_log() {
            tracing::warn!("cannot save the network log: {}", causes(&error));
        }
    }

    async fn save_network_log_on_change(self: &Arc<Self>) {
        loop {
            self.proxy.log.changed().await;
            let supervisor = self.clone();
            let saved = tokio::task::spawn_blocking(move || supervisor.save_network_log()).await;
            if let Err(error) = saved.unwrap_or_else(|panic| Err(panic.into())) {
                tracing::warn!("cannot save the network log: {}", causes(&error));
            }
            sleep(LOG_INTERVAL).await;
        }
    }

    async fn track_usage(&self) {
        loop {
            sleep(CLOCK_INTERVAL).await;
            self.update_usage_or_warn().await;
            system_log::trim_log(&self.sandbox);
        }
    }

    /// A guest's clock stands still while the laptop sleeps or its vCPUs are paused.
    async fn sync_guest_clock(&self) {
        loop {
            sleep(CLOCK_INTERVAL).await;
            let asked = SystemTime::now();
            // A time that waited for the guest was stale on arrival, so it is followed by a fresh one.
            let mut set = self.guest.ask(&Request::SetClock(asked)).await;
            if set.is_ok() && asked.elapsed().is_ok_and(|wait| wait.as_millis() > 500) {
                set = self.guest.ask(&Request::SetClock(SystemTime::now())).await;
            }
            if let Err(error) = set {
                tracing::warn!("cannot set the guest's clock: {}", causes(&error));
            }
        }
    }
}
