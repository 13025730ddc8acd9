//! Reads files as people save them, and says where a mistake is.

use super::{Mistake, decode};
use crate::error::hinted;
use anyhow::{Context, Result};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use std::io::{ErrorKind, Read};
use std::path::Path;

const MAX_FILE: u64 = 16 << 20;

/// For a file that was not found. If a link on the way to it leads nowhere, it may well exist, and say more than the defaults.
pub fn ensure_absent(path: &Path) -> Result<()> {
    // Of the first step that exists, `readlink` gives a target, or says that it is no link.
    let is_there = |target: &std::io::Result<_>| !matches!(target, Err(error) if error.kind() == ErrorKind::NotFound);
    match path.ancestors().map(|step| (step, step.read_link())).find(|(_, target)| is_there(target)) {
        Some((link, Ok(target))) if !link.exists() => Err(hinted(
            format!("{} is a link to {}, which does not exist", link.display(), target.display()),
            "fix the link, or remove it",
        )),
        _ => Ok(()),
    }
}

/// Reads a file that a person wrote, without its byte-order mark. `None` if it does not exist.
pub fn read(path: &Path) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    match std::fs::File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => return ensure_absent(path).map(|()| None),
        other => other.with_context(|| format!("cannot read {}", path.display()))?,
    };
    if bytes.len() as u64 > MAX_FILE {
        return Err(hinted(format!("{} is larger than 16 MiB", path.display()), "check that it is the right file"));
    }
    decode(bytes, path.display()).map(Some)
}

/// Parses TOML. An error names `origin` and the line.
pub fn parse_toml<T: DeserializeOwned>(text: &str, origin: impl std::fmt::Display) -> Result<T> {
    // Or a string of several lines would keep them.
    let text = text.replace("\r\n", "\n");
    let line_of = |error: &toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        before.matches('\n').count() + 1
    };
    let parser = toml::Deserializer::parse(&text)
        .map_err(|error| Mistake::invalid(error.message()).at(&origin, line_of(&error)))?;
    serde_path_to_error::deserialize(parser).map_err(|error| {
        // Without the document, only the hint for an unknown value is lost.
        let document = toml::from_str(&text).unwrap_or_default();
        Mistake::explain::<T>(&document, error.path(), error.inner().message()).at(&origin, line_of(error.inner()))
    })
}

/// Reads a setting that is one of some words, in any letter case.
pub fn word<'de, D: Deserializer<'de>, T: clap::ValueEnum>(input: D) -> Result<Option<T>, D::Error> {
    let known = T::value_variants().iter().filter_map(T::to_possible_value).map(|value| value.get_name().to_owned());
    T::from_str(String::deserialize(input)?.trim(), true)
        .map(Some)
        .map_err(|_| Error::custom(format!("it must be one of {}", Vec::from_iter(known).join(", "))))
}

/// Reads a list whose items may themselves be comma lists, as a flag's may.
pub fn items<'de, D: Deserializer<'de>, T: std::str::FromStr<Err = anyhow::Error>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    let lists = Vec::<String>::deserialize(input)?;
    let parse = |item: &str| item.parse().map_err(|error| Error::custom(crate::error::with_hint(&error)));
    lists.iter().flat_map(|list| list.split(',')).map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::with_hint;

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    #[expect(dead_code, reason = "only its errors are looked at")]
    struct Settings {
        #[serde(default)]
        steps: Vec<Settings>,
        speed: Option<Speed>,
        count: Option<u8>,
    }

    #[derive(Debug, Deserialize)]
    #[serde(rename_all = "lowercase")]
    enum Speed {
        Slow,
        Quick,
    }

    fn error(text: &str) -> String {
        with_hint(&parse_toml::<Settings>(text, "f").unwrap_err())
    }

    #[test]
    fn an_unknown_key_gets_its_near_miss_at_any_depth() {
        assert_eq!(error("[[steps]]\n[[steps]]\nsped = 1"), "f, line 3: unknown key `sped` (try: `speed`)");
    }

    #[test]
    fn an_unknown_key_with_no_near_miss_gets_the_list() {
        assert_eq!(error("x = 1"), "f, line 1: unknown key `x` (try: one of steps, speed, count)");
    }

    #[test]
    fn an_unknown_value_gets_its_near_miss() {
        assert_eq!(error("\nspeed = 'quik'"), "f, line 2: unknown value `quik` (try: `quick`)");
    }

    #[test]
    fn a_wrong_value_names_its_key() {
        assert!(error("steps = [\n{ count = 300 }]").starts_with("f, line 2: count: "));
    }

    #[test]
    fn a_toml_error_names_its_line() {
        let error = parse_toml::<toml::Table>("a = 1\r\n\r\nb = \n", "f.toml").unwrap_err();
        assert!(crate::error::causes(&error).starts_with("f.toml, line 3:"));
    }
}
