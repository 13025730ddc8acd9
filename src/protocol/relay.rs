//! Joins two connections.

use std::io;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

/// Once one side has finished, the other may be silent for this long. Without a limit, a
/// server that never hangs up would use up the guest's connections.
const HALF_CLOSED_TIMEOUT: Duration = Duration::from_secs(300);

/// Copies both ways until both sides have finished. Either may finish first and still listen.
pub async fn join(a: impl AsyncRead + AsyncWrite, b: impl AsyncRead + AsyncWrite) -> io::Result<()> {
    let (from_a, to_a) = tokio::io::split(a);
    let (from_b, to_b) = tokio::io::split(b);
    let a_done = Notify::new();
    let b_done = Notify::new();
    tokio::try_join!(copy(from_a, to_b, &a_done, &b_done), copy(from_b, to_a, &b_done, &a_done)).map(drop)
}

async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    done: &Notify,
    other_done: &Notify,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(4 << 10);
    let mut alone = false;
    loop {
        buffer.clear();
        let count = tokio::select! {
            // A reset ends this direction only: what the other has in flight still arrives.
            count = from.read_buf(&mut buffer) => count.unwrap_or(0),
            () = other_done.notified(), if !alone => { alone = true; continue }
            () = tokio::time::sleep(HALF_CLOSED_TIMEOUT), if alone => return Err(io::ErrorKind::TimedOut.into()),
        };
        if count == 0 {
            done.notify_one();
            // If the other side has gone, its own direction finds that out.
            let _ = to.shutdown().await;
            return Ok(());
        }
        to.write_all(&buffer).await?;
        to.flush().await?;
        // Only busy connections earn a large buffer.
        if count == buffer.capacity() && count < 64 << 10 {
            buffer.reserve_exact(count);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_is_fine_until_one_side_has_left() {
        let ((mut client, near), (far, mut server)) = (tokio::io::duplex(64), tokio::io::duplex(64));
        let relay = tokio::spawn(join(near, far));
        tokio::time::sleep(10 * HALF_CLOSED_TIMEOUT).await;
        client.shutdown().await.unwrap();
        assert_eq!(server.read(&mut [0]).await.unwrap(), 0);
        server.write_all(b"late").await.unwrap();
        let mut response = Vec::new();
        client.read_to_end(&mut response).await.unwrap();
        assert_eq!(response, b"late");
        assert_eq!(relay.await.unwrap().unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
