//! What an outgoing connection takes from the host: the CAs that it trusts, and its own proxies.

use anyhow::Result;
use hyper_util::client::proxy::matcher::Matcher;
use rustls::pki_types::CertificateDer;
use sbx_base::env::Env;
use sbx_base::error::hinted;
use std::sync::Arc;

#[derive(Clone)]
pub struct HostNetwork {
    pub roots: Vec<CertificateDer<'static>>,
    pub proxies: Arc<Matcher>,
}

impl HostNetwork {
    pub fn load(env: &Env) -> Result<Self> {
        Self::with_roots(crate::ca_certs::load(env)?, env)
    }

    /// The proxies are those of `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`, or the same in lower case.
    pub fn with_roots(roots: Vec<CertificateDer<'static>>, env: &Env) -> Result<Self> {
        let variable = |name: &str| {
            let value = env.var(name).or_else(|| env.var(&name.to_lowercase())).unwrap_or_default();
            value.trim().to_owned()
        };
        for name in ["HTTPS_PROXY", "HTTP_PROXY"] {
            let name = if variable(name).is_empty() { "ALL_PROXY" } else { name };
            check_proxy_url(name, variable(name))?;
        }
        let proxies = Matcher::builder()
            .all(variable("ALL_PROXY"))
            .http(variable("HTTP_PROXY"))
            .https(variable("HTTPS_PROXY"))
            .no(variable("NO_PROXY"));
        Ok(Self { roots, proxies: Arc::new(proxies.build()) })
    }

    /// With no proxy.
    pub fn direct(roots: &[CertificateDer<'static>]) -> Self {
        Self { roots: roots.to_vec(), proxies: Arc::new(Matcher::builder().build()) }
    }
}

/// [`Matcher`] ignores a URL that it cannot use, which would send the traffic past the user's proxy.
fn check_proxy_url(name: &str, url: String) -> Result<()> {
    let anywhere = hyper::Uri::from_static("https://example.com");
    if url.is_empty() || Matcher::builder().all(url).build().intercept(&anywhere).is_some() {
        return Ok(());
    }
    // The value is left out, since it may have a password.
    Err(hinted(
        format!("{name} is not a proxy's URL"),
        "unset it, or start it with http://, https://, socks5:// or socks5h://",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn network(set: &[(&str, &str)]) -> Result<HostNetwork> {
        let variables = set.iter().map(|(name, value)| (name.into(), value.into())).collect();
        HostNetwork::with_roots(Vec::new(), &Env { variables, ..Env::default() })
    }

    #[test]
    fn the_proxy_variables_are_read_in_either_case() {
        let proxies =
            network(&[("https_proxy", "http://proxy.test:3128 "), ("NO_PROXY", "inside.test")]).unwrap().proxies;
        let is_proxied = |url: &str| proxies.intercept(&url.parse().unwrap()).is_some();
        assert_eq!(["https://a.test", "https://inside.test", "http://a.test"].map(is_proxied), [true, false, false]);
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_refused_without_its_password() {
        for name in ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"] {
            let error = format!("{:#}", network(&[(name, "htp://me:canary@proxy.test")]).err().unwrap());
            assert!(error.contains(name) && !error.contains("canary"), "{error}");
        }
    }

    #[test]
    fn a_variable_that_the_others_override_is_not_checked() {
        let proxy = "proxy.test:3128";
        assert!(network(&[("all_proxy", "socks://proxy.test"), ("http_proxy", proxy), ("https_proxy", proxy)]).is_ok());
    }
}
