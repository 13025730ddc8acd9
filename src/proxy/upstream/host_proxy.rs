//! The host's own proxy, as `HTTPS_PROXY`, `HTTP_PROXY` or `ALL_PROXY` name it.

use anyhow::{Context, Result, bail, ensure};
use http_body_util::Empty;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
use sbx_net::{Destination, Host};
use sbx_protocol::channel::Port;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;

pub struct HostProxy(pub Intercept);

impl HostProxy {
    fn scheme(&self) -> &str {
        self.0.uri().scheme_str().unwrap_or_default()
    }

    pub fn is_http(&self) -> bool {
        self.scheme().starts_with("http")
    }

    /// Whether it is given names, so that sbx never learns their addresses.
    pub fn resolves(&self) -> bool {
        self.scheme() != "socks5"
    }

    pub fn login(&self) -> Option<HeaderValue> {
        self.0.basic_auth().cloned()
    }

    pub async fn connect(&self, tls: &TlsConnector) -> Result<Box<dyn Port>> {
        let default_port = match self.scheme() {
            "http" => 80,
            "https" => 443,
            "socks5" | "socks5h" => 1080,
            other => bail!("{other}:// is not supported; http, https, socks5 and socks5h are"),
        };
        let host = self.0.uri().host().context("it has no host")?.trim_matches(['[', ']']);
        let stream = TcpStream::connect((host, self.0.uri().port_u16().unwrap_or(default_port))).await?;
        super::tcp::tune(&stream);
        Ok(if self.scheme() == "https" {
            Box::new(tls.connect(host.to_owned().try_into()?, stream).await?)
        } else {
            Box::new(stream)
        })
    }

    /// Has `stream`, which leads to the proxy, lead on to `destination`.
    pub async fn tunnel(&self, stream: Box<dyn Port>, destination: &Destination) -> Result<Box<dyn Port>> {
        if !self.is_http() {
            let target = match &destination.host {
                Host::Address(address) => TargetAddr::Ip((*address, destination.port).into()),
                Host::Name(name) => TargetAddr::Domain(name.as_str().into(), destination.port),
            };
            return Ok(Box::new(match self.0.raw_auth() {
                Some((user, password)) => {
                    Socks5Stream::connect_with_password_and_socket(stream, target, user, password).await?
                }
                None => Socks5Stream::connect_with_socket(stream, target).await?,
            }));
        }
        let (mut sender, connection) =
            hyper::client::conn::http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
        // Its error, if any, is also that of the request.
        tokio::spawn(connection.with_upgrades());
        let mut request = hyper::Request::connect(destination.to_string()).header(HOST, destination.to_string());
        if let Some(login) = self.login() {
            request = request.header(PROXY_AUTHORIZATION, login);
        }
        let response = sender.send_request(request.body(Empty::<bytes::Bytes>::new())?).await?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
    }
}
