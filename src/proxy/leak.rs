//! `refuse_credentials`: looks for a private key or a token in what a guest sends.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::AUTHORIZATION;
use percent_encoding::percent_decode;

use super::exchange::Exchange;
use super::refusal::Failure;
use super::{Access, body};
use crate::credential::shape;

/// A placeholder is shaped like the key that it stands for, and is no secret.
fn has_credential(access: &Access, bytes: &[u8]) -> bool {
    let texts = [String::from_utf8_lossy(bytes), percent_decode(bytes).decode_utf8_lossy()];
    let placeholders = || access.broker.grants.iter().map(|grant| &grant.placeholder).filter(|text| !text.is_empty());
    // In JSON, a token at the start of a line follows an `n`.
    let bare = |text: &str| {
        placeholders().fold(text.replace("\\n", "\n").replace("\\t", "\t"), |text, known| text.replace(known, " "))
    };
    texts.iter().any(|text| shape::has_token(bare(text).as_bytes()))
}

pub async fn check(exchange: &mut Exchange<'_>, access: &Access, is_websocket: bool) -> Result<(), Failure> {
    if !is_websocket {
        exchange.read_body().await?;
    }
    let (head, sent) = (&exchange.head, exchange.body.as_ref());
    let plain = match body::encodings(&head.headers) {
        encodings if encodings.is_empty() => None,
        encodings => {
            let unread = "its body must be read first, and cannot be decoded to 32 MiB or less";
            Some(body::plain(sent.to_vec(), &encodings).await.ok_or(Failure::Irregular(unread))?)
        }
    };
    // An agent that has its own login sends that to its own hosts.
    let is_agents = access.is_agent_host(&exchange.session.destination);
    let values = head
        .headers
        .iter()
        .filter(|(name, _)| !(is_agents && *name == AUTHORIZATION))
        .map(|(_, value)| value.as_bytes());
    let basic =
        head.headers.get(AUTHORIZATION).and_then(|value| BASE64_STANDARD.decode(value.as_bytes().get(6..)?).ok());
    let target = head.uri.to_string();
    let mut all = values.chain(basic.as_deref()).chain([target.as_bytes(), plain.as_deref().unwrap_or(sent)]);
    let login = access.login_shape.as_ref().filter(|_| is_agents);
    match all.any(|bytes| has_credential(access, &login.map_or(bytes.into(), |shape| shape.replace_all(bytes, b" ")))) {
        true => Err(Failure::Irregular("it carries something shaped like a private key or a token")),
        false => Ok(()),
    }
}
