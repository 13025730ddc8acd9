//! Adapts sbx's own parsers to clap.

use sbx_base::error::Report;
use std::str::FromStr;

/// Parses an argument, and keeps the error's hint.
pub fn parse<T: FromStr<Err = anyhow::Error>>(text: &str) -> Result<T, String> {
    text.parse().map_err(|error| {
        let Report { message, hint } = Report::from(&error);
        sbx_base::text::printable(&format!(
            "{message}{}",
            hint.map(|hint| format!("\n  try: {hint}")).unwrap_or_default()
        ))
    })
}
