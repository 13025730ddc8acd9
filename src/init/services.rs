//! Starts a server in the background, and has its clients wait until it is ready.
//!
//! So a sandbox starts at once, and yet its first command finds the database there.

use crate::children::Children;
use crate::{sk_lookup, spawn};
use anyhow::{Context, Result};
use sbx_protocol::{Exec, relay};
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tracing::{debug, warn};

/// After this long, clients get whatever answers on the port.
const MAX_WAIT: Duration = Duration::from_secs(600);
/// For a handshake that was under way when the port was released.
const LINGER: Duration = Duration::from_secs(2);

/// Connections to `port` wait in a backlog until the command has ended.
pub fn start(children: &Children, request: &Exec, port: u16) -> Result<()> {
    let (backlog, link) = sk_lookup::catch_port(port).with_context(|| format!("cannot hold port {port}"))?;
    let backlog = TcpListener::try_from(backlog)?;
    let (child, streams) = spawn::start(children, request)?;
    tokio::spawn(async move {
        if !matches!(tokio::time::timeout(MAX_WAIT, child.status).await, Ok(Ok(0))) {
            warn!("the start-up command for port {port} did not succeed");
        }
        drop((link, streams));
        while let Ok(Ok((client, _))) = tokio::time::timeout(LINGER, backlog.accept()).await {
            tokio::spawn(async move {
                if let Err(error) = pass_on(client).await {
                    debug!("a connection that waited for port {port} failed: {error}");
                }
            });
        }
    });
    Ok(())
}

/// The address that the client dialled is the accepted socket's own.
async fn pass_on(client: TcpStream) -> std::io::Result<()> {
    let dialled = client.local_addr()?;
    let server = TcpStream::connect((dialled.ip().to_canonical(), dialled.port())).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    relay::join(client, server).await
}
