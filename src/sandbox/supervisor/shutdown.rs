//! Ends a running guest, gently if it can, and records how that went.

use super::Supervisor;
use super::metering::Measure;
use crate::machine::boot::{Exits, Processes};
use crate::model::crash_record;
use anyhow::Result;
use std::io;
use std::time::Duration;
use tokio::signal::unix::{Signal, SignalKind, signal};

/// A command that came just before a stop has this long, from its start, to finish.
const NEW_COMMAND_GRACE: Duration = Duration::from_secs(2);

/// How the supervisor shuts down. A later variant overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ShutdownKind {
    /// The guest gets to flush its disk.
    Graceful,
    /// Like `Graceful`, after a panic in the supervisor.
    Panicked,
    /// Like `Graceful`, as far as that is still possible: the VM, the file server or the channel has gone.
    Crashed,
    /// The guest is killed: its disk is flushed already, or not wanted.
    Now,
}

/// The signals that end a supervisor.
pub struct Signals {
    terminate: Signal,
    hang_up: Signal,
    interrupt: Signal,
    quit: Signal,
    pub has_arrived: bool,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            hang_up: signal(SignalKind::hangup())?,
            interrupt: signal(SignalKind::interrupt())?,
            quit: signal(SignalKind::quit())?,
            has_arrived: false,
        })
    }

    pub async fn next(&mut self) -> ShutdownKind {
        let (name, shutdown) = tokio::select! {
            _ = self.terminate.recv() => ("SIGTERM", ShutdownKind::Graceful),
            _ = self.hang_up.recv() => ("SIGHUP", ShutdownKind::Graceful),
            _ = self.interrupt.recv() => ("SIGINT", ShutdownKind::Graceful),
            _ = self.quit.recv() => ("SIGQUIT", ShutdownKind::Now),
        };
        tracing::info!("asked to stop, with {name}");
        self.has_arrived = true;
        shutdown
    }
}

/// Why the stop was not clean. `exits` are from before the supervisor killed what was left.
fn failure(shutdown: ShutdownKind, exits: Exits) -> Option<String> {
    match (shutdown, exits.vm, exits.file_server) {
        (ShutdownKind::Now, ..) => None,
        (_, Some(vm), _) if !vm.success() => Some(format!("its VM ended ({vm})")),
        (ShutdownKind::Graceful, Some(_), _) => None,
        (ShutdownKind::Panicked, ..) => Some("its supervisor panicked".into()),
        (_, _, Some(file_server)) if !file_server.success() => Some(format!("its file server ended ({file_server})")),
        (ShutdownKind::Crashed, Some(_), _) => Some("the guest powered off or reset by itself".into()),
        (_, None, _) => Some("the guest did not power off when it was asked to".into()),
    }
}

impl Supervisor {
    /// From now on, calls wait for this process to end, and their commands then start another.
    pub(super) fn end(&self, shutdown: ShutdownKind) {
        self.shutdown.send_modify(|known| *known = Some(shutdown).max(*known));
    }

    pub(super) async fn shut_down(
        &self,
        shutdown: ShutdownKind,
        processes: &mut Processes,
        signals: &mut Signals,
    ) -> Result<()> {
        self.end(shutdown);
        let mut shutdown_requests = self.shutdown.subscribe();
        let is_asked_for = shutdown == ShutdownKind::Graceful && signals.has_arrived;
        let power_off = async {
            if is_asked_for {
                self.activity.wait_for_new_commands(NEW_COMMAND_GRACE).await;
            }
            self.proxy.end_host_servers(None);
            // The counts are saved every few seconds anyway, and the file server may be gone.
            let _ = tokio::time::timeout(Duration::from_millis(200), self.update_usage(Measure::Counters)).await;
            if shutdown == ShutdownKind::Now {
                return ShutdownKind::Now;
            }
            // A pause that was under way may yet succeed.
            let paused =
                async { drop(shutdown_requests.wait_for(|requested| *requested == Some(ShutdownKind::Now)).await) };
            tokio::select! {
                _gate = self.gate.write() => processes.request_power_off(&self.guest).await,
                () = paused => return ShutdownKind::Now,
            }
            shutdown
        };
        let shutdown = tokio::select! {
            shutdown = power_off => shutdown,
            () = async { while signals.next().await != ShutdownKind::Now {} } => shutdown,
        };
        let exits = processes.exits();
        self.proxy.stop().await;
        processes.kill().await;
        for (name, status) in [("VM", exits.vm), ("file server", exits.file_server)] {
            match status {
                Some(status) => tracing::info!("the {name} ended ({status})"),
                None => tracing::info!("the {name} was still there, and was killed"),
            }
        }
        // This is the last chance to learn where a folder went. Commands can still search for it.
        if tokio::time::timeout(Duration::from_secs(1), self.has_lost_a_folder()).await.is_err() {
            tracing::warn!("cannot check in time whether a folder was moved");
        }
        self.audit_stop();
        let saved = self.save_network_log().and(self.tracker.save(&self.tracker.jobs()));
        let is_cut_off = shutdown == ShutdownKind::Now && self.reserve_guard.is_overrun() && !self.sandbox.is_paused();
        let overrun = is_cut_off.then(|| "it was killed, since it was filling the host's disk".to_owned());
        match failure(shutdown, exits).or(overrun) {
            Some(cause) => {
                let cause = self.console.panic().await.map_or(cause, |why| format!("its kernel panicked ({why})"));
                tracing::warn!("stopped uncleanly: {cause}");
                crash_record::record(&self.sandbox, &cause)?;
            }
            None => tracing::info!("{}", if self.sandbox.is_paused() { "paused" } else { "stopped" }),
        }
        saved
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    #[test]
    fn a_stop_is_clean_only_if_the_guest_obeyed_and_the_blame_goes_to_what_died_first() {
        let [ok, killed, failed] = [0, 9, 1 << 8].map(|raw| Some(ExitStatus::from_raw(raw)));
        let cases = [
            (ShutdownKind::Graceful, ok, ok, None),
            (ShutdownKind::Graceful, ok, None, None),
            (ShutdownKind::Now, None, None, None),
            (ShutdownKind::Graceful, None, None, Some("did not power off")),
            (ShutdownKind::Graceful, killed, ok, Some("its VM ended (signal: 9")),
            (ShutdownKind::Crashed, killed, failed, Some("its VM ended (signal: 9")),
            (ShutdownKind::Crashed, ok, killed, Some("its file server ended (signal: 9")),
            (ShutdownKind::Crashed, None, killed, Some("its file server ended (signal: 9")),
            (ShutdownKind::Crashed, ok, ok, Some("by itself")),
        ];
        for (index, (shutdown, vm, file_server, wanted)) in cases.into_iter().enumerate() {
            let found = failure(shutdown, Exits { vm, file_server });
            assert_eq!(found.is_some(), wanted.is_some(), "case {index}: {found:?}");
            assert!(found.unwrap_or_default().contains(wanted.unwrap_or_default()), "case {index}");
        }
    }
}
