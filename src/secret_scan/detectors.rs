//! Finds credentials in text by their shapes.

use crate::LISTS;
use regex::bytes::{Regex, RegexBuilder};
use std::ops::Range;
use std::sync::LazyLock;

pub const REDACTED: &str = "[redacted]";

fn any_of<'a>(patterns: impl Iterator<Item = &'a String>) -> Regex {
    let joined = Vec::from_iter(patterns.map(String::as_str)).join("|");
    RegexBuilder::new(&joined).multi_line(true).crlf(true).unicode(false).build().expect("it is tested")
}

static ANY: LazyLock<Regex> = LazyLock::new(|| any_of(LISTS.shapes()));
static TOKEN: LazyLock<Regex> = LazyLock::new(|| any_of(LISTS.all_tokens()));
static URL_LOGIN: LazyLock<regex::Regex> =
    LazyLock::new(|| regex::Regex::new(r"://[^/\x00-\x20:@]*:[^/\x00-\x20@]+@").expect("it is tested"));

/// The shape of the tokens that an agent gets by logging in to `service`.
pub fn of_login(service: &str) -> Option<Regex> {
    LISTS.logins.get(service).map(|shape| any_of([shape].into_iter()))
}

pub fn has_token(content: &[u8]) -> bool {
    TOKEN.is_match(content)
}

pub(crate) fn tokens(content: &[u8]) -> impl Iterator<Item = Range<usize>> {
    TOKEN.find_iter(content).map(|found| found.range())
}

/// Tokens, and the lines that give a credential away.
pub(crate) fn all(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    ANY.find_iter(content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content)).map(|found| found.as_bytes())
}

pub fn is_in(content: &[u8]) -> bool {
    all(content).next().is_some()
}

/// Without its tokens, private keys and logins in URLs.
pub fn redact(mut text: String) -> String {
    // None is shorter, and most text never makes the patterns worth compiling.
    if text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-+/".contains(c)).any(|word| word.len() >= 20) {
        text = String::from_utf8_lossy(&TOKEN.replace_all(text.as_bytes(), REDACTED.as_bytes())).into();
    }
    if text.contains("://") && text.contains('@') {
        URL_LOGIN.replace_all(&text, format!("://{REDACTED}@")).into()
    } else {
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_services_login_is_known_as_its_own_and_in_any_file() {
        use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
        let web_token = |padding: usize| {
            let claims = format!(r#"{{"a":"{}","https://api.openai.com/auth":{{}}}}"#, "b".repeat(padding));
            ("openai", format!("eyJhbGciOiJSUzI1NiJ9.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims)))
        };
        let long = "a1".repeat(30);
        let others = [("anthropic", "sk-ant-oat01-"), ("google", "ya29."), ("copilot", "gho_"), ("kiro", "aoaAAAAA")];
        for (service, token) in
            (0..3).map(web_token).chain(others.map(|(name, start)| (name, format!("{start}{long}"))))
        {
            let known = LISTS.logins.keys().filter(|name| of_login(name).unwrap().is_match(token.as_bytes()));
            assert_eq!(Vec::from_iter(known), [service]);
            assert!(is_in(token.as_bytes()));
        }
    }

    #[test]
    fn a_key_is_known_in_any_file_and_its_variable_is_not() {
        let key = format!("export T=ghp_{}\r\n", "a".repeat(36));
        assert!(is_in(key.as_bytes()) && is_in("\u{feff}https://me:pw@a.test\r\n".as_bytes()));
        assert!(!is_in(b"export T=$GH_TOKEN\n//a.test/:_authToken=${T}\n//b.test/:_authToken=\"${T}\"\n"));
    }
}
