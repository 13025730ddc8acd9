//! The threads that keep a running sandbox's view of the host fresh. They end with the process.

use crate::git::siblings::Siblings;
use crate::machine::guest_client::Guest;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use sbx_workspace::watch::Watcher;
use std::time::{Duration, Instant};

const EXPORT_INTERVAL: Duration = Duration::from_secs(2);

pub fn follow_host(sandbox: &Sandbox, spec: &Spec, watcher: Watcher, guest: Guest) {
    let runtime = tokio::runtime::Handle::current();
    if let Some(siblings) = Siblings::of(spec) {
        let (guest, runtime) = (guest.clone(), runtime.clone());
        std::thread::spawn(move || siblings.follow(&guest, &runtime));
    }
    // A guest that does not answer holds up only this thread, and the kernel bounds what queues meanwhile.
    std::thread::spawn(move || watcher.run(|request| drop(runtime.block_on(guest.ask(&request)))));
    if spec.clone.as_ref().is_some_and(|cloning| !cloning.parts().is_empty()) {
        let sandbox = sandbox.clone();
        std::thread::spawn(move || {
            let mut pause = EXPORT_INTERVAL;
            loop {
                std::thread::sleep(pause);
                let start = Instant::now();
                // The next command tries too, and reports the reason.
                // The spec is read anew, since a relink changes it.
                let _ = sandbox
                    .spec()
                    .and_then(|spec| spec.clone.iter().try_for_each(|it| crate::git::clone::export(&sandbox, it)));
                pause = EXPORT_INTERVAL.max(20 * start.elapsed()).min(15 * EXPORT_INTERVAL);
            }
        });
    }
}
