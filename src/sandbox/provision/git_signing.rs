//! Lets the guest commit where the user's git signs: with the same SSH key if the guest has their agent, else unsigned.
//!
//! A shared repository's own config outranks every file of the guest's, so these settings go in the environment.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use sbx_protocol::{Content, FileEdit};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// What `git -c` sets. Unlike `GIT_CONFIG_COUNT`, programs append to it, and agents do not take it for a secret.
pub const VARIABLE: &str = "GIT_CONFIG_PARAMETERS";
pub const UNSIGNED: &str = "/etc/sbx/git/unsigned";
const SWITCHES: [&str; 4] = ["commit.gpgSign", "tag.gpgSign", "tag.forceSignAnnotated", "push.gpgSign"];

const AGENT_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_IDENTITIES: [u8; 5] = [0, 0, 0, 1, 11];
const MAX_IDENTITIES_REPLY: u64 = 256 << 10;

/// What the user's git signs in one folder.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signing {
    /// Those of [`SWITCHES`] that are on.
    switches: Vec<String>,
    /// Absent unless it is an SSH key whose public half is known.
    key: Option<PublicKey>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct PublicKey {
    algorithm: String,
    blob: Vec<u8>,
}

/// The reply of the user's SSH agent to a request for its keys.
pub struct AgentKeys(Vec<u8>);

impl PublicKey {
    /// A repository from elsewhere could name any file of the user's, so nothing but a public key gets through.
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let algorithm =
            words.next().filter(|word| word.bytes().all(|it| it.is_ascii_alphanumeric() || b"-@.".contains(&it)))?;
        let blob = STANDARD.decode(words.next()?).ok()?;
        blob.get(4..)?.starts_with(algorithm.as_bytes()).then(|| Self { algorithm: algorithm.into(), blob })
    }

    /// `user.signingKey` is the key itself, or the path of its public or private half.
    fn find(setting: &str, expand: &dyn Fn(&str) -> Option<PathBuf>) -> Option<Self> {
        Self::parse(setting.strip_prefix("key::").unwrap_or(setting)).or_else(|| {
            let files = [format!("{setting}.pub"), setting.into()].into_iter().filter_map(|path| expand(&path));
            files.filter(|file| file.is_file()).find_map(|file| Self::parse(&sbx_base::text::read(&file).ok()??))
        })
    }
}

impl Signing {
    /// `None` if nothing is signed unasked. `is_on` and `value` read git's settings, and `expand` a path in one.
    pub fn of(
        is_on: &dyn Fn(&str) -> bool,
        value: &dyn Fn(&str) -> Option<String>,
        expand: &dyn Fn(&str) -> Option<PathBuf>,
    ) -> Option<Self> {
        let switches = Vec::from_iter(SWITCHES.into_iter().filter(|switch| is_on(switch)).map(String::from));
        if switches.is_empty() {
            return None;
        }
        let setting = value("user.signingKey").filter(|_| value("gpg.format").is_some_and(|format| format == "ssh"));
        Some(Self { switches, key: setting.and_then(|setting| PublicKey::find(&setting, expand)) })
    }

    /// The guest's settings for when it can sign.
    pub fn config(&self) -> Option<String> {
        let PublicKey { algorithm, blob } = self.key.as_ref()?;
        let key = format!("[user]\n\tsigningKey = key::{algorithm} {}\n", STANDARD.encode(blob));
        Some(format!("{}{key}[gpg]\n\tformat = ssh\n[gpg \"ssh\"]\n\tprogram = ssh-keygen\n", switches(&self.switches)))
    }

    /// Why the guest cannot sign, if it cannot. `agent` is absent if it has none.
    pub fn obstacle(&self, agent: Option<&AgentKeys>) -> Option<&'static str> {
        match (&self.key, agent) {
            (None, _) => Some("only an SSH key in user.signingKey can sign there, with --ssh-agent"),
            (Some(_), None) => Some("--ssh-agent lets it sign with your key"),
            (Some(key), Some(AgentKeys(reply))) if reply.windows(key.blob.len()).any(|part| part == key.blob) => None,
            (Some(_), Some(_)) => Some("your SSH agent does not have the signing key (see ssh-add)"),
        }
    }
}

impl AgentKeys {
    /// An agent that does not answer has none.
    pub async fn list(socket: &Path) -> Self {
        let ask = async {
            let mut agent = tokio::net::UnixStream::connect(socket).await?;
            agent.write_all(&REQUEST_IDENTITIES).await?;
            let length = u64::from(agent.read_u32().await?);
            let mut reply = Vec::new();
            agent.take(length.min(MAX_IDENTITIES_REPLY)).read_to_end(&mut reply).await.map(|_| reply)
        };
        Self(tokio::time::timeout(AGENT_TIMEOUT, ask).await.ok().and_then(Result::ok).unwrap_or_default())
    }
}

fn switches(on: &[String]) -> String {
    let entry = |switch: &str| {
        let (section, name) = switch.split_once('.')?;
        Some(format!("[{section}]\n\t{name} = {}\n", on.iter().any(|it| it == switch)))
    };
    SWITCHES.into_iter().filter_map(entry).collect()
}

pub fn unsigned_config() -> FileEdit {
    FileEdit { path: UNSIGNED.into(), content: Content::Text(switches(&[])) }
}

/// For [`VARIABLE`]: includes `file` in each repository whose git folder matches `pattern`, or is beneath one that does.
pub fn include_in(pattern: &str, file: &str) -> String {
    // A key ends at the first `=`, and is one line.
    let pattern = pattern.replace(['=', '\n'], "?").replace('\'', "'\\''");
    format!("'includeIf.gitdir:{pattern}.path={file}' 'includeIf.gitdir:{pattern}/.path={file}'")
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8g";

    fn signing(format: &str, key: &str) -> Signing {
        let home = tempfile::tempdir().unwrap();
        for (name, text) in [("id.pub", &*format!("{KEY} me@home\n")), ("id", "private"), ("diary", "dear AAAAAAAA")] {
            std::fs::write(home.path().join(name), text).unwrap();
        }
        let value = |name: &str| Some(if name == "gpg.format" { format } else { key }.to_owned());
        Signing::of(&|switch| switch == "tag.gpgSign", &value, &|path| Some(home.path().join(path))).unwrap()
    }

    #[test]
    fn the_key_is_found_however_git_lets_it_be_named() {
        for setting in [KEY, &format!("key::{KEY}"), "id", "id.pub"] {
            assert!(signing("ssh", setting).config().unwrap().contains(&format!("key::{KEY}\n")), "{setting}");
        }
    }

    #[test]
    fn nothing_but_a_public_ssh_key_reaches_the_guest() {
        for (format, setting) in [("ssh", "diary"), ("ssh", "absent"), ("openpgp", "id")] {
            assert_eq!(signing(format, setting).config(), None, "{setting}");
        }
    }

    #[test]
    fn the_guest_signs_only_with_an_agent_that_has_the_key() {
        let signing = signing("ssh", KEY);
        let with_key = AgentKeys([&[12, 0, 0, 0, 1], &signing.key.as_ref().unwrap().blob[..]].concat());
        let can_sign = |agent| signing.obstacle(agent).is_none();
        assert_eq!([None, Some(&AgentKeys(Vec::new())), Some(&with_key)].map(can_sign), [false, false, true]);
    }

    #[test]
    fn the_environment_outranks_the_repository_in_an_awkward_folder_and_no_other() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path().canonicalize().unwrap();
        std::fs::write(root.join("unsigned"), switches(&[])).unwrap();
        let [folder, file] = ["it's a=b", "unsigned"].map(|name| root.join(name).to_str().unwrap().to_owned());
        let script = r#"for each in "it's a=b" other; do
            git init -q "$each"; git -C "$each" config commit.gpgSign true; git -C "$each" config commit.gpgSign; done"#;
        let output = Command::new("sh")
            .args(["-ec", script])
            .current_dir(&root)
            .env(VARIABLE, include_in(&folder, &file))
            .output();
        assert_eq!(output.unwrap().stdout, b"false\ntrue\n");
    }
}
