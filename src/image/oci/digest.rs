//! The name that content has by its hash.

use anyhow::{Result, bail};
use aws_lc_rs::digest::{Context, SHA256, SHA512};
use sbx_base::error::hinted;
use sbx_base::serde_as_text;
use std::fmt;
use std::io::Read;
use std::str::FromStr;

/// Only an algorithm and hex digits, so it is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq)]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self(format!("sha256:{}", sbx_base::hash::sha256(bytes)))
    }

    /// Its place in an OCI layout.
    pub fn path(&self) -> String {
        format!("blobs/{}", self.0.replace(':', "/"))
    }

    pub fn check(&self, mut content: impl Read) -> Result<()> {
        let mut hash = Context::new(if self.0.starts_with("sha512") { &SHA512 } else { &SHA256 });
        let mut buffer = vec![0; 64 << 10];
        while let length @ 1.. = content.read(&mut buffer)? {
            hash.update(&buffer[..length]);
        }
        if self.0.ends_with(&hex::encode(hash.finish())) {
            return Ok(());
        }
        Err(hinted(format!("its content does not match the digest {self}"), "push or save the image again"))
    }
}

impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_hex = |digits: &str| digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        match text.split_once(':').map(|(algorithm, digits)| (algorithm, digits.len(), is_hex(digits))) {
            Some(("sha256", 64, true) | ("sha512", 128, true)) => Ok(Self(text.into())),
            _ => bail!("a digest is `sha256:` and 64 hex digits, or `sha512:` and 128"),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

serde_as_text!(Digest);
