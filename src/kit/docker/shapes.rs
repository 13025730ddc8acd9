//! Values that Docker's formats write in more than one way.

use serde::de::value::{MapAccessDeserializer, SeqAccessDeserializer};
use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use std::marker::PhantomData;

/// A key that is accepted, and whose value is not read.
pub type Unused = Option<IgnoredAny>;

/// Unlike an untagged enum, this keeps the errors from inside, and their lines.
pub enum Shape<L, M> {
    Word(String),
    List(L),
    Map(M),
}

impl<L: Default, M> Default for Shape<L, M> {
    fn default() -> Self {
        Self::List(L::default())
    }
}

impl<'de, L: Deserialize<'de>, M: Deserialize<'de>> Deserialize<'de> for Shape<L, M> {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Any<L, M>(PhantomData<(L, M)>);
        impl<'de, L: Deserialize<'de>, M: Deserialize<'de>> Visitor<'de> for Any<L, M> {
            type Value = Shape<L, M>;

            fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str("a word, a list or a map")
            }

            fn visit_str<E: Error>(self, word: &str) -> Result<Self::Value, E> {
                Ok(Shape::Word(word.into()))
            }

            fn visit_u64<E: Error>(self, number: u64) -> Result<Self::Value, E> {
                Ok(Shape::Word(number.to_string()))
            }

            fn visit_i64<E: Error>(self, number: i64) -> Result<Self::Value, E> {
                Ok(Shape::Word(number.to_string()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
                L::deserialize(SeqAccessDeserializer::new(list)).map(Shape::List)
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
                M::deserialize(MapAccessDeserializer::new(map)).map(Shape::Map)
            }
        }
        input.deserialize_any(Any(PhantomData))
    }
}

/// For a name that may be a bare number.
pub fn word<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    match Shape::<(), ()>::deserialize(input)? {
        Shape::Word(word) => Ok(Some(word)),
        _ => Err(Error::custom("it must be one word")),
    }
}
