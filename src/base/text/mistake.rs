//! Says what is wrong in a settings file, at which key, and what may have been meant.
//!
//! Parsers turn serde's "unknown field" into text. To get the known names as data, the one path that failed is
//! deserialized again, with an error type that keeps them.

use super::near_miss;
use crate::error::hinted;
use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::Value;
use serde_path_to_error::{Path, Segment};
use std::fmt::{self, Display};
use std::iter::once;

#[derive(Debug)]
pub enum Mistake {
    /// A name that is none of the `known` ones. `what` says what it names, such as "key".
    Unknown { what: &'static str, typed: String, known: Vec<String> },
    /// Anything else, in the parser's words.
    Invalid { key: Option<String>, message: String },
}

impl Mistake {
    pub fn unknown(what: &'static str, typed: &str, known: impl IntoIterator<Item = impl ToString>) -> Self {
        Self::Unknown { what, typed: typed.into(), known: known.into_iter().map(|name| name.to_string()).collect() }
    }

    /// A mistake at no key, such as one of syntax.
    pub fn invalid(message: impl Display) -> Self {
        Self::Invalid { key: None, message: message.to_string() }
    }

    /// Why `document` is not a `T`, after a parser failed at `path` with `message`.
    pub fn explain<T: DeserializeOwned>(document: &Value, path: &Path, message: impl Display) -> Self {
        let path = Vec::from_iter(path.iter().cloned());
        if let Err(unknown @ Self::Unknown { .. }) = T::deserialize(Replay { path: &path, value: document }) {
            return unknown;
        }
        let key = path.iter().rev().find_map(|segment| match segment {
            Segment::Map { key } => Some(key.clone()),
            _ => None,
        });
        Self::Invalid { key, message: message.to_string() }
    }

    /// A word that is on the faulty line, for a parser that does not know the line.
    pub fn word(&self) -> Option<&str> {
        match self {
            Self::Unknown { typed, .. } => Some(typed),
            Self::Invalid { key, .. } => key.as_deref(),
        }
    }

    /// The error for this mistake on a `line` of the file `origin`.
    pub fn at(self, origin: impl Display, line: usize) -> anyhow::Error {
        let hint = match &self {
            Self::Unknown { typed, known, .. } if !known.is_empty() => {
                match near_miss(typed, known.iter().map(String::as_str)) {
                    Some(meant) => format!("`{meant}`"),
                    None => format!("one of {}", known.join(", ")),
                }
            }
            _ => format!("correct that line of {origin}"),
        };
        hinted(format!("{origin}, line {line}: {self}"), hint)
    }
}

impl Display for Mistake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown { what, typed, .. } => write!(f, "unknown {what} `{typed}`"),
            Self::Invalid { key: Some(key), message } => write!(f, "{}: {message}", key.escape_debug()),
            Self::Invalid { key: None, message } => f.write_str(message),
        }
    }
}

impl std::error::Error for Mistake {}

impl de::Error for Mistake {
    fn custom<T: Display>(message: T) -> Self {
        Self::invalid(message)
    }

    fn unknown_field(field: &str, expected: &'static [&'static str]) -> Self {
        Self::unknown("key", field, expected)
    }

    fn unknown_variant(variant: &str, expected: &'static [&'static str]) -> Self {
        Self::unknown("value", variant, expected)
    }
}

/// Deserializes `value` as if it held nothing but what lies on `path`.
#[derive(Clone, Copy)]
struct Replay<'a> {
    path: &'a [Segment],
    value: &'a Value,
}

impl<'de> Deserializer<'de> for Replay<'_> {
    type Error = Mistake;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        match self.path {
            [Segment::Map { key }, path @ ..] => {
                visitor.visit_map(MapDeserializer::new(once((key.as_str(), Self { path, value: &self.value[key] }))))
            }
            [Segment::Seq { index }, path @ ..] => {
                visitor.visit_seq(SeqDeserializer::new(once(Self { path, value: &self.value[index] })))
            }
            [] if let Value::String(text) = self.value => visitor.visit_str(text),
            _ => Err(Mistake::invalid("no name is unknown")),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Mistake> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Mistake> {
        match self.value {
            Value::String(variant) => visitor.visit_enum(variant.as_str().into_deserializer()),
            _ => self.deserialize_any(visitor),
        }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct map struct identifier ignored_any
    }
}

impl<'de> IntoDeserializer<'de, Mistake> for Replay<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
