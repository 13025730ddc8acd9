//! Takes a secret out of a response that repeats it, however the response is cut into pieces.

use base64::Engine;
use base64::prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD};
use bytes::Bytes;
use memchr::{memchr_iter, memmem::Finder};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeSet;

/// What is shorter could be there by chance, in a package that must arrive unchanged. So it is hidden only as a word in text.
const SHORTEST_ANYWHERE: usize = 12;
/// The same for a stretch of base64, which is no part of any word.
const SHORTEST_BASE64: usize = 8;
/// How gzip, zip, xz, zstd, bzip2 and Debian's packages begin.
const ARCHIVES: [&[u8]; 6] = [b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"BZh", b"!<arch>"];

/// What to look for, and what to put in its place.
#[derive(Clone, Default)]
pub struct Redactions(Vec<Redaction<String>>);

#[derive(Clone)]
struct Redaction<T> {
    real: T,
    shown: String,
    is_word: bool,
}

pub struct Scrubber {
    /// No secret is empty.
    redactions: Vec<Redaction<Finder<'static>>>,
    /// The last byte that was passed on.
    before: Option<u8>,
    /// The end of the last piece, which could be the start of a secret.
    held: Bytes,
}

/// As it is, and as it would stand in JSON or in a URL.
fn spellings(real: &str) -> [String; 5] {
    let quoted = serde_json::Value::from(real).to_string();
    let json = &quoted[1..quoted.len() - 1];
    let form = url::form_urlencoded::byte_serialize(real.as_bytes()).collect();
    [real.into(), json.into(), json.replace('/', "\\/"), form, utf8_percent_encode(real, NON_ALPHANUMERIC).to_string()]
}

/// In hex, in HTML, in a URL as other libraries write it, and in base64.
fn encodings(real: &str) -> impl Iterator<Item = String> {
    let html = real.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;");
    let in_url = |stored: &str, is_upper: bool| {
        String::from_iter(real.bytes().map(|byte| match byte {
            _ if byte.is_ascii_alphanumeric() || stored.as_bytes().contains(&byte) => char::from(byte).to_string(),
            _ if is_upper => format!("%{byte:02X}"),
            _ => format!("%{byte:02x}"),
        }))
    };
    let urls = [in_url("-._~", true), in_url("-._~", false), in_url("-._~!*'()", true), in_url("-._~/", true)];
    let base64 = [BASE64_STANDARD_NO_PAD.encode(real), BASE64_URL_SAFE_NO_PAD.encode(real)];
    let others =
        [hex::encode(real), hex::encode_upper(real), html.replace('\'', "&#39;"), html.replace('\'', "&#x27;"), html];
    urls.into_iter().chain(base64).chain(others)
}

/// The characters that it alone decides within longer base64, at each of the three places where it could begin.
fn within_base64(real: &str) -> impl Iterator<Item = String> {
    [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD].into_iter().flat_map(move |engine| {
        (0..3).filter_map(move |before: usize| {
            let encoded = engine.encode([&[0; 2][..before], real.as_bytes()].concat());
            encoded.get((before * 8).div_ceil(6)..(before + real.len()) * 8 / 6).map(String::from)
        })
    })
}

fn is_in_word(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-".contains(byte)
}

impl Redactions {
    fn push(&mut self, real: String, shown: String, is_word: bool) {
        if !real.is_empty() && self.0.iter().all(|known| (&known.real, known.is_word) != (&real, is_word)) {
            self.0.push(Redaction { real, shown, is_word });
        }
    }

    pub fn add(&mut self, real: &str, shown: &str) {
        for spelling in spellings(real) {
            self.push(spelling, shown.into(), false);
        }
    }

    /// With asterisks, for what has no placeholder.
    pub fn hide(&mut self, real: &str) {
        for spelling in spellings(real).into_iter().chain(encodings(real)) {
            let length = spelling.len();
            self.push(spelling, "*".repeat(length), length < SHORTEST_ANYWHERE);
        }
        for stretch in within_base64(real).filter(|stretch| stretch.len() >= SHORTEST_BASE64) {
            let length = stretch.len();
            self.push(stretch, "*".repeat(length), false);
        }
    }

    pub fn join(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// For where a length cannot be corrected afterwards.
    pub fn of_same_length(&self) -> Self {
        Self(
            self.0
                .iter()
                .map(|redaction| Redaction { shown: "*".repeat(redaction.real.len()), ..redaction.clone() })
                .collect(),
        )
    }

    pub fn keeps_length(&self) -> bool {
        self.0.iter().all(|redaction| redaction.real.len() == redaction.shown.len())
    }

    pub fn scrubber(&self) -> Scrubber {
        let searchable = |redaction: &Redaction<String>| Redaction {
            real: Finder::new(&redaction.real).into_owned(),
            shown: redaction.shown.clone(),
            is_word: redaction.is_word,
        };
        Scrubber { redactions: self.0.iter().map(searchable).collect(), before: None, held: Bytes::new() }
    }
}

impl Scrubber {
    /// Replaces the leftmost secret, and of those the longest, and so on. Returns that text, and how much of `text` it is for.
    fn replace(&self, text: &[u8], before: Option<u8>, is_end: bool) -> (Vec<u8>, usize) {
        let find = |number: usize, mut from: usize| {
            let (Redaction { real, is_word, .. }, length) =
                (&self.redactions[number], self.redactions[number].real.needle().len());
            loop {
                let start = from + real.find(&text[from..])?;
                let previous = text[..start].last().or(before.as_ref());
                let ends_there = text.get(start + length).map_or(is_end, |next| !is_in_word(next));
                if !is_word || (ends_there && !previous.is_some_and(is_in_word)) {
                    return Some((start, Reverse(length), number));
                }
                from = start + 1;
            }
        };
        let mut next = BTreeSet::from_iter((0..self.redactions.len()).filter_map(|number| find(number, 0)));
        let mut clean = Vec::new();
        let mut done = 0;
        while let Some((start, Reverse(length), number)) = next.pop_first() {
            if start >= done {
                clean.extend([&text[done..start], self.redactions[number].shown.as_bytes()].into_iter().flatten());
                done = start + length;
            }
            next.extend(find(number, done));
        }
        (clean, done)
    }

    /// What can be passed on, now that `piece` has come. A piece with no secret in it is not copied.
    pub fn pass(&mut self, piece: Bytes) -> Bytes {
        let mut text = if self.held.is_empty() { piece } else { [&self.held[..], &piece].concat().into() };
        if self.before.is_none() && ARCHIVES.iter().any(|start| text.starts_with(start)) {
            self.redactions.retain(|redaction| !redaction.is_word);
        }
        let (clean, done) = self.replace(&text, self.before, false);
        let begun = self.redactions.iter().map(|redaction| redaction.real.needle()).filter_map(|real| {
            let earliest = done.max(text.len().saturating_sub(real.len()));
            memchr_iter(real[0], &text[earliest..]).map(|at| earliest + at).find(|at| real.starts_with(&text[*at..]))
        });
        self.held = text.split_off(begun.min().unwrap_or(text.len()));
        self.before = text.last().copied().or(self.before);
        if done == 0 { text } else { [&clean, &text[done..]].concat().into() }
    }

    /// What was held back, once nothing more can follow it.
    pub fn finish(&mut self) -> Bytes {
        let text = std::mem::take(&mut self.held);
        let before = self.before.take();
        let (clean, done) = self.replace(&text, before, true);
        [&clean, &text[done..]].concat().into()
    }

    pub fn whole<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        match self.replace(text, None, true) {
            (_, 0) => text.into(),
            (clean, done) => [&clean, &text[done..]].concat().into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn scrubber(real: &str) -> Scrubber {
        let mut redactions = Redactions::default();
        redactions.add(real, "_");
        redactions.scrubber()
    }

    #[test]
    fn only_what_could_begin_the_secret_waits() {
        let mut scrubber = scrubber("sk/1");
        assert_eq!(scrubber.pass("data: ask\n\n".into()), "data: ask\n\n");
        assert_eq!(
            [scrubber.pass("as".into()), scrubber.pass("k".into()), scrubber.pass("/1s".into()), scrubber.finish()],
            ["a", "", "_", "s"]
        );
        assert_eq!(&*scrubber.whole(br"sk%2F1 sk\/1"), b"_ _");
    }

    fn hidden(real: &str, text: &[u8], piece: usize) -> Vec<u8> {
        let mut redactions = Redactions::default();
        redactions.hide(real);
        let mut scrubber = redactions.scrubber();
        let passed = Vec::from_iter(text.chunks(piece).flat_map(|piece| scrubber.pass(piece.to_vec().into())));
        [passed, scrubber.finish().into()].concat()
    }

    #[test]
    fn a_short_password_is_hidden_only_as_a_word() {
        for piece in [1, 3, 100] {
            assert_eq!(
                hidden("test", b"test latest test-utils me:test@a test", piece),
                b"**** latest test-utils me:****@a ****"
            );
        }
    }

    #[test]
    fn a_short_password_leaves_an_archive_whole() {
        assert_eq!(hidden("test", b"PK\x03\x04 test/a", 100), b"PK\x03\x04 test/a");
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(200))]
        #[test]
        fn a_password_of_any_length_is_hidden_in_each_usual_encoding(real in "[a-z/+&?~]{1,20}", piece in 1..30usize) {
            let url = url::form_urlencoded::byte_serialize(real.as_bytes()).collect();
            let base64 = [base64::prelude::BASE64_STANDARD.encode(&real), BASE64_URL_SAFE_NO_PAD.encode(&real)];
            for text in [real.clone(), url, hex::encode(&real), real.replace('&', "&amp;")].into_iter().chain(base64) {
                let shown = hidden(&real, format!("#={text}\n").as_bytes(), piece);
                prop_assert!(shown.iter().filter(|byte| !b"#=*\n".contains(byte)).count() <= 1, "{:?}", String::from_utf8(shown));
            }
        }

        #[test]
        fn a_password_within_longer_base64_is_hidden(real in "[a-z]{7,20}", before in "[A-Z]{0,5}") {
            let encoded = BASE64_STANDARD_NO_PAD.encode(format!("{before}{real}!"));
            let stars = hidden(&real, encoded.as_bytes(), 100).into_iter().filter(|byte| *byte == b'*').count();
            prop_assert!(stars * 6 >= real.len() * 8 - 8);
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(2000))]
        #[test]
        fn of_several_secrets_the_leftmost_and_longest_goes(mut reals in prop::collection::vec("[ab]{1,4}", 1..4), text in "[abc]{0,16}") {
            let mut redactions = Redactions::default();
            reals.iter().for_each(|real| redactions.add(real, "_"));
            reals.sort_by_key(|real| Reverse(real.len()));
            let expected = regex::Regex::new(&reals.join("|")).unwrap().replace_all(&text, "_");
            prop_assert_eq!(&*redactions.scrubber().whole(text.as_bytes()), expected.as_bytes());
        }

        #[test]
        fn where_the_pieces_are_cut_makes_no_difference(real in "[ab]{1,5}", pieces in prop::collection::vec("[abc]{0,4}", 0..8)) {
            let mut scrubber = scrubber(&real);
            let passed = Vec::from_iter(pieces.iter().flat_map(|piece| scrubber.pass(piece.clone().into())));
            prop_assert_eq!([passed, scrubber.finish().into()].concat(), pieces.concat().replace(&real, "_").into_bytes());
        }
    }
}
