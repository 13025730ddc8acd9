//! The process's one async runtime, for code that is otherwise synchronous.

use anyhow::{Context, Result};
use std::sync::OnceLock;
use tokio::runtime::{Builder, Runtime};

/// It is never dropped, since a DNS lookup or a blocked write may never return.
static RUNTIME: OnceLock<std::io::Result<Runtime>> = OnceLock::new();

/// Gives the runtime a worker thread for each CPU. A server calls this before anything else.
pub fn use_all_cpus() {
    RUNTIME.get_or_init(|| Builder::new_multi_thread().enable_all().build());
}

/// Runs `work` on this thread, which is thus the parent of any process that it starts.
///
/// A task that `work` spawns outlives it, and runs on during later calls.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = RUNTIME.get_or_init(|| Builder::new_current_thread().enable_all().build());
    runtime.as_ref().context("cannot start the async runtime")?.block_on(work)
}
