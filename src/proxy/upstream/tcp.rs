//! Opens TCP connections.

use crate::failure::{Failure, unreachable};
use std::net::SocketAddr;
use std::time::Duration;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

/// The head start that each address has over the next.
const STAGGER: Duration = Duration::from_millis(250);

/// With keep-alive, a stream that is silent for minutes is kept by whatever lies between, and a dead one is found.
pub fn tune(stream: &TcpStream) {
    let set_options = || {
        stream.set_nodelay(true)?;
        sbx_host::socket::keep_alive(stream, Duration::from_secs(60))
    };
    if let Err(error) = set_options() {
        tracing::debug!("cannot set a socket's options: {error}");
    }
}

/// To whichever of `addresses` accepts first.
pub async fn connect(addresses: Vec<SocketAddr>) -> Result<(TcpStream, SocketAddr), Failure> {
    let mut attempts = JoinSet::new();
    let mut waiting = addresses.into_iter();
    let mut failure = Failure::Unreachable("the name has no address".into());
    loop {
        if let Some(address) = waiting.next() {
            attempts.spawn(async move { Ok::<_, std::io::Error>((TcpStream::connect(address).await?, address)) });
        }
        let ended = tokio::select! {
            ended = attempts.join_next() => ended,
            () = tokio::time::sleep(STAGGER), if waiting.len() > 0 => continue,
        };
        match ended {
            Some(Ok(Ok((stream, address)))) => {
                tune(&stream);
                return Ok((stream, address));
            }
            Some(Ok(Err(error))) => failure = unreachable(error),
            _ => return Err(failure),
        }
    }
}
