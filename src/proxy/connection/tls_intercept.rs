//! Intercepts TLS: completes the client's handshake with a certificate from the sandbox's CA, so that requests can be read.

use crate::access::Access;
use crate::ca::CertAuthority;
use crate::diagnostics::{is_hang_up, tls_error};
use crate::failure::Failure;
use crate::upstream::version::HttpVersion;
use rustls::AlertDescription;
use sbx_net::{Destination, Host};
use sbx_packages::gateway::is_registry;
use sbx_protocol::channel::Port;
use std::io;
use std::time::Duration;
use tokio::io::AsyncBufReadExt;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tracing::warn;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(60);
/// Node checks the certificate only after the handshake, and then hangs up. A client that closes later was just idle.
const REJECTION_WINDOW: Duration = Duration::from_secs(5);
/// What is encrypted at once, and so goes into one frame of the channel.
const SEND_BUFFER: usize = 128 << 10;
const ADVICE: &str = "sbx intercepts TLS to this host, so point the client at $SSL_CERT_FILE";

pub const SNI_MISMATCH: Failure = Failure::Rejected("its TLS server name is not the host that was dialled");

/// Whether TLS is intercepted even though a rule allows the whole host.
pub fn is_needed(access: &Access, to: &Destination) -> bool {
    access.intercepts_all_tls || access.broker.covers(to) || is_registry(&access.registries, to)
}

pub fn sni_matches(sni: Option<&str>, host: &Host) -> bool {
    sni.is_none_or(|name| name.parse::<Host>().is_ok_and(|name| name == *host))
}

pub enum HandshakeFailure {
    /// The client has made clear that it does not trust the CA.
    Distrust,
    Other,
}

/// `sni` is the name that the client asked for. A failure has been logged.
pub async fn accept<S: Port>(
    authority: &CertAuthority,
    client: S,
    to: &Destination,
    sni: Option<String>,
) -> Result<(TlsStream<S>, HttpVersion), HandshakeFailure> {
    let config = match authority.server(&sni.unwrap_or_else(|| to.host.bare())) {
        Ok(config) => config,
        Err(error) => {
            warn!("cannot issue a certificate for {to}: {error:#}");
            return Err(HandshakeFailure::Other);
        }
    };
    let handshake = timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(config).accept(client)).await;
    let mut stream = match handshake.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())) {
        Ok(stream) => stream,
        Err(error) => return Err(diagnose(to, &error, "during")),
    };
    let (_, tls) = stream.get_mut();
    tls.set_buffer_limit(Some(SEND_BUFFER));
    let version = HttpVersion::of_alpn(tls.alpn_protocol());
    let error = match timeout(REJECTION_WINDOW, stream.fill_buf()).await {
        Ok(Ok([])) => io::ErrorKind::UnexpectedEof.into(),
        Ok(Err(error)) => error,
        Ok(Ok(_)) | Err(_) => return Ok((stream, version)),
    };
    Err(diagnose(to, &error, "straight after"))
}

fn diagnose(to: &Destination, error: &io::Error, when: &str) -> HandshakeFailure {
    match tls_error(error) {
        Some(rustls::Error::AlertReceived(alert)) if is_about_certificate(*alert) => {
            warn!(
                "a client in the guest does not trust the sandbox's CA, for {to}: it sent the TLS alert {alert:?}; {ADVICE}"
            );
            return HandshakeFailure::Distrust;
        }
        // OpenSSL may send its alert before it has switched to the handshake's keys.
        Some(rustls::Error::DecryptError) => {
            warn!(
                "a client in the guest probably does not trust the sandbox's CA, for {to}: it broke off the TLS handshake; {ADVICE}"
            );
            return HandshakeFailure::Distrust;
        }
        None if is_hang_up(error) => {
            warn!(
                "a client in the guest probably does not trust the sandbox's CA, for {to}: it hung up {when} the TLS handshake; {ADVICE}"
            );
        }
        Some(error) => warn!("the TLS handshake with a client in the guest failed, for {to}: {error}"),
        None => warn!("the TLS handshake with a client in the guest failed, for {to}: {}", error.kind()),
    }
    HandshakeFailure::Other
}

fn is_about_certificate(alert: AlertDescription) -> bool {
    use AlertDescription::{BadCertificate, CertificateUnknown, DecryptError, UnknownCA, UnsupportedCertificate};
    matches!(alert, UnknownCA | BadCertificate | CertificateUnknown | UnsupportedCertificate | DecryptError)
}
