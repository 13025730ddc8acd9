//! sbx's own requests, to a server that the user or a kit named. They take the same way out as a guest's.

use super::Proxy;
use super::body::{self, whole};
use super::dial::Cargo;
use super::pool::Server;
use super::refusal::Failure;
use super::session::Version;
use crate::policy::{Destination, Effect, Entry, Links, Policy, Target, Verdict};
use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use hyper::header::{CONTENT_TYPE, HOST, USER_AGENT};
use std::time::Duration;
use url::{Position, Url};

const PATIENCE: Duration = Duration::from_secs(30);

fn plain(failure: Failure) -> anyhow::Error {
    match failure {
        Failure::Unreachable(cause) => anyhow!(cause),
        Failure::Broken(error) => error,
        other => anyhow!(other.reason().unwrap_or_default()),
    }
}

impl Proxy {
    /// Returns the status, and a body of at most `limit` bytes.
    pub(super) async fn post(&self, url: &Url, kind: &str, body: Bytes, limit: usize) -> Result<(u16, Bytes)> {
        let (to, is_encrypted) =
            (Destination::of_url(url).context("it is not a web address")?, url.scheme() == "https");
        let entry = Entry { private: true, ..Entry::new(Effect::Allow, Target::Pattern(to.clone().into())) };
        let access =
            super::Access { policy: Policy::new(entry.rules("sbx", &|_| Vec::new())), ..(*(self.access)()).clone() };
        let Verdict::Allowed(permit) = access.policy.decide(&to, &Links::default()) else {
            bail!("{to} cannot be reached")
        };
        let request = hyper::Request::post(&url[Position::BeforePath..Position::AfterQuery]).header(CONTENT_TYPE, kind);
        let request = request
            .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
            .header(USER_AGENT, "sbx")
            .body(whole(body))?;
        let exchange = async {
            let cargo = if is_encrypted { Cargo::Bytes } else { Cargo::PlainHttp };
            let mut upstream = self.dialler.dial(&permit, &access, cargo).await.map_err(plain)?;
            if is_encrypted {
                upstream = self.dialler.encrypt(upstream, &to.host, Version::One).await.map_err(plain)?.0;
            }
            let mut server = Server::start(upstream, Version::One).await.map_err(plain)?;
            let response = server.send(request, is_encrypted).await.map_err(plain)?;
            Ok((response.status().as_u16(), body::collect(response.into_body(), limit).await?))
        };
        tokio::time::timeout(PATIENCE, exchange).await.map_err(|_| anyhow!("no answer in 30 s"))?
    }

    pub async fn post_form(&self, url: &Url, form: String) -> Result<(u16, Vec<u8>)> {
        let answer = self.post(url, "application/x-www-form-urlencoded", form.into(), 1 << 20).await;
        answer.map(|(status, body)| (status, body.into())).with_context(|| format!("cannot reach {url}"))
    }
}
