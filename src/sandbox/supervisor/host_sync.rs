//! The threads that keep a running sandbox's view of the host fresh. They end with the process.

use crate::git;
use crate::git::siblings::Siblings;
use crate::machine::guest_client::Guest;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use anyhow::Result;
use sbx_base::error::causes;
use sbx_workspace::watch::Watcher;
use std::time::{Duration, Instant};

const EXPORT_INTERVAL: Duration = Duration::from_secs(2);

pub fn follow_host(sandbox: &Sandbox, spec: &Spec, watcher: Watcher, guest: Guest) {
    let runtime = tokio::runtime::Handle::current();
    if let Some(siblings) = Siblings::of(spec) {
        let guest = guest.clone();
        let runtime = runtime.clone();
        std::thread::spawn(move || siblings.follow(&guest, &runtime));
    }
    // A guest that does not respond holds up only this thread, and the kernel bounds what queues meanwhile.
    std::thread::spawn(move || {
        watcher.run(|request| {
            if let Err(error) = runtime.block_on(guest.ask(&request)) {
                tracing::warn!("cannot tell the guest of a change on the host: {}", causes(&error));
            }
        })
    });
    if spec.clone.as_ref().is_some_and(|cloning| !cloning.parts().is_empty()) {
        let sandbox = sandbox.clone();
        std::thread::spawn(move || export_commits_forever(&sandbox));
    }
}

/// Keeps the host's newer commits where a clone can pull them.
fn export_commits_forever(sandbox: &Sandbox) {
    let mut pause = EXPORT_INTERVAL;
    let mut was_failing = false;
    loop {
        std::thread::sleep(pause);
        let start = Instant::now();
        let is_failing = export_commits(sandbox).is_err();
        // The error is left out, since it may quote the repository's config.
        if is_failing && !was_failing {
            tracing::warn!("cannot export the host's newer commits; the next command reports why");
        }
        was_failing = is_failing;
        pause = EXPORT_INTERVAL.max(20 * start.elapsed()).min(15 * EXPORT_INTERVAL);
    }
}

/// The spec is read anew, since a relink changes it.
fn export_commits(sandbox: &Sandbox) -> Result<()> {
    match &sandbox.spec()?.clone {
        Some(cloning) => git::clone::export(sandbox, cloning),
        None => Ok(()),
    }
}
