//! Puts one secret into one request.

use crate::grant::Kind;
use crate::header::{basic, sensitive};
use crate::{Grant, Redactions, Scheme, Secret, aws};
use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::header::AUTHORIZATION;
use hyper::http::request::Parts;
use std::sync::Arc;
use url::form_urlencoded;

pub struct Injection {
    pub grant: Arc<Grant>,
    /// Absent if the request has the placeholder.
    pub(crate) add: Option<Scheme>,
}

impl Injection {
    pub fn needs_body(&self) -> bool {
        matches!(self.grant.kind, Kind::Aws(_))
    }

    /// Returns what to look for in the response.
    pub fn apply(&self, secret: &Secret, request: &mut Parts, body: &[u8]) -> Result<Redactions> {
        let grant = &self.grant;
        let real = secret.reveal();
        let mut redactions = Redactions::default();
        let placeholder = grant.placeholder.as_str();
        match &grant.kind {
            Kind::Aws(service) => return aws::sign(secret, placeholder, service, request, body),
            Kind::Login => {
                match basic(real) {
                    Some((user, password)) if password.is_empty() => redactions.hide(&user),
                    Some((user, password)) => {
                        redactions.hide(&format!("{user}:{password}"));
                        redactions.hide(&password);
                    }
                    None => {}
                }
                redactions.hide(real.rsplit_once(' ').map_or(real, |(_, token)| token));
            }
            Kind::Custom | Kind::Service { .. } => redactions.add(real, placeholder),
        }
        let mut login = |user: &str, password: &str| {
            let with = |value: &str| BASE64_STANDARD.encode(format!("{user}:{password}").replace(placeholder, value));
            redactions.add(with(real).trim_end_matches('='), with(placeholder).trim_end_matches('='));
            format!("Basic {}", with(real))
        };
        match &self.add {
            Some(scheme) => {
                let (name, value) = match scheme {
                    Scheme::Bearer => (AUTHORIZATION, format!("Bearer {real}")),
                    Scheme::Basic(user) => (AUTHORIZATION, login(user, placeholder)),
                    Scheme::Header(name, form) => (name.clone(), form.replace("%s", real)),
                };
                request.headers.insert(name, sensitive(&value)?);
            }
            None => {
                for (name, value) in &mut request.headers {
                    let Some(text) = value.to_str().ok().filter(|text| grant.is_asked_by(name, text)) else { continue };
                    *value = sensitive(&match (basic(text).filter(|_| name == AUTHORIZATION), &grant.kind) {
                        // The other half could be a stranger's token.
                        (Some(_), Kind::Service { git_user: Some(user) }) => login(user, placeholder),
                        (Some((user, password)), _) => login(&user, &password),
                        (None, _) => text.replacen(placeholder, real, 1),
                    })?;
                }
                self.swap_parameter(real, request)?;
            }
        }
        Ok(redactions)
    }

    /// The rest of the query stays as it was written.
    fn swap_parameter(&self, real: &str, request: &mut Parts) -> Result<()> {
        let Some((wanted, query)) = self.grant.query.as_ref().zip(request.uri.query()) else { return Ok(()) };
        let swap = |pair: &str| match form_urlencoded::parse(pair.as_bytes()).next() {
            Some((name, value)) if name == *wanted && value == self.grant.placeholder => {
                form_urlencoded::Serializer::new(String::new()).append_pair(wanted, real).finish()
            }
            _ => pair.into(),
        };
        let target = format!("{}?{}", request.uri.path(), Vec::from_iter(query.split('&').map(swap)).join("&"));
        request.uri = target.parse().ok().context("no URL can carry it")?;
        Ok(())
    }
}
