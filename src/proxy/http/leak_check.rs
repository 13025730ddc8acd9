//! `refuse_credentials`: looks for a private key or a token in what a guest sends.

use base64::prelude::{BASE64_STANDARD, Engine};
use bstr::ByteSlice;
use hyper::header::{AUTHORIZATION, HeaderValue};
use hyper::http::request::Parts;
use percent_encoding::percent_decode;
use std::borrow::Cow;

use super::request_body;
use crate::access::Access;
use crate::failure::Failure;
use sbx_net::{Destination, body};
use sbx_secret_scan::detectors;

/// Whether `is_secret` holds for `bytes`, as they are or without the escapes of a URL and of JSON.
pub fn has_secret(bytes: &[u8], is_secret: impl Fn(&[u8]) -> bool) -> bool {
    // In JSON, a token at the start of a line follows an `n`.
    let unescaped = |text: &[u8]| text.replace("\\n", "\n").replace("\\t", "\t");
    is_secret(&unescaped(bytes)) || is_secret(&unescaped(&Cow::from(percent_decode(bytes))))
}

/// Each part of a request's head in which a secret could stand. A `Basic` login is decoded too.
pub fn head_parts(head: &Parts) -> impl Iterator<Item = Cow<'_, [u8]>> {
    let values = head.headers.values().map(HeaderValue::as_bytes);
    let basic = head.headers.values().filter_map(|value| BASE64_STANDARD.decode(value.as_bytes().get(6..)?).ok());
    let names = head.headers.keys().map(|name| name.as_str().as_bytes());
    values.chain(names).map(Cow::from).chain(basic.chain([head.uri.to_string().into()]).map(Cow::from))
}

/// `sent` is the whole body.
pub async fn refuse_credentials(access: &Access, to: &Destination, head: &Parts, sent: &[u8]) -> Result<(), Failure> {
    let decoded = match body::encodings(&head.headers) {
        encodings if encodings.is_empty() => None,
        encodings => {
            let unread = "its body must be read first, and cannot be decoded to 32 MiB or less";
            Some(request_body::decode(sent.to_vec(), &encodings).await.ok_or(Failure::Rejected(unread))?)
        }
    };
    // An agent that has its own login sends that to its own hosts.
    let is_agent_host = access.is_agent_host(to);
    let own_header = head.headers.get(AUTHORIZATION).filter(|_| is_agent_host).map(HeaderValue::as_bytes);
    let own_login = access.login_shape.as_ref().filter(|_| is_agent_host);
    // A placeholder is shaped like the key that it stands for, and is no secret.
    let placeholders = || access.broker.grants.iter().map(|grant| &grant.placeholder).filter(|text| !text.is_empty());
    let is_secret = |text: &[u8]| {
        let rest = own_login.map_or(text.into(), |shape| shape.replace_all(text, b" ").into_owned());
        detectors::has_token(&placeholders().fold(rest, |rest: Vec<u8>, known| rest.replace(known, " ")))
    };
    let parts = head_parts(head).filter(|part| Some(&**part) != own_header);
    if parts.chain([decoded.as_deref().unwrap_or(sent).into()]).any(|part| has_secret(&part, is_secret)) {
        return Err(Failure::Rejected("it carries something shaped like a private key or a token"));
    }
    Ok(())
}
