//! Reads and writes the header values that carry credentials.

use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::HeaderValue;

/// The user and the password of HTTP Basic authentication.
pub(crate) fn basic(value: &str) -> Option<(String, String)> {
    let (_, encoded) = value.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    decoded.split_once(':').map(|(user, password)| (user.into(), password.into()))
}

/// A value that is kept out of debug output and of HPACK's tables.
pub(crate) fn sensitive(text: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok().context("no header can carry it")?;
    value.set_sensitive(true);
    Ok(value)
}
