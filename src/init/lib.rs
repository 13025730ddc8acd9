//! The guest's init: it boots the guest, and then serves the host's requests. Of sbx's crates it uses only the protocol.
//!
//! Nothing here is a security boundary: the agent is root in the guest if it wants to be.
//!
//! It stays in every guest's RAM and must link statically, so its dependencies are few, and none is written in C.

#![allow(clippy::disallowed_methods, reason = "init is a program of its own")]

mod addresses;
mod boot;
mod cgroup;
mod children;
mod command_log;
mod commits;
mod disk_limit;
mod dns;
mod exec;
mod exec_events;
mod fd;
mod files;
mod guest_only;
mod inotify_replay;
mod jdk;
mod jobs;
mod keystore;
mod locks;
mod logging;
mod network;
mod root;
mod routes;
mod seccomp_notify;
mod self_check;
mod server;
mod services;
mod shares;
mod sk_lookup;
mod spawn;
mod trust;
mod user_env;
mod users;
mod warmup;

use anyhow::{Context, Result};
use std::process::ExitCode;
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Init goes on after another thread's panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether this process was started by the kernel of an sbx guest.
pub fn is_in_guest() -> bool {
    std::process::id() == 1 && std::env::var_os(sbx_protocol::INIT_MARKER).is_some()
}

/// Runs until the guest powers off. Anywhere else it refuses, since it mounts over `/dev` and powers the machine off.
pub fn main() -> ExitCode {
    if !is_in_guest() {
        eprintln!("sbx-init runs only as the first process of an sbx guest");
        return ExitCode::FAILURE;
    }
    logging::install();
    if let Err(error) = run() {
        tracing::error!("{error:#}");
    }
    if let Err(error) = boot::power_off() {
        tracing::error!("{error:#}");
    }
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    boot::stage_one()?;
    cgroup::create().context("cannot make the control group")?;
    // One thread: it starts sooner, and nothing can reap a child before its parent has asked for it.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(server::run())
}
