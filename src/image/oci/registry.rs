//! Reads one repository of a registry, by OCI's distribution protocol.

use super::documents::{self, MANIFEST_TYPES};
use super::login::{self, Login};
use super::read_document;
use crate::download;
use anyhow::{Context, Result, bail, ensure};
use oci_spec::distribution::Reference;
use sbx_base::error::{Hinted, causes, hinted};
use sbx_base::sync::lock;
use sbx_net::www_authenticate::parameter;
use serde::Deserialize;
use std::io::Read;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;
use url::{Host, Url};

const MAX_REDIRECTS: u32 = 8;
const NETWORK_HINT: &str = "check the image's name, the network, HTTPS_PROXY and SSL_CERT_FILE";

type Response = ureq::http::Response<ureq::Body>;

pub struct Registry {
    agent: ureq::Agent,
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
    ensure!(is_loopback(root) || !is_loopback(next), "the registry leads to {place}, which is this computer");
    let is_safe = next.scheme() == "https" || (next.scheme() == "http" && is_loopback(next));
    ensure!(is_safe, "the registry leads to {place}, which is not HTTPS");
    Ok(())
}

impl Registry {
    pub fn open(reference: &Reference, settings: Option<std::path::PathBuf>) -> Result<Self> {
        let address = |scheme| Url::parse(&format!("{scheme}://{}/v2/", reference.resolve_registry()));
        let (mut root, plain) = (address("https")?, address("http")?);
        let mut config = download::settings(&sbx_net::ca_certs::load()?).http_status_as_error(false).max_redirects(0);
        if is_loopback(&root) {
            config = config.proxy(None);
        }
        let agent = ureq::Agent::from(config.build());
        // A server that wants TLS hangs up, or calls this a bad request.
        if is_loopback(&root) && agent.get(plain.as_str()).call().is_ok_and(|answer| answer.status() != 400) {
            root = plain;
        }
        let (login, authorization) = Default::default();
        Ok(Self { agent, reference: reference.clone(), root, settings, login, authorization })
    }

    /// `name` is a tag or a digest.
    pub fn manifest(&self, name: &str) -> Result<Vec<u8>> {
        let answer = self.get(&format!("manifests/{name}"), ("Accept", MANIFEST_TYPES))?;
        read_document(answer.into_body().into_reader())
    }

    /// Without its first `skipped` bytes.
    pub fn blob(&self, digest: &str, skipped: u64) -> Result<impl Read + use<>> {
        let range = format!("bytes={skipped}-");
        let answer =
            self.get(&format!("blobs/{digest}"), if skipped > 0 { ("Range", &range) } else { ("Accept", "*/*") })?;
        let repeated = if answer.status() == 206 { 0 } else { skipped };
        let mut body = answer.into_body().into_reader();
        std::io::copy(&mut body.by_ref().take(repeated), &mut std::io::sink())?;
        Ok(body)
    }

    fn get(&self, path: &str, header: (&str, &str)) -> Result<Response> {
        let url = self.root.join(&format!("./{}/{path}", self.reference.repository()))?;
        let authorization = || lock(&self.authorization);
        let known = authorization().clone();
        let (mut answer, is_own) = self.follow(&url, header, known.as_deref())?;
        if answer.status() == 401 && is_own {
            let fresh = self.answer_challenge(&answer)?;
            answer = self.follow(&url, header, Some(&fresh))?.0;
            *authorization() = Some(fresh);
        }
        match answer.status().as_u16() {
            200 | 206 => Ok(answer),
            401 | 403 => Err(self.refusal()),
            404 if path.starts_with("blobs") => Err(hinted(format!("the registry lacks its {path}"), "push it again")),
            404 => Err(hinted("the registry has no such image", "check its name and tag")),
            429 => Err(hinted("the registry limits how often it is asked", "wait, or use `docker login`")),
            _ => Err(hinted(format!("the registry answered {}", answer.status()), "run this again later")),
        }
    }

    /// `authorization` goes to the origin of `start` alone. Also returns whether that is who answered.
    fn follow(&self, start: &Url, header: (&str, &str), authorization: Option<&str>) -> Result<(Response, bool)> {
        let mut url = start.clone();
        for _ in 0..=MAX_REDIRECTS {
            let is_own = url.origin() == start.origin();
            let answer = self.ask(&url, header, authorization.filter(|_| is_own))?;
            let Some(location) = answer.headers().get("location").filter(|_| answer.status().is_redirection()) else {
                return Ok((answer, is_own));
            };
            url = url.join(location.to_str()?)?;
            check_next(&self.root, &url)?;
        }
        bail!("the registry redirects more than {MAX_REDIRECTS} times")
    }

    /// Tries again while the server is busy.
    fn ask(&self, url: &Url, (name, value): (&str, &str), authorization: Option<&str>) -> Result<Response> {
        let attempt = || {
            let request = self.agent.get(url.as_str()).header(name, value);
            authorization.iter().fold(request, |request, value| request.header("Authorization", *value)).call()
        };
        let mut answer = attempt();
        for pause in [300, 1500] {
            if !answer.as_ref().is_ok_and(|answer| answer.status().is_server_error()) {
                break;
            }
            std::thread::sleep(Duration::from_millis(pause));
            answer = attempt();
        }
        answer.with_context(|| format!("cannot reach {}", url.origin().ascii_serialization())).hint(NETWORK_HINT)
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

    fn answer_challenge(&self, answer: &Response) -> Result<String> {
        let login = self.login().as_ref().ok().and_then(Option::as_ref);
        let mut challenges = answer.headers().get_all("www-authenticate").iter().filter_map(|text| text.to_str().ok());
        match (challenges.find(|text| text.to_ascii_lowercase().starts_with("bearer ")), login) {
            (Some(challenge), _) => self.token(challenge, login).map(|token| format!("Bearer {token}")),
            (None, Some(Login::Basic(header))) => Ok(header.clone()),
            (None, _) => Err(self.refusal()),
        }
    }

    fn token(&self, challenge: &str, login: Option<&Login>) -> Result<String> {
        #[derive(Deserialize)]
        struct Issued {
            token: Option<String>,
            access_token: Option<String>,
        }
        let realm = parameter(challenge, "realm").and_then(|realm| Url::parse(&realm).ok());
        let mut realm = realm.context("the registry names no token service")?;
        check_next(&self.root, &realm)?;
        let (scope, service) =
            (format!("repository:{}:pull", self.reference.repository()), parameter(challenge, "service"));
        let wish = [("scope", scope.as_str())].into_iter().chain(service.as_deref().map(|name| ("service", name)));
        let answer = if let Some(Login::Identity(token)) = login {
            let grant = [("grant_type", "refresh_token"), ("client_id", "sbx"), ("refresh_token", token)];
            self.agent.post(realm.as_str()).send_form(wish.chain(grant)).hint(NETWORK_HINT)?
        } else {
            realm.query_pairs_mut().extend_pairs(wish);
            let header = if let Some(Login::Basic(header)) = login { Some(header.as_str()) } else { None };
            self.follow(&realm, ("Accept", "application/json"), header)?.0
        };
        if answer.status().is_client_error() {
            return Err(self.refusal());
        }
        ensure!(answer.status() == 200, "the registry's token service answered {}", answer.status());
        let issued = documents::parse::<Issued>(&read_document(answer.into_body().into_reader())?, "token").ok();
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

    #[test]
    fn a_challenge_may_quote_commas_and_other_names() {
        let challenge = r#"Bearer scope="a:pull,push realm=x", Realm="https://a.test/t",service=b"#;
        assert_eq!(parameter(challenge, "realm").unwrap(), "https://a.test/t");
        assert_eq!((parameter(challenge, "service").unwrap().as_str(), parameter(challenge, "error")), ("b", None));
    }
}
