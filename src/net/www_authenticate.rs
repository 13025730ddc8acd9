//! What a server says about how to log in to it.

/// One of the `name="value"` pairs of a `WWW-Authenticate` header.
pub fn parameter(challenge: &str, name: &str) -> Option<String> {
    let pair = regex::Regex::new(r#"(\w+)\s*=\s*(?:"([^"]*)"|([^\s,]*))"#).ok()?;
    let found = pair.captures_iter(challenge).find(|pair| pair[1].eq_ignore_ascii_case(name))?;
    Some(found.get(2).or(found.get(3))?.as_str().into())
}
