//! Extractors that parse and authorise the parts of a request, and say what is wrong with one.

use crate::auth::Caller;
use crate::problem::{ApiResult, Code, Problem, WithCode};
use crate::server::{Server, missing};
use crate::write_timeout::CLIENT_TIMEOUT;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::request::Parts;
use http_body_util::BodyExt;
use sbx_base::size::Size;
use sbx_sandbox::Sandbox;
use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeOwned, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use std::marker::PhantomData;
use std::str::FromStr;
use std::sync::Arc;

const MAX_JSON: Size = Size::mib(1);
const SEE_SPEC: &str = "the fields in /openapi.json";

pub struct Json<T>(pub T);
pub struct Query<T>(pub T);
/// Proof that the caller has the server's token.
pub struct Owner;
/// The sandbox that the path names, if the caller may see it.
pub struct VisibleSandbox(pub Sandbox);
/// A visible sandbox whose folders and secrets are all within the server's scope.
pub struct InScopeSandbox(pub Sandbox);

/// An integer in a path or a query, which may also be written as 60.0.
#[derive(Default)]
pub struct Integer<T>(pub T);

/// A request body that is read in chunks, with a size limit and a timeout.
pub struct Upload {
    body: Body,
    limit: Size,
    received: u64,
}

/// Accepts only a JSON object, where serde would also accept an array.
struct Object<T>(T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Fields<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Fields<T> {
            type Value = T;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(fields))
            }
        }
        input.deserialize_map(Fields(PhantomData)).map(Self)
    }
}

impl<'de, T: FromStr<Err: std::fmt::Display>> Deserialize<'de> for Integer<T> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input)?;
        text.strip_suffix(".0").unwrap_or(&text).parse().map(Self).map_err(serde::de::Error::custom)
    }
}

pub fn objects<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    Ok(Vec::<Object<T>>::deserialize(input)?.into_iter().map(|Object(item)| item).collect())
}

impl Upload {
    pub fn new(body: Body, limit: Size) -> Self {
        Self { body, limit, received: 0 }
    }

    /// An announced length that is over the limit is refused before any of it is read.
    pub async fn next(&mut self) -> ApiResult<Option<Bytes>> {
        self.check(self.body.size_hint().lower())?;
        let frame = tokio::time::timeout(CLIENT_TIMEOUT, self.body.frame()).await.map_err(|_| {
            Code::TooSlow.because(format!("no more of the body came for {} s", CLIENT_TIMEOUT.as_secs()), "send it all")
        })?;
        let frame = frame.transpose().map_err(|_| Code::Malformed.because("the body broke off", "send it all"))?;
        let data = frame.map(|frame| frame.into_data().unwrap_or_default());
        self.received += data.as_ref().map_or(0, |data| data.len() as u64);
        self.check(0)?;
        Ok(data)
    }

    fn check(&self, more: u64) -> ApiResult<()> {
        if self.received.saturating_add(more) > self.limit.0 {
            let hint = "a file for what is too large for JSON, and a mount for what is too large for that";
            return Err(Code::TooLarge.because(format!("the body is larger than {}", self.limit), hint));
        }
        Ok(())
    }
}

/// To JSON Schema, 60.0 is an integer, and to serde it is not. Returns how many numbers it converted.
fn floats_to_integers(value: &mut Value) -> usize {
    match value {
        Value::Array(items) => items.iter_mut().map(floats_to_integers).sum(),
        Value::Object(fields) => fields.values_mut().map(floats_to_integers).sum(),
        _ => match value.as_f64() {
            Some(number) if value.is_f64() && number.fract() == 0.0 => {
                *value = (number as i64).into();
                1
            }
            _ => 0,
        },
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> ApiResult<T> {
    let bytes = bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes);
    // First for the syntax alone, so that a wrong field cannot hide that the rest is no JSON.
    if let Err(error) = serde_json::from_slice::<serde::de::IgnoredAny>(bytes) {
        return Err(
            Code::Malformed.because(format!("the body is not JSON: {error}"), "one object in UTF-8, if only {}")
        );
    }
    let parsed = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(bytes)).or_else(|error| {
        let mut value = serde_json::from_slice(bytes).unwrap_or_default();
        if floats_to_integers(&mut value) > 0 { serde_path_to_error::deserialize(value) } else { Err(error) }
    });
    parsed.map(|Object(value)| value).map_err(|error| Code::Invalid.because(error, SEE_SPEC))
}

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for Json<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        let mut upload = Upload::new(request.into_body(), MAX_JSON);
        let mut bytes = Vec::new();
        while let Some(data) = upload.next().await? {
            bytes.extend(data);
        }
        parse(&bytes).map(Self)
    }
}

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let parsed = axum::extract::Query::try_from_uri(&parts.uri);
        parsed.map(|query| Self(query.0)).map_err(|error| Code::Malformed.because(error.body_text(), SEE_SPEC))
    }
}

impl<S: Sync> FromRequestParts<S> for Owner {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        if parts.extensions.get() != Some(&Caller::Owner) {
            return Err(Code::Forbidden.because("a sandbox's own token cannot do this", "the server's token"));
        }
        Ok(Self)
    }
}

impl FromRequestParts<Arc<Server>> for VisibleSandbox {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> ApiResult<Self> {
        let path = Path::<Vec<String>>::from_request_parts(parts, server).await;
        let typed = path.ok().and_then(|Path(parts)| parts.into_iter().next()).unwrap_or_default();
        let name =
            typed.parse().ok().filter(|name| parts.extensions.get::<Caller>().is_some_and(|it| it.may_see(name)));
        name.and_then(|name| server.find(&name)).map(Self).ok_or_else(|| missing(&typed))
    }
}

impl FromRequestParts<Arc<Server>> for InScopeSandbox {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, server: &Arc<Server>) -> ApiResult<Self> {
        let VisibleSandbox(sandbox) = VisibleSandbox::from_request_parts(parts, server).await?;
        let spec = sandbox.spec().with_code(if sandbox.folder.exists() { Code::Failed } else { Code::NotFound })?;
        server.settings.scope.covers(&spec).with_code(Code::Forbidden)?;
        Ok(Self(sandbox))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Nest {
        #[serde(default, deserialize_with = "objects")]
        inner: Vec<Nest>,
        count: Option<u8>,
    }

    #[test]
    fn a_byte_order_mark_and_whitespace_are_ignored() {
        assert_eq!(parse::<Nest>("\u{feff} {\"inner\": [{}]}\r\n".as_bytes()).unwrap().inner.len(), 1);
    }

    #[test]
    fn a_float_without_a_fraction_is_an_integer() {
        assert_eq!(parse::<Nest>(br#"{"inner": [{"count": 6e1}]}"#).unwrap().inner[0].count, Some(60));
    }

    #[test]
    fn an_invalid_body_is_told_from_a_malformed_one_and_the_cause_is_named() {
        for (body, code, cause) in [
            ("{\"count\": 1.5}", Code::Invalid, "count"),
            ("{\"count\": 1, \"count\": 2}", Code::Invalid, "duplicate"),
            ("", Code::Malformed, "not JSON"),
            ("{\"typo\": 1} x", Code::Malformed, "trailing"),
            ("[]", Code::Invalid, "an object"),
            ("{\"inner\": [[]]}", Code::Invalid, "inner[0]"),
            ("{\"inner\": [{\"typo\": 1}]}", Code::Invalid, "unknown field `typo`"),
            (&format!("{}{}", "{\"inner\":[".repeat(9999), "]}".repeat(9999)), Code::Invalid, "inner"),
        ] {
            let problem = parse::<Nest>(body.as_bytes()).unwrap_err();
            assert!(problem.code == code && problem.message.contains(cause), "{problem:?}");
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(512))]
        #[test]
        fn no_body_is_the_servers_fault(body in r#"(\{|\}|\[|\]|"inner"|:|,|1e999|null|"\\ud800"|é){0,12}"#) {
            prop_assert!(parse::<Nest>(body.as_bytes()).err().is_none_or(|it| it.code.status().is_client_error()));
        }
    }
}
