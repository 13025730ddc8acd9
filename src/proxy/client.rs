//! The requests of a login on the host, to a server that the user or a kit named. They take the same way out as a guest's.

use crate::failure::Failure;
use crate::state::Proxy;
use crate::upstream::dial::DialMode;
use crate::upstream::pool::ServerConnection;
use crate::upstream::version::HttpVersion;
use anyhow::{Context, Result, anyhow, bail};
use bytes::Bytes;
use hyper::Response;
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, USER_AGENT};
use sbx_net::Destination;
use sbx_net::body::{self, whole};
use sbx_packages::DownloadGrants;
use sbx_policy::{Effect, Entry, Policy, Target, Verdict};
use std::time::Duration;
use url::{Position, Url};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);

fn plain(failure: Failure) -> anyhow::Error {
    anyhow!(failure.cause())
}

impl Proxy {
    /// Posts `content`, which has its type, or else gets. The answer has at most `limit` bytes.
    pub async fn request(&self, url: &Url, content: Option<(&str, Bytes)>, limit: usize) -> Result<Response<Bytes>> {
        let (to, is_encrypted) =
            (Destination::of_url(url).context("it is not a web address")?, url.scheme() == "https");
        let entry = Entry { private: true, ..Entry::new(Effect::Allow, Target::Pattern(to.clone().into())) };
        let mut access = (*self.access()).clone();
        access.policy = Policy::new(entry.rules("sbx", &|_| Vec::new())).under(&access.policy.org);
        let permit = match access.policy.decide(&to, &DownloadGrants::default()) {
            Verdict::Allowed(permit) => permit,
            Verdict::Denied(denial) => bail!("{to} cannot be reached: {denial}"),
            Verdict::PerRequest => bail!("{to} cannot be reached"),
        };
        let target = &url[Position::BeforePath..Position::AfterQuery];
        let (request, body) = match content {
            Some((kind, body)) => (hyper::Request::post(target).header(CONTENT_TYPE, kind), body),
            None => (hyper::Request::get(target), Bytes::new()),
        };
        let request = request
            .header(HOST, &url[Position::BeforeHost..Position::AfterPort])
            .header(USER_AGENT, "sbx")
            .header(ACCEPT, "application/json")
            .body(whole(body))?;
        let exchange = async {
            let mode = if is_encrypted { DialMode::Bytes } else { DialMode::PlainHttp };
            let mut upstream = self.dialer.dial(&permit, &access, mode).await.map_err(plain)?;
            if is_encrypted {
                upstream = self.dialer.encrypt(upstream, &to.host, HttpVersion::Http1).await.map_err(plain)?.0;
            }
            let mut server = ServerConnection::start(upstream, HttpVersion::Http1).await.map_err(plain)?;
            let (head, body) = server.send(request, is_encrypted).await.map_err(plain)?.into_parts();
            Ok(Response::from_parts(head, body::collect(body, limit).await?))
        };
        tokio::time::timeout(REQUEST_TIMEOUT, exchange).await.map_err(|_| anyhow!("no answer in 30 s"))?
    }

    pub async fn post_form(&self, url: &Url, form: String) -> Result<(u16, Vec<u8>)> {
        let answer = self.request(url, Some(("application/x-www-form-urlencoded", form.into())), 1 << 20).await;
        answer
            .map(|answer| (answer.status().as_u16(), answer.into_body().into()))
            .with_context(|| format!("cannot reach {url}"))
    }
}
