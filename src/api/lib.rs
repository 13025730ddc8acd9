//! The HTTP API, and the MCP server that runs code in a sandbox. `docs/api.md` has the rules.

mod address;
mod auth;
mod connection;
mod extract;
pub mod mcp_server;
mod problem;
mod routes;
mod server;
mod server_progress;
mod tokens;
mod write_timeout;

pub use address::{Address, Tls};
pub use server::Settings;
pub use tokens::Tokens;

use anyhow::Result;
use sbx_base::progress::Progress;
use server::Server;
use std::sync::Arc;
use tokio::signal::unix::{SignalKind, signal};

/// Runs `work` until it ends, or until SIGTERM or SIGINT.
fn until_stopped(work: impl Future<Output = Result<()>>) -> Result<()> {
    sbx_base::runtime::use_all_cpus();
    sbx_base::runtime::block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::select! {
            result = work => result,
            _ = terminate.recv() => Ok(()),
            _ = interrupt.recv() => Ok(()),
        }
    })
}

/// Serves until it is signalled. Its sandboxes outlive it.
pub fn serve(settings: Settings, progress: Arc<dyn Progress + Send>) -> Result<()> {
    sbx_host::confine::allow_many_descriptors();
    until_stopped(async {
        let listener = settings.address.bind().await?;
        let server = Arc::new(Server::new(settings, progress.clone())?);
        let adopter = server.clone();
        tokio::task::spawn_blocking(move || adopter.adopt_sandboxes()).await??;
        progress.notice(&format!("listening on {}", listener.describe(server.settings.tls.is_some())));
        tokio::join!(connection::accept(&listener, routes::router(&server), &server.settings), server.sweep_forever());
        Ok(())
    })
}

/// The OpenAPI document.
pub fn document() -> impl serde::Serialize {
    routes::document()
}
