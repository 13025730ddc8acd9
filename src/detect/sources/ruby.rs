//! The `ruby` line of a `Gemfile`. The file is a program, so only literal versions are read.

use super::Source;
use crate::VersionReq;
use crate::claim::Strength;
use crate::formats::{content_lines, string_literal};
use anyhow::Result;

pub fn gemfile(source: &mut Source<'_>) -> Result<()> {
    let text = source.text()?;
    let mut calls = content_lines(&text).filter_map(|line| line.strip_prefix("ruby")?.strip_prefix([' ', '\t', '(']));
    let Some(arguments) = calls.next() else { return Ok(()) };
    // `ruby file: ".ruby-version"` has none, and that file is read anyway.
    let ranges: Vec<_> = arguments.split(',').map_while(|argument| string_literal(argument.trim())).collect();
    if !ranges.is_empty() {
        source.claim_parsed("ruby", Strength::Range, VersionReq::parse_padded(&ranges.join(",")));
    }
    Ok(())
}
