//! Reads one repository of a registry, by OCI's distribution protocol.

use super::documents::{self, MANIFEST_TYPES};
use super::login::{self, Login};
use super::read_document;
use anyhow::{Context, Result, bail, ensure};
use oci_spec::distribution::Reference;
use sbx_base::error::{Hinted, causes, hinted};
use sbx_base::sync::lock;
use sbx_net::http_client::{FORM, HttpClient, Response, redirect_target};
use sbx_net::www_authenticate::Bearer;
use serde::Deserialize;
use std::io::Read;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use url::{Host, Url, form_urlencoded};

const MAX_REDIRECTS: u32 = 8;
const NETWORK_HINT: &str = "check the image's name, the network, HTTPS_PROXY and SSL_CERT_FILE";

pub struct Registry {
    client: HttpClient,
    reference: Reference,
    /// Up to and with `/v2/`.
    root: Url,
    /// Docker's settings. They are read only once the registry asks who we are.
    settings: Option<std::path::PathBuf>,
    login: OnceLock<Result<Option<Login>, String>>,
    authorization: Mutex<Option<String>>,
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

/// Whether the registry at `root` may send us on to `next`.
fn check_next(root: &Url, next: &Url) -> Result<()> {
    let place = next.origin().ascii_serialization();
    ensure!(is_loopback(root) || !is_loopback(next), "the registry leads to {place}, which is the host itself");
    let is_safe = next.scheme() == "https" || (next.scheme() == "http" && is_loopback(next));
    ensure!(is_safe, "the registry leads to {place}, which is not HTTPS");
    Ok(())
}

impl Registry {
    pub fn open(
        reference: &Reference,
        network: &sbx_net::HostNetwork,
        settings: Option<std::path::PathBuf>,
    ) -> Result<Self> {
        let root_with = |scheme| Url::parse(&format!("{scheme}://{}/v2/", reference.resolve_registry()));
        let client = HttpClient::new(network);
        let plain = root_with("http")?;
        // A server that wants TLS hangs up, or calls this a bad request.
        let is_plain = is_loopback(&plain) && client.get(&plain).send().is_ok_and(|response| response.status() != 400);
        let root = if is_plain { plain } else { root_with("https")? };
        let (login, authorization) = Default::default();
        Ok(Self { client, reference: reference.clone(), root, settings, login, authorization })
    }

    /// `name` is a tag or a digest.
    pub fn manifest(&self, name: &str) -> Result<Vec<u8>> {
        let response = self.get(&format!("manifests/{name}"), ("Accept", MANIFEST_TYPES))?;
        read_document(response.into_body())
    }

    /// Without its first `skipped` bytes.
    pub fn blob(&self, digest: &str, skipped: u64) -> Result<impl Read + use<>> {
        let range = format!("bytes={skipped}-");
        let response =
            self.get(&format!("blobs/{digest}"), if skipped > 0 { ("Range", &range) } else { ("Accept", "*/*") })?;
        let repeated = if response.status() == 206 { 0 } else { skipped };
        let mut body = response.into_body();
        std::io::copy(&mut body.by_ref().take(repeated), &mut std::io::sink())?;
        Ok(body)
    }

    fn get(&self, path: &str, header: (&str, &str)) -> Result<Response> {
        let url = self.root.join(&format!("./{}/{path}", self.reference.repository()))?;
        let authorization = || lock(&self.authorization);
        let known = authorization().clone();
        let (mut response, is_own) = self.follow(&url, header, known.as_deref())?;
        if response.status() == 401 && is_own {
            let fresh = self.authorize(&response)?;
            response = self.follow(&url, header, Some(&fresh))?.0;
            *authorization() = Some(fresh);
        }
        match response.status().as_u16() {
            200 | 206 => Ok(response),
            401 | 403 => Err(self.refusal()),
            404 if path.starts_with("blobs") => Err(hinted(format!("the registry lacks its {path}"), "push it again")),
            404 => Err(hinted("the registry has no such image", "check its name and tag")),
            429 => Err(hinted("the registry limits how often it is asked", "wait, or use `docker login`")),
            _ => Err(hinted(format!("the registry responded with {}", response.status()), "run this again later")),
        }
    }

    /// `authorization` goes to the origin of `start` alone. Also returns whether that is who responded.
    fn follow(&self, start: &Url, header: (&str, &str), authorization: Option<&str>) -> Result<(Response, bool)> {
        let mut url = start.clone();
        for _ in 0..=MAX_REDIRECTS {
            let is_own = url.origin() == start.origin();
            let response = self.send(&url, header, authorization.filter(|_| is_own))?;
            let Some(next) = redirect_target(&url, &response)? else { return Ok((response, is_own)) };
            url = next;
            check_next(&self.root, &url)?;
        }
        bail!("the registry redirects more than {MAX_REDIRECTS} times")
    }

    /// Tries again while the server is busy.
    fn send(&self, url: &Url, (name, value): (&str, &str), authorization: Option<&str>) -> Result<Response> {
        let mut request = self.client.get(url).header(name, value);
        if let Some(authorization) = authorization {
            request = request.header("Authorization", authorization);
        }
        let mut response = request.send();
        for pause in [300, 1500] {
            if !response.as_ref().is_ok_and(|response| response.status().is_server_error()) {
                break;
            }
            tracing::info!(host = url.host_str(), "the registry is busy; retrying");
            std::thread::sleep(Duration::from_millis(pause));
            response = request.send();
        }
        response.with_context(|| format!("cannot reach {}", url.origin().ascii_serialization())).hint(NETWORK_HINT)
    }

    /// A login that cannot be had does not stop a public image.
    fn login(&self) -> &Result<Option<Login>, String> {
        let find = || match self.settings.as_deref().map(sbx_base::text::read).transpose()?.flatten() {
            Some(text) if !text.trim().is_empty() => login::find(&text, &self.reference),
            _ => Ok(None),
        };
        self.login.get_or_init(|| find().map_err(|error| causes(&error)))
    }

    fn refusal(&self) -> anyhow::Error {
        let message = match self.login() {
            Ok(Some(_)) => "the registry refuses your login, or has no such image".into(),
            Ok(None) => "the registry wants a login, or has no such image".into(),
            Err(why) => format!("the registry wants a login, and {why}"),
        };
        hinted(message, format!("check the name, or `docker login {}`", self.reference.registry()))
    }

    fn authorize(&self, response: &Response) -> Result<String> {
        let login = self.login().as_ref().ok().and_then(Option::as_ref);
        let mut challenges =
            response.headers().get_all("www-authenticate").iter().filter_map(|text| text.to_str().ok());
        match (challenges.find_map(Bearer::find), login) {
            (Some(challenge), _) => self.token(&challenge, login).map(|token| format!("Bearer {token}")),
            (None, Some(Login::Basic(header))) => Ok(header.clone()),
            (None, _) => Err(self.refusal()),
        }
    }

    fn token(&self, challenge: &Bearer<'_>, login: Option<&Login>) -> Result<String> {
        #[derive(Deserialize)]
        struct Issued {
            token: Option<String>,
            access_token: Option<String>,
        }
        let realm = challenge.parameter("realm").and_then(|realm| Url::parse(&realm).ok());
        let mut realm = realm.context("the registry names no token service")?;
        check_next(&self.root, &realm)?;
        let scope = format!("repository:{}:pull", self.reference.repository());
        let service = challenge.parameter("service");
        let query = [("scope", scope.as_str())].into_iter().chain(service.as_deref().map(|name| ("service", name)));
        let response = if let Some(Login::Identity(token)) = login {
            let grant = [("grant_type", "refresh_token"), ("client_id", "sbx"), ("refresh_token", token)];
            let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(query.chain(grant)).finish();
            self.client.post(&realm, FORM, form.as_bytes()).send().hint(NETWORK_HINT)?
        } else {
            realm.query_pairs_mut().extend_pairs(query);
            let header = if let Some(Login::Basic(header)) = login { Some(header.as_str()) } else { None };
            self.follow(&realm, ("Accept", "application/json"), header)?.0
        };
        if response.status().is_client_error() {
            return Err(self.refusal());
        }
        ensure!(response.status() == 200, "the registry's token service responded with {}", response.status());
        // A parser's message could quote the token.
        let issued = documents::parse::<Issued>(&read_document(response.into_body())?, "token").ok();
        let token = issued.and_then(|issued| issued.token.filter(|token| !token.is_empty()).or(issued.access_token));
        token.context("the registry's token service gave no token")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_is_for_loopback_and_only_a_local_registry_leads_there() {
        let allows = |root: &str, next: &str| check_next(&root.parse().unwrap(), &next.parse().unwrap()).is_ok();
        assert!(allows("https://a.test", "https://b.test") && allows("http://localhost:1", "http://127.0.0.1:2"));
        assert!(!allows("https://a.test", "http://a.test") && !allows("http://localhost:1", "http://b.test"));
        assert!(!allows("https://a.test", "https://localhost") && !allows("https://a.test", "file:///etc/passwd"));
    }
}
