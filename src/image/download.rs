//! Fetches files over HTTP, with retries, and checks them against a known hash.

use crate::pinned_hosts::PinnedHosts;
use anyhow::{Result, ensure};
use sbx_base::error::{Hinted, hinted};
use sbx_base::hash::sha256;
use sbx_base::progress::Step;
use sbx_net::HostNetwork;
use sbx_net::http_client::read_body;
use std::fmt;
use std::time::Duration;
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

/// A status other than success.
#[derive(Debug)]
struct Status(u16);

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http status: {}", self.0)
    }
}

impl std::error::Error for Status {}

pub struct Downloader(PinnedHosts);

impl Downloader {
    pub fn new(network: &HostNetwork) -> Self {
        Self(PinnedHosts::new(network))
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
        let response = self.0.get(url, headers)?;
        ensure!(response.status().is_success(), Status(response.status().as_u16()));
        read_body(response.into_body(), limit, seen)
    }
}

fn retry(url: &Url, mut attempt: impl FnMut() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let host = url.host_str().unwrap_or_default();
    let mut number = 1;
    loop {
        let error = match attempt() {
            Ok(bytes) => {
                tracing::debug!(host, bytes = bytes.len(), "downloaded a file");
                return Ok(bytes);
            }
            Err(error) => error,
        };
        // The error itself may quote the URL.
        let status = error.downcast_ref().map(|Status(status)| *status);
        if number == ATTEMPTS || matches!(status, Some(401..=404)) {
            tracing::warn!(host, status, attempts = number, "a download failed");
            return Err(error.context(format!("cannot download {url}")));
        }
        tracing::info!(host, status, attempt = number, "retrying a download");
        std::thread::sleep(Duration::from_millis(100 * 3u64.pow(number)));
        number += 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_base::progress::Silent;
    use std::io::{BufRead, BufReader, Write};

    /// Responds to one request with each of `responses`, then stops listening.
    fn server(responses: &'static [&'static str]) -> Url {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/file", listener.local_addr().unwrap()).parse().unwrap();
        std::thread::spawn(move || {
            for (response, client) in responses.iter().zip(listener.incoming().flatten()) {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                write!(&client, "HTTP/1.0 {response}").unwrap();
            }
        });
        url
    }

    fn fetch(responses: &'static [&'static str]) -> Result<Vec<u8>> {
        Downloader::new(&HostNetwork::direct(&[])).checked(
            &server(responses),
            &Expected { sha256: sha256(b"good"), size: 4 },
            &Silent,
        )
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
