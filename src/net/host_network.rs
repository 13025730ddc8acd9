//! What an outgoing connection takes from the host: the CAs that it trusts, and its own proxies.

use anyhow::Result;
use hyper_util::client::proxy::matcher::Matcher;
use rustls::pki_types::CertificateDer;
use sbx_base::env::Env;
use std::sync::Arc;

#[derive(Clone)]
pub struct HostNetwork {
    pub roots: Vec<CertificateDer<'static>>,
    pub proxies: Arc<Matcher>,
}

impl HostNetwork {
    pub fn load(env: &Env) -> Result<Self> {
        Ok(Self::with_roots(crate::ca_certs::load(env)?, env))
    }

    /// The proxies are those of `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY`, or the same in lower case.
    pub fn with_roots(roots: Vec<CertificateDer<'static>>, env: &Env) -> Self {
        let variable = |name: &str| env.var(name).or_else(|| env.var(&name.to_lowercase())).unwrap_or_default();
        let proxies = Matcher::builder()
            .all(variable("ALL_PROXY"))
            .http(variable("HTTP_PROXY"))
            .https(variable("HTTPS_PROXY"))
            .no(variable("NO_PROXY"));
        Self { roots, proxies: Arc::new(proxies.build()) }
    }

    /// With no proxy.
    pub fn direct(roots: &[CertificateDer<'static>]) -> Self {
        Self::with_roots(roots.to_vec(), &Env::default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proxy_variables_are_read_in_either_case() {
        let set = [("https_proxy", "http://proxy.test:3128"), ("NO_PROXY", "inside.test")];
        let env = Env { variables: set.map(|(name, value)| (name.into(), value.into())).into(), ..Env::default() };
        let proxies = HostNetwork::with_roots(Vec::new(), &env).proxies;
        let is_proxied = |url: &str| proxies.intercept(&url.parse().unwrap()).is_some();
        assert_eq!(["https://a.test", "https://inside.test", "http://a.test"].map(is_proxied), [true, false, false]);
    }
}
