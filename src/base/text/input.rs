//! Reads files as people save them, and says where a mistake is.

use super::near_miss;
use crate::error::hinted;
use anyhow::{Context, Result};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};
use std::io::{ErrorKind, Read};
use std::path::Path;

const MAX_FILE: u64 = 16 << 20;

/// For a file that was not found. If a link on the way to it leads nowhere, it may well exist, and say more than the defaults.
pub fn ensure_absent(path: &Path) -> Result<()> {
    match path.ancestors().find(|step| step.symlink_metadata().is_ok()) {
        Some(link)
            if let Ok(target) = link.read_link().map(|target| target.display().to_string())
                && !link.exists() =>
        {
            Err(hinted(
                format!("{} is a link to {target}, which does not exist", link.display()),
                "mend the link, or remove it",
            ))
        }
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

pub fn decode(bytes: Vec<u8>, origin: impl std::fmt::Display) -> Result<String> {
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| hinted(format!("{origin} is not UTF-8 text"), "save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// A parser's `message` about a `line` of `text`, with the key that it is about, and the one that may have been meant.
pub fn mistake(origin: impl std::fmt::Display, text: &str, line: usize, message: &str) -> anyhow::Error {
    let (at, usual) = (format!("{origin}, line {line}"), format!("correct that line of {origin}"));
    if let Some((what, rest)) = message.strip_prefix("unknown ").and_then(|rest| rest.split_once(" `"))
        && let Some((typed, expected)) = rest.split_once('`')
    {
        let expected =
            expected.trim_start_matches([',', ' ']).trim_start_matches("expected ").trim_start_matches("one of ");
        let known = Vec::from_iter(expected.split([',', ' ', '`']).filter(|word| !matches!(*word, "" | "or")));
        let hint = match near_miss(typed, known.clone()) {
            Some(meant) => format!("`{meant}`"),
            None if expected.contains('`') || expected.contains(',') => format!("one of {}", known.join(", ")),
            None => usual,
        };
        return hinted(
            format!("{at}: unknown {} `{typed}`", what.replace("field", "key").replace("variant", "value")),
            hint,
        );
    }
    let is_key = |key: &&str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let key_of = |line: &str| {
        let (key, _) = line.trim_start_matches([' ', '\t', '-']).split_once(['=', ':'])?;
        Some(key.trim()).filter(is_key).map(|key| format!("{key}: "))
    };
    let key = Vec::from_iter(text.lines().take(line))
        .into_iter()
        .rev()
        .take_while(|line| !line.starts_with('['))
        .find_map(key_of);
    hinted(format!("{at}: {}{message}", key.unwrap_or_default()), usual)
}

/// Parses TOML. An error names `origin` and the line.
pub fn parse_toml<T: DeserializeOwned>(text: &str, origin: impl std::fmt::Display) -> Result<T> {
    // Or a string of several lines would keep them.
    let text = text.replace("\r\n", "\n");
    toml::from_str(&text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        mistake(origin, &text, before.matches('\n').count() + 1, error.message())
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

    #[test]
    fn a_toml_error_names_its_line() {
        let error = parse_toml::<toml::Table>("a = 1\r\n\r\nb = \n", "f.toml").unwrap_err();
        assert!(crate::error::causes(&error).starts_with("f.toml, line 3:"));
    }
}
