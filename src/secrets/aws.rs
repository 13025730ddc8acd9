//! Signs a request for AWS. The guest signs with the placeholder, and that signature is replaced.

use crate::header::sensitive;
use crate::{Redactions, Secret};
use anyhow::{Context, Result};
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings};
use aws_sigv4::sign::v4::SigningParams;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderName};
use hyper::http::request::Parts;
use serde::{Deserialize, Serialize};
use std::time::SystemTime;

pub const VARIABLES: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];

/// As `aws configure export-credentials` prints them.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Credentials {
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
}

impl Credentials {
    pub fn parse(text: &str) -> Option<Self> {
        serde_json::from_str(text).ok().filter(|_| text.starts_with('{'))
    }

    pub fn exported(variable: &dyn Fn(&str) -> Option<String>) -> Option<Self> {
        let [id, key, session_token] =
            [VARIABLES[0], VARIABLES[1], "AWS_SESSION_TOKEN"].map(|name| Some(variable(name)?.trim().to_owned()));
        Some(Self { access_key_id: id?, secret_access_key: key?, session_token })
    }

    pub fn to_secret(&self) -> Result<Secret> {
        Ok(Secret(serde_json::to_string(self)?))
    }
}

/// The region of a signature that was made with `placeholder` as the key's id.
pub fn region_of<'a>(authorization: &'a str, placeholder: &str) -> Option<&'a str> {
    let scope =
        authorization.strip_prefix("AWS4-HMAC-SHA256 Credential=")?.strip_prefix(placeholder)?.strip_prefix('/')?;
    scope.split('/').nth(1).filter(|region| region.chars().all(|c| c.is_ascii_alphanumeric() || c == '-'))
}

pub fn sign(secret: &Secret, placeholder: &str, service: &str, request: &mut Parts, body: &[u8]) -> Result<Redactions> {
    sign_at(SystemTime::now(), secret, placeholder, service, request, body)
}

fn sign_at(
    now: SystemTime,
    secret: &Secret,
    placeholder: &str,
    service: &str,
    request: &mut Parts,
    body: &[u8],
) -> Result<Redactions> {
    let old = request.headers.remove(AUTHORIZATION);
    let mut redactions = Redactions::default();
    let region =
        old.as_ref().and_then(|old| region_of(old.to_str().ok()?, placeholder)).context("the request is not signed")?;
    for name in ["x-amz-date", "x-amz-security-token", "x-amz-content-sha256"] {
        request.headers.remove(name);
    }
    let Some(Credentials { access_key_id, secret_access_key, session_token }) = Credentials::parse(secret.reveal())
    else {
        request.headers.insert(AUTHORIZATION, sensitive(&format!("Bearer {}", secret.reveal()))?);
        redactions.add(secret.reveal(), placeholder);
        return Ok(redactions);
    };
    // AWS quotes the token when it rejects a signature.
    for part in [&access_key_id, &secret_access_key].into_iter().chain(&session_token) {
        redactions.add(part, placeholder);
    }
    let identity =
        aws_credential_types::Credentials::new(access_key_id, secret_access_key, session_token, None, "sbx").into();
    let parameters = SigningParams::builder().identity(&identity).region(region).name(service).time(now);
    let parameters = parameters.settings(SigningSettings::default()).build()?.into();
    let signed = request
        .headers
        .iter()
        .filter(|(name, _)| [HOST, CONTENT_TYPE].contains(name) || name.as_str().starts_with("x-amz"));
    let headers = signed.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
    let signable =
        SignableRequest::new(request.method.as_str(), request.uri.to_string(), headers, SignableBody::Bytes(body))?;
    let (instructions, _) = aws_sigv4::http_request::sign(signable, &parameters)?.into_parts();
    for (name, value) in instructions.headers() {
        request.headers.insert(HeaderName::try_from(name)?, sensitive(value)?);
    }
    Ok(redactions)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected signature is botocore's, for the same request at the same time.
    #[test]
    fn a_request_is_signed_as_aws_would_have_it() {
        let secret = Secret::new("{\n \"Version\": 1, \"AccessKeyId\": \"ID\", \"SecretAccessKey\": \"KEY\", \"SessionToken\": \"TOKEN\"\n}\n").unwrap();
        let request =
            hyper::Request::post("/model/a.b%3A0/invoke?x=1").header(HOST, "bedrock-runtime.eu-west-1.amazonaws.com");
        let request = request
            .header(AUTHORIZATION, "AWS4-HMAC-SHA256 Credential=ph/20200101/eu-west-1/s3/aws4_request, Signature=0");
        let (mut parts, ()) = request
            .header("x-amz-date", "20200101T000000Z")
            .header(CONTENT_TYPE, "application/json")
            .body(())
            .unwrap()
            .into_parts();
        sign_at(humantime::parse_rfc3339("2030-01-02T03:04:05Z").unwrap(), &secret, "ph", "bedrock", &mut parts, b"{}")
            .unwrap();
        assert_eq!(
            parts.headers[AUTHORIZATION],
            "AWS4-HMAC-SHA256 Credential=ID/20300102/eu-west-1/bedrock/aws4_request, \
             SignedHeaders=content-type;host;x-amz-date;x-amz-security-token, Signature=f8e7b8e501e96a3ee3ade293f7b8f49cb2ff42566ebfad592cee261c77877334"
        );
    }
}
