//! Takes a secret out of an answer that repeats it, however the answer is cut into pieces.

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use anyhow::Result;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use std::sync::Arc;

/// What to look for, and what to put in its place.
#[derive(Clone, Default)]
pub struct Swaps(Vec<(String, String)>);

#[derive(Clone)]
pub struct Scrubber {
    swaps: Arc<Swaps>,
    finder: AhoCorasick,
    /// The end of the last piece, which could be the start of a secret.
    held: Vec<u8>,
}

/// As it is, and as it would stand in JSON or in a URL.
fn spellings(real: &str) -> [String; 5] {
    let quoted = serde_json::Value::from(real).to_string();
    let json = &quoted[1..quoted.len() - 1];
    let form = url::form_urlencoded::byte_serialize(real.as_bytes()).collect();
    [real.into(), json.into(), json.replace('/', "\\/"), form, utf8_percent_encode(real, NON_ALPHANUMERIC).to_string()]
}

impl Swaps {
    pub fn add(&mut self, real: &str, shown: &str) {
        for spelling in spellings(real).into_iter().filter(|spelling| !spelling.is_empty()) {
            if self.0.iter().all(|(known, _)| *known != spelling) {
                self.0.push((spelling, shown.into()));
            }
        }
    }

    /// With asterisks, for what has no placeholder.
    pub fn hide(&mut self, real: &str) {
        let mut own = Self::default();
        own.add(real, "");
        self.join(own.of_same_length());
    }

    pub fn join(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// For where a length cannot be corrected afterwards.
    pub fn of_same_length(&self) -> Self {
        Self(self.0.iter().map(|(real, _)| (real.clone(), "*".repeat(real.len()))).collect())
    }

    pub fn keeps_length(&self) -> bool {
        self.0.iter().all(|(real, shown)| real.len() == shown.len())
    }

    pub fn scrubber(&self) -> Result<Scrubber> {
        let mut builder = AhoCorasick::builder();
        // One is made for each request, and this kind is the quickest to make.
        builder.match_kind(MatchKind::LeftmostLongest).kind(Some(AhoCorasickKind::NoncontiguousNFA));
        Ok(Scrubber {
            finder: builder.build(self.0.iter().map(|(real, _)| real))?,
            swaps: self.clone().into(),
            held: Vec::new(),
        })
    }
}

impl Scrubber {
    /// What can be passed on, now that `piece` has come.
    pub fn pass(&mut self, piece: &[u8]) -> Vec<u8> {
        let text = [&std::mem::take(&mut self.held), piece].concat();
        let (mut clean, mut done) = (Vec::with_capacity(text.len()), 0);
        for found in self.finder.find_iter(&text) {
            clean.extend(&text[done..found.start()]);
            clean.extend(self.swaps.0[found.pattern().as_usize()].1.as_bytes());
            done = found.end();
        }
        let begins_secret = |at: &usize| self.swaps.0.iter().any(|(real, _)| real.as_bytes().starts_with(&text[*at..]));
        let earliest = done.max(text.len().saturating_sub(self.finder.max_pattern_len()));
        let tail = (earliest..text.len()).find(begins_secret).unwrap_or(text.len());
        clean.extend(&text[done..tail]);
        self.held = text[tail..].into();
        clean
    }

    /// What was held back, once nothing more can follow it.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }

    pub fn whole(&mut self, text: &[u8]) -> Vec<u8> {
        [self.pass(text), self.finish()].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    fn scrubber(real: &str) -> Scrubber {
        let mut swaps = Swaps::default();
        swaps.add(real, "_");
        swaps.scrubber().unwrap()
    }

    #[test]
    fn only_what_could_begin_the_secret_waits() {
        let mut scrubber = scrubber("sk/1");
        assert_eq!(scrubber.pass(b"data: ask\n\n"), b"data: ask\n\n");
        assert_eq!(
            [scrubber.pass(b"as"), scrubber.pass(b"k"), scrubber.pass(b"/1s"), scrubber.finish()],
            [&b"a"[..], b"", b"_", b"s"]
        );
        assert_eq!(scrubber.whole(br"sk%2F1 sk\/1"), b"_ _");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(2000))]
        #[test]
        fn where_the_pieces_are_cut_makes_no_difference(real in "[ab]{1,5}", pieces in prop::collection::vec("[abc]{0,4}", 0..8)) {
            let mut scrubber = scrubber(&real);
            let passed = Vec::from_iter(pieces.iter().flat_map(|piece| scrubber.pass(piece.as_bytes())));
            prop_assert_eq!([passed, scrubber.finish()].concat(), pieces.concat().replace(&real, "_").into_bytes());
        }
    }
}
