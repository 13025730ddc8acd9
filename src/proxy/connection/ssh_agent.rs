//! Lets the guest list the keys of the user's SSH agent and sign with them, and nothing else.

use crate::counters::Cause;
use crate::failure::AUDIT_LOG_DOWN;
use crate::state::Proxy;
use anyhow::{Result, ensure};
use sbx_audit::{Event, Kind};
use sbx_protocol::channel::Port;
use std::sync::Arc;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;

/// OpenSSH's own limit.
const MAX_MESSAGE: u32 = 256 << 10;
const NAME: &str = "(ssh-agent)";
const FAILURE: u8 = 5;
const LIST: u8 = 11;
const SIGN: u8 = 13;
/// The extension that tells the agent which server a signature is for. Keys that are limited to some need it.
const BIND: &[u8] = b"\x1b\0\0\0\x18session-bind@openssh.com";

async fn read(from: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let length = from.read_u32().await?;
    ensure!(length <= MAX_MESSAGE, "a message is too long");
    let mut message = vec![0; length as usize];
    from.read_exact(&mut message).await?;
    Ok(message)
}

async fn write(to: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> Result<()> {
    to.write_all(&[&(message.len() as u32).to_be_bytes()[..], message].concat()).await?;
    Ok(to.flush().await?)
}

pub async fn serve(proxy: &Arc<Proxy>, mut guest: impl Port) -> Result<()> {
    let mut agent = None;
    loop {
        let message = read(&mut guest).await?;
        let event = Event::new(Kind::Secret, "use").with("name", NAME);
        let is_allowed = matches!(message.first(), Some(&(LIST | SIGN))) || message.starts_with(BIND);
        let Some(socket) = proxy.access().ssh_agent.clone().filter(|_| is_allowed) else {
            let reason =
                if is_allowed { "it is not forwarded" } else { "it is forwarded only for listing and signing" };
            tracing::info!("refused a request to the SSH agent: {reason}");
            proxy.audit.record(event.denied(reason));
            proxy.log.block(NAME.into(), 0, reason.into(), Cause::Other);
            write(&mut guest, &[FAILURE]).await?;
            continue;
        };
        if message.first() == Some(&SIGN) {
            ensure!(proxy.audit.record(event.allowed_by("--ssh-agent")).is_some(), AUDIT_LOG_DOWN);
            proxy.log.note(NAME, "--ssh-agent, for a signature");
        }
        let agent = match &mut agent {
            Some(agent) => agent,
            none => none.insert(UnixStream::connect(socket).await?),
        };
        write(agent, &message).await?;
        write(&mut guest, &read(agent).await?).await?;
    }
}
