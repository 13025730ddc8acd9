//! Swaps a placeholder for its key, on the hosts that the key is bound to.

use super::{Secret, Service};
use crate::policy::Host;
use hyper::Method;
use hyper::header::HeaderValue;
use hyper::http::request::Parts;

/// The services that one sandbox reaches with the host's key, and no other.
#[derive(Default)]
pub struct Broker {
    /// A service stays brokered while its key is missing, so that no other key can stand in.
    pub services: Vec<(Service, Option<Secret>)>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    ForeignCredential,
    NotEncrypted,
    /// The server would send the key straight back.
    Echo,
    NoKey {
        service: String,
        env: String,
    },
}

impl Broker {
    fn bound_to(&self, host: &Host) -> Option<&(Service, Option<Secret>)> {
        self.services.iter().find(|(service, _)| service.hosts.contains(host))
    }

    /// Whether the proxy must read the requests to `host`.
    pub fn covers(&self, host: &Host) -> bool {
        self.bound_to(host).is_some()
    }

    pub fn inject(&self, host: &Host, encrypted: bool, request: &mut Parts) -> Result<(), Refusal> {
        let Some((service, secret)) = self.bound_to(host) else { return Ok(()) };
        let mut parameters = url::form_urlencoded::parse(request.uri.query().unwrap_or_default().as_bytes());
        if parameters.any(|(name, _)| service.parameters.iter().any(|known| known.eq_ignore_ascii_case(&name))) {
            return Err(Refusal::ForeignCredential);
        }
        for name in &service.dropped {
            request.headers.remove(name);
        }
        for (name, value) in &mut request.headers {
            // Some servers read `x_api_key` as `x-api-key`.
            if !service.headers.contains(&name.as_str().replace('_', "-")) {
                continue;
            }
            let scheme = value.to_str().ok().and_then(|value| value.strip_suffix(&service.placeholder));
            let is_scheme =
                |scheme: &&str| ["", "bearer ", "token "].iter().any(|known| known.eq_ignore_ascii_case(scheme));
            let scheme = scheme.filter(is_scheme).ok_or(Refusal::ForeignCredential)?;
            if !encrypted {
                return Err(Refusal::NotEncrypted);
            }
            if request.method.as_str().eq_ignore_ascii_case(Method::TRACE.as_str()) {
                return Err(Refusal::Echo);
            }
            let real =
                secret.as_ref().and_then(|secret| HeaderValue::try_from(format!("{scheme}{}", secret.reveal())).ok());
            *value = real.ok_or_else(|| Refusal::NoKey { service: service.name.clone(), env: service.env.clone() })?;
            value.set_sensitive(true);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLACEHOLDER: &str = "sbx-placeholder-anthropic";

    fn send(method: &str, url: &str, headers: &[(&str, &str)]) -> Result<Vec<String>, Refusal> {
        let broker = Broker { services: vec![(Service::find("anthropic").unwrap(), Secret::new("real").ok())] };
        let request = headers
            .iter()
            .fold(hyper::Request::builder().method(method).uri(url), |to, (name, value)| to.header(*name, *value));
        let (mut parts, ()) = request.body(()).unwrap().into_parts();
        broker.inject(&parts.uri.host().unwrap().parse().unwrap(), url.starts_with("https"), &mut parts)?;
        Ok(parts.headers.values().map(|value| value.to_str().unwrap().into()).collect())
    }

    #[test]
    fn the_key_goes_to_its_host_in_its_headers_and_nowhere_else() {
        let bearer = format!("Bearer {PLACEHOLDER}");
        let headers =
            [("x-api-key", PLACEHOLDER), ("authorization", &bearer), ("x-echo", PLACEHOLDER), ("cookie", "c")];
        assert_eq!(send("POST", "https://api.anthropic.com/", &headers).unwrap(), ["real", "Bearer real", PLACEHOLDER]);
        assert_eq!(send("POST", "https://other.test/", &headers).unwrap(), [PLACEHOLDER, &bearer, PLACEHOLDER, "c"]);
        assert_eq!(send("POST", "http://api.anthropic.com/", &headers), Err(Refusal::NotEncrypted));
        assert_eq!(send("TRACE", "https://api.anthropic.com/", &headers), Err(Refusal::Echo));
        assert_eq!(send("GET", "https://api.anthropic.com/", &[]), Ok(vec![]));
    }

    #[test]
    fn a_strangers_key_is_refused_wherever_it_is_put() {
        let padded = format!("theirs,{PLACEHOLDER}");
        for headers in [
            &[("x-api-key", "theirs")][..],
            &[("x_api_key", "theirs")],
            &[("x-api-key", &padded)],
            &[("x-api-key", PLACEHOLDER), ("x-api-key", "theirs")],
            &[("x-api-key", PLACEHOLDER), ("authorization", "Bearer theirs")],
        ] {
            assert_eq!(send("POST", "https://api.anthropic.com/", headers), Err(Refusal::ForeignCredential));
        }
        assert_eq!(send("GET", "https://api.anthropic.com/?a=1&%6Bey=theirs", &[]), Err(Refusal::ForeignCredential));
    }
}
