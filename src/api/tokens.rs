//! The server's token, and each sandbox's. Those are derived, so they outlast a restart and change with the server's.

use anyhow::Result;
use aws_lc_rs::hmac;
use sbx_base::error::hinted;
use sbx_base::home::Home;
use sbx_base::versioned_file::{self, Format};
use sbx_sandbox::{Name, Sandbox};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// `api.json`.
#[derive(Serialize, Deserialize)]
struct Stored {
    /// The server's token, unless the environment gives one.
    token: String,
    /// The HMAC key. Without it, the holder of a sandbox's token could brute-force the server's offline.
    key: String,
}

impl Format for Stored {
    const VERSION: u32 = 1;
}

pub struct Tokens {
    key: hmac::Key,
    /// The HMAC of the server's token.
    tag: hmac::Tag,
}

impl Tokens {
    pub const VARIABLE: &str = "SBX_API_TOKEN";

    pub fn path(home: &Home) -> PathBuf {
        home.state.join("api.json")
    }

    pub fn open(home: &Home, given: Option<&str>) -> Result<Self> {
        if given.is_some_and(|token| token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            let problem =
                format!("{} is empty, or has a space or a character that no header can carry", Self::VARIABLE);
            return Err(hinted(problem, "a long random word; or unset it, and sbx makes one"));
        }
        let path = Self::path(home);
        let _lock = versioned_file::lock_file(&path.with_extension("lock"))?;
        let stored = match Stored::load(&path)? {
            Some(stored) => stored,
            None => {
                let new = Stored { token: sbx_base::random::hex::<32>()?, key: sbx_base::random::hex::<32>()? };
                new.save(&path)?;
                new
            }
        };
        let key = hmac::Key::new(hmac::HMAC_SHA256, stored.key.as_bytes());
        Ok(Self { tag: hmac::sign(&key, given.unwrap_or(&stored.token).as_bytes()), key })
    }

    /// Compares in constant time.
    pub(crate) fn is_server_token(&self, token: &str) -> bool {
        hmac::verify(&self.key, token.as_bytes(), self.tag.as_ref()).is_ok()
    }

    fn subject(&self, name: &Name, id: &str) -> Vec<u8> {
        [self.tag.as_ref(), name.as_str().as_bytes(), b"/", id.as_bytes()].concat()
    }

    pub(crate) fn of(&self, name: &Name, id: &str) -> String {
        format!("{name}.{}", hex::encode(hmac::sign(&self.key, &self.subject(name, id))))
    }

    /// The sandbox that `token` is valid for, if `find` still finds it.
    pub(crate) fn holder(&self, token: &str, find: impl Fn(&Name) -> Option<Sandbox>) -> Option<Name> {
        let (name, tag) = token.rsplit_once('.')?;
        let name = name.parse().ok()?;
        let subject = self.subject(&name, &find(&name)?.spec().ok()?.id);
        hmac::verify(&self.key, &subject, &hex::decode(tag).ok()?).ok().map(|()| name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixtures_tokens_are_still_good() {
        let fixtures = sbx_testing::Fixtures::new();
        let tokens = Tokens::open(&fixtures.home(), None).unwrap();
        assert!(tokens.is_server_token("1ebc7df8e2d87c14f7e31f376cc82296feaa0a83dd86038fce5770ebc68f87d6"));
        let holder = |name| {
            let token = format!("{name}.9d74aaef204ca06e63b239dca5b083ec817d5966fef122f724a5746d6c45a2dc");
            tokens.holder(&token, |name| sbx_sandbox::Store::new(&fixtures.home()).find(name))
        };
        assert_eq!(["demo", "cloned"].map(holder), ["demo".parse().ok(), None]);
    }

    #[test]
    fn a_sandboxs_token_lasts_as_long_as_the_servers() {
        let root = tempfile::tempdir().unwrap();
        let open = |given| Tokens::open(&Home::under(root.path()), given);
        let of = |given, name: &str, id| open(given).unwrap().of(&name.parse().unwrap(), id)[2..].to_owned();
        let first = of(Some("one"), "a", "1");
        assert_eq!(first, of(Some("one"), "a", "1"));
        let others =
            [of(Some("two"), "a", "1"), of(None, "a", "1"), of(Some("one"), "b", "1"), of(Some("one"), "a", "2")];
        assert!(!others.contains(&first));
    }

    #[test]
    fn the_servers_token_must_match_exactly() {
        let root = tempfile::tempdir().unwrap();
        let tokens = Tokens::open(&Home::under(root.path()), Some("one")).unwrap();
        assert_eq!(["one", "on", "one ", ""].map(|token| tokens.is_server_token(token)), [true, false, false, false]);
    }

    #[test]
    fn a_token_that_no_header_can_carry_is_refused() {
        let root = tempfile::tempdir().unwrap();
        assert!(
            ["", "a b", "é"].into_iter().all(|given| Tokens::open(&Home::under(root.path()), Some(given)).is_err())
        );
    }
}
