//! A rule's webhook.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_net::Destination;
use std::fmt;
use std::str::FromStr;
use url::Url;

/// A server on the host that is shown a rule's requests, and responds to or changes them.
#[derive(Clone, Debug, PartialEq)]
pub struct Handler(pub Url);

impl FromStr for Handler {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_loopback = |url: &Url| Destination::of_url(url).is_some_and(|to| to.host.is_loopback());
        let url = Url::parse(text.trim()).ok().filter(is_loopback).map(Self);
        url.ok_or_else(|| hinted("a handler must be a URL on the host", "one like http://localhost:9000/hook"))
    }
}

impl fmt::Display for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

sbx_base::serde_as_text!(Handler);
