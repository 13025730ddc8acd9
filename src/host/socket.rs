//! Sockets that behave alike on each system.

use rustix::net::sockopt;
use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

/// Linux gives a Unix socket more than this, and macOS 8 KiB.
const SMALL_BUFFER: usize = 128 << 10;
const LARGE_BUFFER: usize = 512 << 10;
/// The bytes that a Unix socket's path may have on macOS. Linux allows four more.
const MAX_PATH: usize = 103;
const LOCAL_CONNECT_TIMEOUT: Duration = Duration::from_millis(250);

/// Turns on TCP keep-alive, with the first probe after `idle` of silence.
pub fn keep_alive(socket: impl AsFd, idle: Duration) -> io::Result<()> {
    sockopt::set_socket_keepalive(&socket, true)?;
    Ok(sockopt::set_tcp_keepidle(&socket, idle)?)
}

/// Listens on `address`, unless another server already takes its connections.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    // macOS would let this take them from a server that listens on every address.
    let may_take_over = crate::is_portable() && address.port() != 0 && !address.ip().is_unspecified();
    if may_take_over && TcpStream::connect_timeout(&address, LOCAL_CONNECT_TIMEOUT).is_ok() {
        return Err(rustix::io::Errno::ADDRINUSE.into());
    }
    TcpListener::bind(address)
}

/// Two connected sockets, with buffers that suit bulk data.
pub fn pair() -> io::Result<(UnixStream, UnixStream)> {
    let (one, other) = UnixStream::pair()?;
    enlarge_buffers(&one);
    enlarge_buffers(&other);
    Ok((one, other))
}

/// Makes a connected Unix socket's buffers suit bulk data.
pub fn enlarge_buffers(socket: impl AsFd) {
    let enlarge = || {
        if sockopt::socket_send_buffer_size(&socket)? < SMALL_BUFFER {
            sockopt::set_socket_send_buffer_size(&socket, LARGE_BUFFER)?;
            sockopt::set_socket_recv_buffer_size(&socket, LARGE_BUFFER)?;
        }
        rustix::io::Result::Ok(())
    };
    // It works without, only more slowly. macOS refuses once the peer has hung up.
    if let Err(error) = enlarge() {
        tracing::debug!("cannot enlarge a socket's buffers: {error}");
    }
}

/// Lends `work` a path to the socket `name` in `folder` that is short enough to bind or connect to.
pub fn with_short_path<T>(folder: &Path, name: &str, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = folder.join(name);
    if path.as_os_str().len() <= MAX_PATH {
        work(&path)
    } else if crate::is_portable() {
        through_link(folder, name, work)
    } else {
        let folder = std::fs::File::open(folder)?;
        work(&Path::new(&crate::process::descriptor_path(&folder)).join(name))
    }
}

/// The link is in a folder of its own, where no other user can replace it. `TMPDIR` may itself be too long.
fn through_link<T>(folder: &Path, name: &str, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let holder = tempfile::Builder::new().prefix("sbx-").permissions(private).tempdir_in("/tmp")?;
    let link = holder.path().join("link");
    std::os::unix::fs::symlink(std::path::absolute(folder)?, &link)?;
    work(&link.join(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::net::UnixListener;

    #[test]
    fn a_port_is_not_taken_from_a_server_that_listens_on_every_address() {
        let server = TcpListener::bind("0.0.0.0:0").unwrap();
        let address = SocketAddr::from(([127, 0, 0, 1], server.local_addr().unwrap().port()));
        assert_eq!(listen(address).unwrap_err().kind(), io::ErrorKind::AddrInUse);
    }

    #[test]
    fn a_small_buffer_is_enlarged() {
        let (socket, _peer) = UnixStream::pair().unwrap();
        sockopt::set_socket_send_buffer_size(&socket, 8 << 10).unwrap();
        enlarge_buffers(&socket);
        assert!(sockopt::socket_send_buffer_size(&socket).unwrap() >= SMALL_BUFFER);
    }

    #[test]
    fn a_socket_in_a_deep_folder_is_reached_by_a_link_that_does_not_last() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("long".repeat(40));
        std::fs::create_dir(&folder).unwrap();
        let bind = |path: &Path| Ok((UnixListener::bind(path)?, path.to_owned()));
        let (_listener, lent) = through_link(&folder, "socket", bind).unwrap();
        assert!(folder.join("socket").exists() && !lent.ancestors().nth(2).unwrap().exists());
        with_short_path(&folder, "socket", |path| UnixStream::connect(path)).unwrap();
    }
}
