//! Parsers for the formats that settings come in, each with a limit on nesting and an error of one line.

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

const MAX_XML_DEPTH: usize = 64;

/// With or without comments. The parser refuses more than 512 levels.
pub fn json(text: &str) -> Result<Value> {
    let value: Value = jsonc_parser::parse_to_serde_value(text, &Default::default())?;
    ensure!(value.is_object(), "it is not a JSON object");
    Ok(value)
}

/// The parser refuses more than 80 levels.
pub fn toml(text: &str) -> Result<Value> {
    toml::from_str(text).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        anyhow!("{} on line {}", error.message().trim(), before.matches('\n').count() + 1)
    })
}

/// The parser refuses more than 64 levels, and aliases that expand without bound.
pub fn yaml(text: &str) -> Result<Value> {
    serde_saphyr::from_str(text).map_err(|error| {
        let message = error.without_snippet().to_string();
        anyhow!("{}", message.lines().next().unwrap_or_default())
    })
}

/// The parser refuses a DTD, and so entities.
pub fn xml(text: &str) -> Result<roxmltree::Document<'_>> {
    ensure!(xml_depth(text) <= MAX_XML_DEPTH, "it is nested more than {MAX_XML_DEPTH} deep");
    Ok(roxmltree::Document::parse(text.trim_start())?)
}

/// How deep the elements go, since the XML parser may recurse for each.
fn xml_depth(mut text: &str) -> usize {
    let (mut depth, mut deepest) = (0_usize, 0);
    while let Some((_, tag)) = text.split_once('<') {
        let opaque = [("!--", "-->"), ("![CDATA[", "]]>"), ("?", "?>")];
        if let Some((start, end)) = opaque.into_iter().find(|(start, _)| tag.starts_with(start)) {
            text = tag[start.len()..].split_once(end).map_or("", |(_, rest)| rest);
            continue;
        }
        let mut quote = None;
        let end = tag.find(|c| {
            if quote.is_none() && (c == '"' || c == '\'') {
                quote = Some(c);
            } else if quote == Some(c) {
                quote = None;
            }
            quote.is_none() && c == '>'
        });
        let (tag, rest) = tag.split_at(end.unwrap_or(tag.len()));
        if tag.starts_with('/') {
            depth = depth.saturating_sub(1);
        } else if !tag.ends_with('/') {
            depth += 1;
        }
        deepest = deepest.max(depth);
        text = rest;
    }
    deepest
}

/// A string, or a number or boolean that was written without quotes.
pub fn scalar(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// The items of a list, or the one value that stands in its place.
pub fn one_or_many(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        _ => std::slice::from_ref(value),
    }
}

/// The entries of an object. Anything else has none.
pub fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// The lines that say something, without `#` comments and outer spaces.
pub fn content_lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().map(|line| line.split('#').next().unwrap_or_default().trim()).filter(|line| !line.is_empty())
}

/// What is in the quotes, single or double, that `text` starts with.
pub fn string_literal(text: &str) -> Option<&str> {
    let quote = text.chars().next().filter(|c| matches!(c, '"' | '\''))?;
    text[1..].split_once(quote).map(|(inside, _)| inside)
}
