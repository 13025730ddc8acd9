//! A suite's signed `InRelease` file: the root of trust for all that is downloaded.

use super::stanza::Stanza;
use crate::download::Expected;
use anyhow::{Context, Result};
use pgp::composed::{CleartextSignedMessage, Deserializable, SignedPublicKey};
use sbx_base::error::hinted;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc2822;

/// The keys of the suite's archive, its security archive and its release.
pub const DEBIAN_KEYS: &str = include_str!("archive-keys.asc");
const OTHER_MIRROR: &str = "name another Debian mirror as `apt` under [registries] in config.toml";

/// The text under a good signature. Only [`Release::verify`] makes one.
#[derive(Debug)]
pub struct Release(String);

fn read_keys(armoured: &str) -> Result<Vec<SignedPublicKey>> {
    Ok(SignedPublicKey::from_string_many(armoured)?.0.collect::<Result<_, _>>()?)
}

impl Release {
    pub fn verify(file: &[u8], keys: &str, suite: &str, now: OffsetDateTime) -> Result<Self> {
        let keys = read_keys(keys).context("cannot read the archive's keys")?;
        let is_signed = |message: &CleartextSignedMessage| {
            keys.iter().any(|key| {
                message.verify(&key.primary_key).is_ok()
                    || key.public_subkeys.iter().any(|subkey| message.verify(subkey).is_ok())
            })
        };
        let parsed = CleartextSignedMessage::from_string(&String::from_utf8_lossy(file)).ok();
        let message = parsed.map(|(message, _)| message).filter(is_signed);
        let message = message.ok_or_else(|| hinted("it does not carry a good signature of Debian's", OTHER_MIRROR))?;
        let release = Self(message.signed_text().replace("\r\n", "\n"));

        // A mirror could otherwise pass off another suite, or one whose security fixes are long overdue.
        let found = Stanza(&release.0).get("Codename");
        if found != suite {
            return Err(hinted(format!("it is for `{found}`, not `{suite}`"), OTHER_MIRROR));
        }
        let until = Stanza(&release.0).get("Valid-Until");
        if OffsetDateTime::parse(&until.replace("UTC", "+0000"), &Rfc2822).is_ok_and(|until| until < now) {
            return Err(hinted(format!("it expired on {until}"), format!("check the clock, or {OTHER_MIRROR}")));
        }
        Ok(release)
    }

    pub fn file(&self, path: &str) -> Result<Expected> {
        let entry = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [sha256, size, name] if name == path => Some(Expected { sha256: sha256.into(), size: size.parse().ok()? }),
            _ => None,
        };
        Stanza(&self.0).get("SHA256").lines().find_map(entry).with_context(|| format!("the archive has no {path}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_base::error::causes;

    const KEY: &str = include_str!("../../../tests/data/test-archive-key.asc");
    const SIGNED: &str = include_str!("../../../tests/data/InRelease");

    fn verify(file: &str, keys: &str, suite: &str, year: i32) -> Result<Release> {
        Release::verify(file.as_bytes(), keys, suite, OffsetDateTime::UNIX_EPOCH.replace_year(year).unwrap())
    }

    #[test]
    fn all_three_of_debians_keys_are_read() {
        assert_eq!(read_keys(DEBIAN_KEYS).unwrap().len(), 3);
    }

    #[test]
    fn signed_release_gives_its_hashes() {
        let release = verify(SIGNED, KEY, "test", 2030).unwrap();
        assert_eq!(release.file("main/Packages.xz").unwrap(), Expected { sha256: "abc123".into(), size: 42 });
    }

    #[test]
    fn altered_foreign_misplaced_or_expired_release_is_refused() {
        let refusal = |result: Result<Release>| causes(&result.unwrap_err());
        assert!(refusal(verify(&SIGNED.replace("abc123", "abc124"), KEY, "test", 2030)).contains("signature"));
        assert!(refusal(verify(SIGNED, DEBIAN_KEYS, "test", 2030)).contains("signature"));
        assert!(refusal(verify("<html>Log in to the Wi-Fi</html>", KEY, "test", 2030)).contains("signature"));
        assert!(refusal(verify(SIGNED, KEY, "other", 2030)).contains("not `other`"));
        assert!(refusal(verify(SIGNED, KEY, "test", 2032)).contains("expired"));
    }
}
