//! Fetches files over HTTP, with retries, and checks them against a known hash.

use anyhow::{Context, Result, anyhow};
use rustls::pki_types::CertificateDer;
use sbx_base::error::{Hinted, hinted};
use sbx_base::hash::sha256;
use sbx_base::progress::Step;
use std::io::Read;
use std::time::Duration;
use ureq::config::ConfigBuilder;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::typestate::AgentScope;
use url::Url;

const ATTEMPTS: u32 = 4;
const MIRROR_HINT: &str = "check the network, or name a Debian mirror as `apt` under [registries] in config.toml";

/// What a signed index says about a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Expected {
    pub sha256: String,
    pub size: u64,
}

impl Expected {
    pub fn matches(&self, bytes: &[u8]) -> bool {
        bytes.len() as u64 == self.size && sha256(bytes) == self.sha256
    }
}

/// How sbx itself speaks HTTP: with the host's roots, and through the proxy that its variables name.
pub fn settings(roots: &[CertificateDer<'static>]) -> ConfigBuilder<AgentScope> {
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(sbx_net::ca_certs::provider())
        .root_certs(RootCerts::new_with_certs(&roots))
        .build();
    ureq::Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("sbx/", env!("CARGO_PKG_VERSION")))
        .max_idle_connections_per_host(16)
        .timeout_resolve(Some(Duration::from_secs(20)))
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_recv_response(Some(Duration::from_secs(120)))
        .timeout_recv_body(Some(Duration::from_secs(900)))
}

pub struct Downloader(ureq::Agent);

impl Downloader {
    pub fn new(roots: &[CertificateDer<'static>]) -> Self {
        Self(settings(roots).build().into())
    }

    /// A file whose hash is not known, of at most `limit` bytes.
    pub fn unchecked(&self, url: &Url, limit: u64) -> Result<Vec<u8>> {
        self.with_headers(url, &[], limit).hint(MIRROR_HINT)
    }

    pub fn with_headers(&self, url: &Url, headers: &[(&str, &str)], limit: u64) -> Result<Vec<u8>> {
        retry(url, || self.read(url, headers, limit, &mut |_| ()))
    }

    pub fn checked(&self, url: &Url, expected: &Expected, step: &dyn Step) -> Result<Vec<u8>> {
        let mut shown = 0;
        retry(url, || {
            let bytes = self.read(url, &[], expected.size, &mut |total| {
                step.advance(total.saturating_sub(shown));
                shown = shown.max(total);
            })?;
            if expected.matches(&bytes) {
                return Ok(bytes);
            }
            Err(hinted("its hash is not the one that Debian signed", "run this again later, or use another mirror"))
        })
        .hint(MIRROR_HINT)
    }

    fn read(&self, url: &Url, headers: &[(&str, &str)], limit: u64, seen: &mut dyn FnMut(u64)) -> Result<Vec<u8>> {
        let request =
            headers.iter().fold(self.0.get(url.as_str()), |request, &(name, value)| request.header(name, value));
        let mut body = request.call()?.into_body().into_reader().take(limit + 1);
        let mut bytes = Vec::new();
        while body.by_ref().take(256 << 10).read_to_end(&mut bytes)? > 0 {
            seen(bytes.len() as u64);
        }
        if bytes.len() as u64 > limit { Err(anyhow!("it is longer than {limit} bytes")) } else { Ok(bytes) }
    }
}

fn retry(url: &Url, mut attempt: impl FnMut() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let is_final = |error: &anyhow::Error| matches!(error.downcast_ref(), Some(ureq::Error::StatusCode(401..=404)));
    let mut result = attempt();
    for count in 1..ATTEMPTS {
        if result.as_ref().err().is_none_or(is_final) {
            break;
        }
        std::thread::sleep(Duration::from_millis(100 * 3u64.pow(count)));
        result = attempt();
    }
    result.with_context(|| format!("cannot download {url}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_base::progress::Silent;
    use std::io::{BufRead, BufReader, Write};

    /// Answers one request with each of `answers`, then stops listening.
    fn server(answers: &'static [&'static str]) -> Url {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/file", listener.local_addr().unwrap()).parse().unwrap();
        std::thread::spawn(move || {
            for (answer, client) in answers.iter().zip(listener.incoming().flatten()) {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                write!(&client, "HTTP/1.0 {answer}").unwrap();
            }
        });
        url
    }

    fn fetch(answers: &'static [&'static str]) -> Result<Vec<u8>> {
        Downloader::new(&[]).checked(&server(answers), &Expected { sha256: sha256(b"good"), size: 4 }, &Silent)
    }

    #[test]
    fn failed_and_cut_downloads_are_retried() {
        assert_eq!(fetch(&["503 Busy\r\n\r\n", "200 OK\r\n\r\ngo", "200 OK\r\n\r\ngood"]).unwrap(), b"good");
    }

    #[test]
    fn altered_file_is_refused() {
        let error = fetch(&["200 OK\r\n\r\nevil"; 4]).unwrap_err();
        assert!(sbx_base::error::causes(&error).contains("hash"), "{error:#}");
    }
}
