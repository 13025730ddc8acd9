//! Replaces the secrets in a settings file with placeholders, and puts them back.
//!
//! It goes by what JSON, TOML, YAML, XML, properties and shell have in common, so that the rest stays byte for byte.

use crate::{detectors, variable};
use regex::bytes::{Captures, Regex, RegexBuilder};
use std::ops::Range;
use std::sync::LazyLock;

const PLACEHOLDER: &str = "sbx-hidden-";
/// Each has a `value`, which is secret if there is no `name` or that says so.
const FORMS: [&str; 8] = [
    r#"(?<name>[\w.-]+)["']?[ \t]*[:=][ \t]*"(?<value>([^"\\\r\n]|\\.)+)""#,
    r#"(?<name>[\w.-]+)["']?[ \t]*[:=][ \t]*'(?<value>[^'\r\n]+)'"#,
    r#"^[ \t]*(export )?(?<name>[\w./:@-]+?)[ \t]*(=|: )[ \t]*(?<value>[^\s"'{\[][^\r\n]*?)[ \t]*$"#,
    r#"["'\s?&;]-{0,2}(?<name>[\w.-]+)=(?<value>[^\s"'&;]+)"#,
    r#""--(?<name>[\w-]+)",\s*"(?<value>[^"-][^"\r\n]*)""#,
    r#"(key|name)="(?<name>[^"]+)"\s+value="(?<value>[^"]+)""#,
    r#"://[^/\s:@"]*:(?<value>[^/\s@"]+)@"#,
    r#"\b(Bearer|Basic) (?<value>[\w.~+/=-]{8,})"#,
];

fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).multi_line(true).crlf(true).unicode(false).build().expect("it is tested")
}

static PATTERNS: LazyLock<[Regex; 8]> = LazyLock::new(|| FORMS.map(compile));
static PLACEHOLDERS: LazyLock<Regex> = LazyLock::new(|| compile(&format!(r"{PLACEHOLDER}(\d+)")));

fn secret_value(found: Captures<'_>) -> Option<Range<usize>> {
    let value = found.name("value")?;
    let text = String::from_utf8_lossy(value.as_bytes());
    let is_reference =
        text.starts_with(['$', '%']) || ["${", "{{", "{env:", "<%"].iter().any(|mark| text.contains(mark));
    let is_named_so =
        found.name("name").is_none_or(|name| variable::names_secret(&String::from_utf8_lossy(name.as_bytes())));
    let is_secret = is_named_so && !is_reference && !text.contains(PLACEHOLDER) && !variable::is_plain_value(&text);
    is_secret.then(|| value.range())
}

/// In order, and apart from each other.
fn places(content: &[u8]) -> Vec<Range<usize>> {
    let values = PATTERNS.iter().flat_map(|pattern| pattern.captures_iter(content)).filter_map(secret_value);
    let mut found = Vec::from_iter(values.chain(detectors::tokens(content)));
    found.sort_by_key(|place| place.start);
    let mut places = Vec::<Range<usize>>::new();
    for place in found {
        match places.last_mut() {
            Some(last) if place.start <= last.end => last.end = last.end.max(place.end),
            _ => places.push(place),
        }
    }
    places
}

pub(crate) fn secrets(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    places(content).into_iter().map(|place| &content[place])
}

pub fn redact(content: &[u8]) -> Vec<u8> {
    let mut redacted = Vec::new();
    let mut done = 0;
    for (index, place) in places(content).into_iter().enumerate() {
        redacted.extend(&content[done..place.start]);
        redacted.extend(format!("{PLACEHOLDER}{}", index + 1).bytes());
        done = place.end;
    }
    redacted.extend(&content[done..]);
    redacted
}

/// `edited`, with the secrets of `original`. `None` if one would then stand where it is no longer taken for a secret.
pub fn restore(original: &[u8], edited: &[u8]) -> Option<Vec<u8>> {
    let known = Vec::from_iter(secrets(original));
    let mut restored = Vec::new();
    let mut filled = Vec::new();
    let mut done = 0;
    for found in PLACEHOLDERS.captures_iter(edited) {
        let number = String::from_utf8_lossy(&found[1]).parse::<usize>().ok()?;
        let secret = known.get(number.checked_sub(1)?)?;
        let whole = found.get(0)?;
        restored.extend(&edited[done..whole.start()]);
        filled.push(restored.len()..restored.len() + secret.len());
        restored.extend(*secret);
        done = whole.end();
    }
    restored.extend(&edited[done..]);
    let hidden = places(&restored);
    let is_hidden =
        |secret: &Range<usize>| hidden.iter().any(|place| place.start <= secret.start && secret.end <= place.end);
    filled.iter().all(is_hidden).then_some(restored)
}

#[cfg(test)]
mod tests {
    use super::*;
    use bstr::ByteSlice;
    use proptest::prelude::*;

    const SECRET: [&str; 11] = [
        r#"  "env": {"GITHUB_TOKEN": "hush", "MODE": "kept"},"#,
        r#"  "args": ["--api-key", "hush", "kept", "--token=hush"],"#,
        r#"  "headers": {"Authorization": "Bearer hush-hush"},"#,
        r#"  "url": "https://kept.test/sse?apiKey=hush&a=1","#,
        "  \"db\": \"postgres://kept:hush@db/app\"\r",
        "export STRIPE_SECRET='hush hush'",
        "signing.password=hush and hush\r",
        "npmAuthToken: hush",
        "//kept.test/:_authToken=hush",
        r#"<add key="ClearTextPassword" value="hush" />"#,
        r#"api_key = "hush\"hush""#,
    ];
    const PLAIN: [&str; 6] = [
        r#"  "API_KEY": "${env:API_KEY}","#,
        r#"  "editor.tokenColorCustomizations": {"#,
        "export TOKEN=$(pass show token)",
        "TOKEN_TTL=3600",
        "auth = true",
        "",
    ];

    #[test]
    fn a_secret_that_is_moved_out_of_its_setting_is_not_put_back() {
        let redacted = redact(b"token = \"hush\"\n");
        assert_eq!(restore(b"token = \"hush\"\n", &redacted.replace("token", "title")), None);
        assert_eq!(restore(b"", &redacted), None);
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(300))]
        #[test]
        fn no_secret_shows_the_rest_stays_and_each_comes_back(
            lines in prop::collection::vec(prop::sample::select([&SECRET[..], &PLAIN].concat()), 0..6),
        ) {
            let original = lines.join("\n");
            let shown = String::from_utf8(redact(original.as_bytes())).unwrap();
            prop_assert!(!shown.contains("hush"), "{}", shown);
            prop_assert_eq!(shown.matches("kept").count(), original.matches("kept").count());
            prop_assert!(PLAIN.iter().all(|line| shown.contains(line) == original.contains(line)), "{}", shown);
            let restored = restore(original.as_bytes(), format!("new = 1\n{shown}").as_bytes());
            prop_assert_eq!(restored, Some(format!("new = 1\n{original}").into_bytes()));
        }
    }
}
