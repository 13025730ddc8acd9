//! Looks for fields in JSON without building it, so that size costs no memory and a repeated key is seen twice.

use anyhow::ensure;
use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use std::fmt;
use std::str::FromStr;

/// Keys joined by dots, where `**` is any number of them and lists do not count. `=TEXT` after
/// them asks for a value that starts so, and `!=TEXT` for one that does not.
#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    keys: Vec<String>,
    start: Option<(bool, String)>,
}

impl FromStr for Field {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (keys, start) = match text.split_once('=') {
            Some((keys, start)) => (keys.trim_end_matches('!'), Some((!keys.ends_with('!'), start.into()))),
            None => (text, None),
        };
        ensure!(keys.split('.').all(|key| !key.is_empty()), "`{text}` is not a field");
        Ok(Self { keys: keys.split('.').map(Into::into).collect(), start })
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.keys.join("."))?;
        self.start.iter().try_for_each(|(wanted, start)| write!(f, "{}={start}", if *wanted { "" } else { "!" }))
    }
}

crate::text::serde_as_text!(Field);

/// The fields that could still match here, each with the keys that it has left.
#[derive(Clone, Copy)]
struct Search<'a>(&'a [(&'a Field, &'a [String])]);

impl<'a> Search<'a> {
    fn below(self, key: &str) -> Vec<(&'a Field, &'a [String])> {
        let mut next = Vec::new();
        for &(field, keys) in self.0 {
            let skipped = keys.iter().take_while(|key| *key == "**").count();
            next.extend((skipped > 0).then_some((field, keys)));
            next.extend(
                keys.get(skipped)
                    .filter(|wanted| wanted.eq_ignore_ascii_case(key))
                    .map(|_| (field, &keys[skipped + 1..])),
            );
        }
        next
    }

    /// Ends the search with an error if a field is found. `text` is absent for a value that is no string.
    fn value<E: Error>(self, text: Option<&str>) -> Result<(), E> {
        let fits = |field: &Field| match (&field.start, text) {
            (None, _) => true,
            (Some((wanted, start)), Some(text)) => {
                text.trim_start().get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start)) == *wanted
            }
            (Some(_), None) => false,
        };
        if self.0.iter().any(|(field, keys)| keys.is_empty() && fits(field)) { Err(E::custom("found")) } else { Ok(()) }
    }
}

impl<'de> DeserializeSeed<'de> for Search<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Search<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E: Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<(), E> {
        self.value(None)
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<(), E> {
        self.value(None)
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<(), E> {
        self.value(None)
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<(), E> {
        self.value(None)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<(), E> {
        self.value(Some(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        while items.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        self.value(None)?;
        while let Some(key) = entries.next_key::<String>()? {
            entries.next_value_seed(Search(&self.below(&key)))?;
        }
        Ok(())
    }
}

/// True also if it is not JSON.
pub fn may_have(json: &[u8], fields: &[Field]) -> bool {
    let (mut input, all) = (
        serde_json::Deserializer::from_slice(json),
        Vec::from_iter(fields.iter().map(|field| (field, &field.keys[..]))),
    );
    Search(&all).deserialize(&mut input).and_then(|()| input.end()).is_err()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_however_it_is_written_and_text_about_it_is_not() {
        let fields = ["servers", "tools.type=web_", "input.**.image!=data:"].map(|text| text.parse().unwrap());
        for json in [
            r#"{"servers":[{}]}"#,
            r#"{"s\u0065rvers":"a"}"#,
            r#"{"tools":[{"type":"a"},{"type":"web_fetch_1"}],"tools":[]}"#,
            r#"{"input":[{"a":{"b":[{"image":"https://a.test"}]}}]}"#,
            r#"{"input":{"image":""}}"#,
            r#"{} {"servers":1}"#,
            "\u{feff}{}",
            &"[".repeat(100_000),
        ] {
            assert!(may_have(json.as_bytes(), &fields), "{json:.80}");
        }
        let harmless = r#"{"servers":[],"a":{"servers":1},"tools":[{"name":"web_","schema":{"type":"web_"}}],"input":[{"image":"data:x"},"image"]}"#;
        assert!(!may_have(harmless.as_bytes(), &fields));
    }
}
