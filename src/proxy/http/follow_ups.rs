//! Grants the requests that a response tells its client to make next, where the rule that allowed it says so.

use super::send::Sent;
use crate::failure::Failure;
use crate::session::Session;
use hyper::{StatusCode, header};
use sbx_net::body::{self, header_text, whole};
use sbx_net::{Method, Reach};
use sbx_packages::{FollowUp, Referrer};
use sbx_policy::{Follows, Policy, Request};
use serde::Deserialize;
use std::sync::Arc;
use url::Url;

/// Git LFS asks about 100 objects at a time, and the answer takes some 150 KiB.
const MAX_BATCH: usize = 2 << 20;

#[derive(Deserialize)]
struct LfsBatch {
    objects: Vec<LfsObject>,
}

#[derive(Deserialize)]
struct LfsObject {
    /// Absent if the server has the object already, or refuses it.
    actions: Option<LfsActions>,
}

#[derive(Deserialize)]
struct LfsActions {
    download: Option<LfsAction>,
    upload: Option<LfsAction>,
    verify: Option<LfsAction>,
}

#[derive(Deserialize)]
struct LfsAction {
    href: String,
}

/// This comes before the client can see the response.
pub async fn grant(session: &Session, policy: &Policy, request: &Request, sent: &mut Sent) -> Result<(), Failure> {
    let status = sent.response.status();
    let links = match policy.follows(request) {
        Some(Follows::Redirect) if status.is_redirection() => {
            vec![(Method::GET, header_text(sent.response.headers(), header::LOCATION).to_owned())]
        }
        Some(Follows::LfsActions) if status == StatusCode::OK => lfs_actions(sent).await?,
        _ => return Ok(()),
    };
    let Some(base) = session.url(&request.target) else { return Ok(()) };
    let referrer = Arc::new(Referrer {
        destination: session.destination.clone(),
        method: request.method.clone(),
        path: base.path().into(),
    });
    let mut grants = session.proxy.grants();
    for (method, link) in links {
        let is_as_secure = |url: &Url| url.scheme() == "https" || !session.is_encrypted;
        let Some(url) = base.join(&link).ok().filter(is_as_secure) else { continue };
        // A link leads to the host machine only from the very server that it leads to.
        let is_same_server = url.origin() == base.origin();
        let reach = if is_same_server { sent.endpoint.reach } else { sent.endpoint.reach.min(Reach::Private) };
        grants.grant_follow_up(method, &url, FollowUp { referrer: referrer.clone(), reach });
    }
    Ok(())
}

/// Reads the response, and leaves it as it was. One that is not a batch grants nothing, and is the client's to report.
async fn lfs_actions(sent: &mut Sent) -> Result<Vec<(Method, String)>, Failure> {
    let raw = body::collect(std::mem::take(sent.response.body_mut()), MAX_BATCH).await.map_err(Failure::Broken)?;
    *sent.response.body_mut() = whole(raw.clone());
    let Some(decoder) = body::decoded(whole(raw), &body::encodings(sent.response.headers())) else {
        return Ok(Vec::new());
    };
    let json = body::collect(decoder, MAX_BATCH).await.map_err(Failure::Broken)?;
    let Ok(LfsBatch { objects }) = serde_json::from_slice(&json) else { return Ok(Vec::new()) };
    let actions = objects.into_iter().filter_map(|object| object.actions).flat_map(|actions| {
        [(Method::GET, actions.download), (Method::PUT, actions.upload), (Method::POST, actions.verify)]
    });
    Ok(actions.filter_map(|(method, action)| Some((method, action?.href))).collect())
}
