//! Reads dotenv files.

use crate::error::hinted;
use anyhow::{Context, Result};
use std::ops::Range;

#[derive(Debug)]
pub struct Assignment {
    pub name: String,
    /// The value without its quotes and escapes, and as it was written. A bare name has none.
    pub value: Option<(String, String)>,
    /// Which of the file's [`lines`] it takes up.
    pub lines: Range<usize>,
}

/// The text is not repeated in the error: it may be a secret on the wrong line.
pub fn check_name(name: &str) -> Result<String> {
    let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c));
    if is_plain && name.starts_with(|c: char| !c.is_ascii_digit()) {
        return Ok(name.into());
    }
    Err(hinted(
        "it does not start with an environment variable's name",
        "NAME=VALUE, with letters, digits and underscores in the name",
    ))
}

/// Splits at LF, CR LF or CR.
pub fn lines(text: &str) -> Vec<&str> {
    text.split("\r\n").flat_map(|part| part.split(['\n', '\r'])).collect()
}

pub fn parse(text: &str) -> Result<Vec<Assignment>> {
    let all = lines(text);
    let mut rest = all.iter().copied();
    let mut assignments = Vec::new();
    while let Some(line) = rest.next() {
        let line = line.trim_start();
        let number = all.len() - rest.len();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line = line.strip_prefix("export").filter(|rest| rest.starts_with([' ', '\t'])).unwrap_or(line);
        let (name, value) = line.split_once('=').map_or((line, None), |(name, value)| (name, Some(value)));
        let value = value.map(|value| parse_value(value, rest.by_ref())).transpose();
        let lines = number - 1..all.len() - rest.len();
        let assignment = check_name(name.trim()).and_then(|name| Ok(Assignment { name, value: value?, lines }));
        assignments.push(assignment.with_context(|| format!("line {number}"))?);
    }
    Ok(assignments)
}

/// Nothing is expanded. A quoted value may go on over the `following` lines.
fn parse_value<'a>(raw: &'a str, mut following: impl Iterator<Item = &'a str>) -> Result<(String, String)> {
    let Some(quote) = raw.trim_start().chars().next().filter(|first| "\"'".contains(*first)) else {
        let value = raw.split(" #").flat_map(|part| part.split("\t#")).next().unwrap_or_default().trim();
        return Ok((value.into(), value.into()));
    };
    let mut value = String::new();
    let mut rest = raw.trim_start()[1..].chars();
    let mut written = raw.trim_start().to_owned();
    loop {
        match rest.next() {
            Some('\\') if quote == '"' && rest.as_str().starts_with(['"', '\\', '$', '`']) => value.extend(rest.next()),
            Some(c) if c == quote => break,
            Some(c) => value.push(c),
            None => {
                rest = following.next().ok_or_else(|| hinted("a quote is never closed", "close it"))?.chars();
                value.push('\n');
                written = format!("{written}\n{}", rest.as_str());
            }
        }
    }
    match rest.as_str().trim_start().chars().next() {
        None | Some('#') => Ok((value, written[..written.len() - rest.as_str().len()].into())),
        Some(_) => {
            Err(hinted("there is text after the closing quote", "put the whole value inside one pair of quotes"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn meant(text: &str) -> Vec<(String, Option<String>)> {
        parse(text).unwrap().into_iter().map(|one| (one.name, one.value.map(|(value, _)| value))).collect()
    }

    #[test]
    fn a_value_is_also_kept_as_it_was_written() {
        let written = parse("A= '$5' # c\r\nB=\"a\\n\r\nb\" ").unwrap().into_iter().map(|one| one.value.unwrap().1);
        assert_eq!(Vec::from_iter(written), ["'$5'", "\"a\\n\nb\""]);
    }

    #[test]
    fn files_as_people_write_them() {
        let text = "# note\r\n\r\n  export A = one two  # why\r\nB='x # y' \r\nC=\"l1\r\n\\\"l2\\\"\"\r\nD=a#b=c\r\nE=\r\nF \r\n";
        let expected = [
            ("A", Some("one two")),
            ("B", Some("x # y")),
            ("C", Some("l1\n\"l2\"")),
            ("D", Some("a#b=c")),
            ("E", Some("")),
            ("F", None),
        ];
        assert_eq!(meant(text), expected.map(|(name, value)| (name.to_owned(), value.map(Into::into))));
    }

    #[test]
    fn tabs_are_spaces_and_a_dollar_can_be_escaped() {
        let values = meant("export\tA=1\t# c\nB=\"a\\$b\"").into_iter().filter_map(|(_, value)| value);
        assert_eq!(Vec::from_iter(values), ["1", "a$b"]);
    }

    #[test]
    fn a_mistake_names_its_line_but_not_its_text() {
        for mistake in ["sk-hush", "A='hush", "A='hush' more", "=hush"] {
            let message = crate::error::causes(&parse(&format!("OK=1\n{mistake}\n")).unwrap_err());
            assert!(message.starts_with("line 2") && !message.contains("hush"), "{message}");
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(512))]
        #[test]
        fn any_quoted_value_comes_back(value in "[a é=#'\"\\\\\n]{0,12}", noise in "[a=é'\"\\\\ #\r\n]{0,12}") {
            let text = format!("A=\"{}\"\n", value.replace('\\', "\\\\").replace('"', "\\\""));
            prop_assert_eq!(meant(&text), [("A".to_owned(), Some(value))]);
            // Whatever it makes of noise, it must not panic.
            let _ = parse(&noise);
        }
    }
}
