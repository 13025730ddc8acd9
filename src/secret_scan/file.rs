//! Says from a file's name and its content whether it holds a credential.

use crate::{LISTS, detectors, redaction, variable};
use bstr::ByteSlice;
use sbx_base::path_patterns::{Patterns, folded};
use sbx_base::text::dotenv;
use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

/// A larger file is judged by its name alone.
pub const MAX_SCANNED: u64 = 1 << 20;
const PUBLIC_BLOCKS: [&str; 4] = ["CERTIFICATE", "PUBLIC KEY", "PARAMETERS", "CRL"];
/// A token with one of these in it is from a manual.
const MADE_UP: [&str; 3] = ["xxxxxx", "example", "your"];

/// What a file's name says of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FileKind {
    Dotenv,
    Credential,
    /// A private key, or else a certificate.
    KeyFile,
    /// A tool needs it, and it may have a secret among other things.
    Settings,
    Example,
    /// Part of a dependency, or a test's fixture.
    Exempt,
    Other,
}

struct Names {
    dotenv: Patterns,
    files: Patterns,
    key_files: Patterns,
    settings: Patterns,
    examples: Patterns,
    exempt: Patterns,
}

static NAMES: LazyLock<Names> = LazyLock::new(|| Names {
    dotenv: Patterns::new(&LISTS.dotenv),
    files: Patterns::new(&LISTS.files),
    key_files: Patterns::new(&LISTS.key_files),
    settings: Patterns::new(&LISTS.settings),
    examples: Patterns::new(&LISTS.examples),
    exempt: Patterns::new(LISTS.fixtures.iter().chain(&LISTS.dependencies)),
});

fn is_public(content: &[u8]) -> bool {
    let mut headings = content.lines().filter(|line| line.contains_str("-----BEGIN")).peekable();
    headings.peek().is_some() && headings.all(|line| PUBLIC_BLOCKS.iter().any(|block| line.contains_str(block)))
}

fn is_made_up(token: &[u8]) -> bool {
    let token = token.to_ascii_lowercase();
    !token.starts_with(b"-----") && MADE_UP.iter().any(|word| token.contains_str(word))
}

fn lines(content: &[u8]) -> Vec<Vec<u8>> {
    content.lines().map(<[u8]>::trim_ascii).filter(|line| !line.is_empty()).map(Into::into).collect()
}

/// Its values, and its comments, since people comment an old key out.
fn dotenv_secrets(content: &[u8]) -> Option<Vec<Vec<u8>>> {
    let text = sbx_base::text::decode(content.into(), "it").ok()?;
    let comments = text.lines().filter_map(|line| line.trim_start().strip_prefix('#'));
    let commented = comments.flat_map(|comment| dotenv::parse(comment).unwrap_or_default());
    let values =
        dotenv::parse(&text).ok()?.into_iter().chain(commented).filter_map(|one| Some((one.name, one.value?.0)));
    let secrets = values.filter(|(name, value)| !variable::is_harmless(name, value));
    Some(secrets.map(|(_, value)| value.into_bytes()).chain(detectors::all(content).map(Into::into)).collect())
}

impl FileKind {
    /// `path` starts at the top of a project, or of a home folder.
    pub fn of(path: &Path) -> Self {
        Self::of_names(&folded(path))
    }

    pub fn of_names(names: &[String]) -> Self {
        let known = &*NAMES;
        if known.examples.matches(names) {
            Self::Example
        } else if known.dotenv.matches(names) {
            Self::Dotenv
        } else if known.exempt.covers(&names[..names.len().saturating_sub(1)]) {
            Self::Exempt
        } else if known.settings.matches(names) {
            Self::Settings
        } else if known.files.matches(names) {
            Self::Credential
        } else if known.key_files.matches(names) {
            Self::KeyFile
        } else {
            Self::Other
        }
    }

    /// Whether such a file is kept from a guest when its content cannot be read.
    pub fn is_suspect(self) -> bool {
        matches!(self, Self::Dotenv | Self::Credential | Self::KeyFile | Self::Settings)
    }

    /// The parts of `content` that are secret in a file of this kind.
    pub fn secrets(self, content: &[u8]) -> Vec<Vec<u8>> {
        let real = |found: &&[u8]| !is_made_up(found);
        match self {
            Self::Exempt => Vec::new(),
            Self::KeyFile if is_public(content) => Vec::new(),
            Self::Credential | Self::KeyFile => lines(content),
            Self::Dotenv => dotenv_secrets(content).unwrap_or_else(|| lines(content)),
            // UTF-16, as PowerShell writes it. Decoding would garble what another shell appended in UTF-8.
            _ if let Some(wide) = sbx_base::text::strip_utf16_bom(content) => self.secrets(&wide.replace([0], [])),
            Self::Settings => redaction::secrets(content).chain(detectors::all(content)).map(Into::into).collect(),
            // Text may be padded so. Programs and their caches only repeat what is in a project's tests.
            _ if content.contains(&0) => match content.replace([0], []) {
                text if text.is_utf8() => self.secrets(&text),
                _ => Vec::new(),
            },
            Self::Example => detectors::tokens(content).map(|at| &content[at]).filter(real).map(Into::into).collect(),
            Self::Other => {
                detectors::all(content).chain(variable::keys_in(content)).filter(real).map(Into::into).collect()
            }
        }
    }

    /// For a tracked file. Source may have what it likes.
    pub fn adds_secret(self, committed: &[u8], content: &[u8]) -> bool {
        self.is_suspect()
            && !BTreeSet::from_iter(self.secrets(content)).is_subset(&BTreeSet::from_iter(self.secrets(committed)))
    }

    pub fn holds_credential(self, content: &[u8]) -> bool {
        matches!(self, Self::Dotenv | Self::Credential) || !self.secrets(content).is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(path: &str, content: impl AsRef<[u8]>) -> bool {
        FileKind::of(Path::new(path)).holds_credential(content.as_ref())
    }

    fn pem(kind: &str) -> String {
        format!("-----BEGIN {kind}-----\n{}\n-----END {kind}-----\n", "Ab3".repeat(21))
    }

    #[test]
    fn a_usual_name_is_enough() {
        let names = ".env app/.ENV.local .env-prod .env~ .history/.env_2026 .dev.vars.production prod.tfvars terraform.tfstate.backup \
            kubeconfig .kube/config .aws/credentials .docker/config.json id_rsa_work AuthKey_AB12.p8 config/master.key fixtures/.env";
        for name in names.split_whitespace() {
            assert!(holds(name, "plain"), "{name}");
        }
    }

    #[test]
    fn a_credential_is_found_under_any_name_however_it_was_saved() {
        let token = format!("ghp_{}", "a1".repeat(18));
        let state = "{\n  \"serial\": 3,\n  \"lineage\": \"123e4567-e89b-12d3-a456-426614174000\"\n}";
        let texts = [&token, &pem("OPENSSH PRIVATE KEY"), "export MY_API_KEY=4f9a1c77be20d3e8a6b5\n", state];
        for text in texts {
            let utf16 = Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
            for content in [text.into(), format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(), utf16] {
                assert!(holds("notes.txt", &content), "{:?}", content.as_bstr());
            }
        }
    }

    #[test]
    fn a_credential_is_found_in_utf8_that_was_appended_to_utf16() {
        let mut content = Vec::from_iter("\u{feff}notes\r\n".encode_utf16().flat_map(u16::to_le_bytes));
        content.extend(format!("ghp_{}\n", "a1".repeat(18)).bytes());
        assert!(holds("notes.txt", content));
    }

    #[test]
    fn certificates_examples_fixtures_and_source_are_not_credentials() {
        let key = pem("PRIVATE KEY");
        for (name, content) in [
            ("ca.pem", &*pem("CERTIFICATE")),
            ("signing.key", &pem("PUBLIC KEY")),
            ("id_rsa.pub", "ssh-rsa AAAA"),
            (".env.example", &format!("DB=postgres://user:password@db/app\nT=ghp_{}", "x".repeat(36))),
            ("tests/fixtures/server.key", &key),
            ("vendor/lib/test.pem", &key),
            ("main.py", "api_key = os.environ['API_KEY']\ntoken = next_token_of_the_parser2()\n"),
            (".mcp.json", r#"{"env": {"API_KEY": "${API_KEY}"}}"#),
        ] {
            assert!(!holds(name, content), "{name}");
        }
        assert!(holds("both.pem", pem("CERTIFICATE") + &key));
    }
}
