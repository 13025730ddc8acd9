//! Sandboxes for programs: the HTTP API, and a tool for MCP clients. `docs/api.md` has the rules.

mod address;
mod auth;
mod connection;
mod extract;
pub mod mcp_server;
mod problem;
mod routes;
mod server;
mod tokens;
mod unattended;
mod write_timeout;

pub use address::{Address, Tls};
pub use server::Settings;
pub use tokens::Tokens;

use anyhow::Result;
use sbx_base::progress::Progress;
use server::Server;
use std::sync::Arc;
use tokio::signal::unix::{SignalKind, signal};

/// Runs `work` until it ends, or until this process is told to.
fn until_stopped(work: impl Future<Output = Result<()>>) -> Result<()> {
    sbx_base::runtime::use_all_cpus();
    sbx_base::runtime::block_on(async {
        let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
        let (mut terminate, mut interrupt) = (terminate?, interrupt?);
        tokio::select! {
            result = work => result,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    })
}

/// The sandboxes stay when it returns.
pub fn serve(settings: Settings, progress: Arc<dyn Progress + Send>) -> Result<()> {
    sbx_host::confine::allow_many_descriptors();
    until_stopped(async {
        let listener = settings.address.bind().await?;
        let server = Arc::new(Server::new(settings, progress.clone())?);
        let early = server.clone();
        tokio::task::spawn_blocking(move || early.take_over()).await??;
        progress.notice(&format!("listening on {}", listener.describe(server.settings.tls.is_some())));
        tokio::join!(connection::accept(&listener, routes::router(&server), &server.settings), server.keep_sweeping());
        Ok(())
    })
}

/// The OpenAPI document.
pub fn document() -> impl serde::Serialize {
    routes::document()
}
