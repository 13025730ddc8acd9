//! Socket options whose names differ between systems.

use rustix::net::sockopt::{set_socket_keepalive, set_tcp_keepidle};
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

/// Turns on TCP keep-alive, with the first probe after `idle` of silence.
pub fn keep_alive(socket: impl AsFd, idle: Duration) -> io::Result<()> {
    set_socket_keepalive(&socket, true)?;
    Ok(set_tcp_keepidle(&socket, idle)?)
}
