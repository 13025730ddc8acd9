//! The hash that a registry lists for a file.

use std::fmt;
use std::str::FromStr;

use anyhow::Context as _;
use aws_lc_rs::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256, SHA384, SHA512};
use base64::prelude::{BASE64_STANDARD, Engine};

/// The weakest first.
static ALGORITHMS: [(&str, &Algorithm); 4] =
    [("sha1", &SHA1_FOR_LEGACY_USE_ONLY), ("sha256", &SHA256), ("sha384", &SHA384), ("sha512", &SHA512)];

/// Written as `sha256:HEX`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest {
    algorithm: usize,
    bytes: Vec<u8>,
}

/// Finds a file's SHA-256, and whether it is the expected one.
pub struct Hasher {
    own: Context,
    expected: Option<(Digest, Option<Context>)>,
}

impl Digest {
    fn new(name: &str, bytes: Vec<u8>) -> Option<Self> {
        let fits = |(known, algorithm): &(&str, &Algorithm)| {
            known.eq_ignore_ascii_case(name) && algorithm.output_len() == bytes.len()
        };
        Some(Self { algorithm: ALGORITHMS.iter().position(fits)?, bytes })
    }

    pub fn from_hex(name: &str, hex: &str) -> Option<Self> {
        Self::new(name, hex::decode(hex).ok()?)
    }

    /// The strongest in npm's `sha512-BASE64 ...`.
    pub fn from_integrity(list: &str) -> Option<Self> {
        let parts = list.split_whitespace().filter_map(|item| item.split('?').next()?.split_once('-'));
        parts.filter_map(|(name, text)| Self::new(name, BASE64_STANDARD.decode(text).ok()?)).max()
    }
}

impl Hasher {
    pub fn new(expected: Option<&Digest>) -> Self {
        let other = |digest: &Digest| {
            Some(ALGORITHMS[digest.algorithm].1).filter(|algorithm| **algorithm != SHA256).map(Context::new)
        };
        Self { own: Context::new(&SHA256), expected: expected.map(|digest| (digest.clone(), other(digest))) }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.own.update(bytes);
        if let Some((_, Some(other))) = &mut self.expected {
            other.update(bytes);
        }
    }

    /// In hexadecimal. The error is the expected digest, if the file has another.
    pub fn finish(self) -> Result<String, Digest> {
        let own = self.own.finish();
        match self.expected.map(|(digest, other)| (digest, other.map_or(own, Context::finish))) {
            Some((digest, found)) if digest.bytes != found.as_ref() => Err(digest),
            _ => Ok(hex::encode(own)),
        }
    }
}

impl FromStr for Digest {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        text.split_once(':').and_then(|(name, hex)| Self::from_hex(name, hex)).context("it is not a digest")
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", ALGORITHMS[self.algorithm].0, hex::encode(&self.bytes))
    }
}

sbx_base::serde_as_text!(Digest);
