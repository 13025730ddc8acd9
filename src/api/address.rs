//! Where the server listens, and with which certificate.

use anyhow::{Context, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use sbx_base::error::{Hinted, hinted};
use sbx_protocol::channel::Port;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;
use tokio::net::{TcpListener, UnixListener, UnixStream};

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

pub enum Listener {
    Unix(UnixListener, PathBuf),
    Tcp(TcpListener),
}

pub struct Client {
    pub stream: Box<dyn Port>,
    /// A duplicate of the stream's descriptor, to watch for a hangup.
    pub socket: OwnedFd,
    /// The server's own address, on a TCP connection.
    pub local_ip: Option<IpAddr>,
}

#[derive(Clone)]
pub struct Tls(pub tokio_rustls::TlsAcceptor);

impl FromStr for Address {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let path = text.strip_prefix("unix://").or(text.strip_prefix("unix:"));
        if let Some(path) = path.or(text.contains('/').then_some(text)).filter(|path| !path.contains("://")) {
            return Ok(Self::Unix(std::path::absolute(path).context("the socket's path is empty")?));
        }
        let port = text.to_ascii_lowercase().trim_start_matches("localhost").trim_start_matches(':').parse::<u16>();
        let address = port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
        address
            .map(Self::Tcp)
            .map_err(|_| hinted(format!("`{}` is not an address", text.escape_debug()), "PORT, IP:PORT, or unix:PATH"))
    }
}

impl Address {
    /// Whether it is reachable only from the host.
    pub fn is_local(&self) -> bool {
        !matches!(self, Self::Tcp(address) if !address.ip().to_canonical().is_loopback())
    }

    pub(crate) async fn bind(&self) -> Result<Listener> {
        let hint = "another --listen, or stop the server that has this one";
        match self {
            Self::Tcp(address) => sbx_host::socket::listen(*address)
                .and_then(|listener| listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)))
                .map(Listener::Tcp)
                .context(format!("cannot listen on {address}"))
                .hint(hint),
            Self::Unix(path) => {
                let is_socket = path.symlink_metadata().is_ok_and(|found| found.file_type().is_socket());
                let connect_error = UnixStream::connect(path).await.err().map(|error| error.kind());
                if is_socket && connect_error == Some(std::io::ErrorKind::ConnectionRefused) {
                    std::fs::remove_file(path)?;
                }
                let bound =
                    UnixListener::bind(path).context(format!("cannot listen on {}", path.display())).hint(hint)?;
                std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
                Ok(Listener::Unix(bound, path.clone()))
            }
        }
    }
}

impl Client {
    fn new(stream: impl Port + AsFd, local_ip: Option<IpAddr>) -> std::io::Result<Self> {
        Ok(Self { socket: stream.as_fd().try_clone_to_owned()?, stream: Box::new(stream), local_ip })
    }
}

impl Listener {
    pub async fn accept(&self) -> std::io::Result<Client> {
        match self {
            Self::Unix(listener, _) => {
                let client = listener.accept().await?.0;
                sbx_host::socket::enlarge_buffers(&client);
                Client::new(client, None)
            }
            Self::Tcp(listener) => {
                let client = listener.accept().await?.0;
                client.set_nodelay(true)?;
                let local_ip = client.local_addr()?.ip().to_canonical();
                Client::new(client, Some(local_ip))
            }
        }
    }

    pub fn describe(&self, has_tls: bool) -> String {
        match self {
            Self::Unix(_, path) => format!("unix:{}", path.display()),
            Self::Tcp(listener) => {
                let address = listener.local_addr().map(|address| address.to_string()).unwrap_or_default();
                format!("{}://{address}", if has_tls { "https" } else { "http" })
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Self::Unix(_, path) = self
            && let Err(error) = std::fs::remove_file(path)
        {
            tracing::warn!("cannot remove the API's socket: {error}");
        }
    }
}

impl Tls {
    pub fn load(certificates: &Path, key: &Path) -> Result<Self> {
        let read =
            |path: &Path| sbx_base::text::read(path)?.with_context(|| format!("{} does not exist", path.display()));
        let load = || {
            let chain = CertificateDer::pem_slice_iter(read(certificates)?.as_bytes()).collect::<Result<Vec<_>, _>>();
            let chain = chain.ok().filter(|chain| !chain.is_empty());
            let chain = chain.with_context(|| format!("{} holds no certificate", certificates.display()))?;
            // The parser's own message may quote the file.
            let key = PrivateKeyDer::from_pem_slice(read(key)?.as_bytes())
                .ok()
                .with_context(|| format!("{} holds no private key", key.display()))?;
            let config =
                rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
            let config = config.with_safe_default_protocol_versions()?.with_no_client_auth();
            let config = config.with_single_cert(chain, key).context("the key does not match the certificate")?;
            anyhow::Ok(Self(std::sync::Arc::new(config).into()))
        };
        load().hint("a certificate and its unencrypted key, as PEM")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sockets_and_loopback_are_local() {
        let local = |text: &str| text.parse::<Address>().unwrap().is_local();
        let loopback = ["80", ":80", " LocalHost:80", "127.0.0.2:0", "[::1]:80", "unix:a", "unix:///a", "./a"];
        assert!(loopback.into_iter().all(local));
        assert!(!["0.0.0.0:80", "[::]:80", "192.0.2.1:80"].into_iter().any(local));
    }

    #[test]
    fn names_urls_and_bad_ports_are_not_addresses() {
        assert!(
            ["", "unix:", "a.test:80", "http://127.0.0.1:80", "70000"].iter().all(|it| it.parse::<Address>().is_err())
        );
    }
}
