//! The files and environment variables that make a guest's own tools work with no set-up.

use super::locale::HostLocale;
use super::{git_config, git_signing};
use crate::machine::boot::GuestFiles;
use crate::machine::guest_env::GIT_REMOTES;
use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::CertificateDer;
use sbx_base::env::Env;
use sbx_image::{Base, apt_sources};
use sbx_packages::Registries;
use sbx_packages::registries::seen_from_guest;
use sbx_protocol::{AGENT_HOME, Content, FileEdit, GUEST_ADDRESS, USER_ENV};
use sbx_proxy::CertAuthority;
use serde::{Deserialize, Serialize};

/// Debian's /etc/profile replaces PATH.
const PROFILE: &str = "case :$PATH: in *:$HOME/.local/bin:*) ;; *) PATH=$HOME/.local/bin:$PATH ;; esac
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin
";

/// Files have another owner here than in the host's index, and the host's other worktrees cannot be seen.
const GIT_CONFIG: &str =
    "[safe]\n\tdirectory = *\n[core]\n\tcheckStat = minimal\n[gc]\n\tworktreePruneExpire = never\n";

const EDITOR: &str = "/etc/sbx/git/editor";

/// `localhost` has both addresses. A server that binds only the first should get the one that every client tries.
const PREFER_IPV4: &str = "precedence ::ffff:0:0/96 100";

/// What a guest takes over from its host. A command gathers it, since a supervisor has no environment.
#[derive(Serialize, Deserialize)]
pub struct GuestDefaults {
    pub registries: Registries,
    suite: Option<String>,
    /// DER, in base64.
    roots: Vec<String>,
    locale: HostLocale,
}

fn edit(path: &str, content: Content) -> FileEdit {
    FileEdit { path: path.into(), content }
}

/// `names` are the guest's own, with spaces between them.
pub(super) fn hosts_file(names: &str) -> FileEdit {
    edit("/etc/hosts", Content::Section(format!("127.0.0.1 localhost {names}\n::1 localhost ip6-localhost")))
}

impl GuestDefaults {
    pub fn gather(env: &Env, registries: Registries, image: &Base) -> Result<Self> {
        Ok(Self {
            registries,
            suite: image.manifest()?.suite(),
            roots: sbx_net::ca_certs::load(env)?.iter().map(|root| STANDARD.encode(root)).collect(),
            locale: HostLocale::gather(env),
        })
    }

    pub fn roots(&self) -> Vec<CertificateDer<'static>> {
        self.roots.iter().filter_map(|root| STANDARD.decode(root).ok()).map(Into::into).collect()
    }

    /// For every guest that has a network: what all have in common, and what is this one's own.
    pub fn guest_files(&self, hostname: &str, authority: &CertAuthority) -> (GuestFiles, GuestFiles) {
        let names = vec![edit("/etc/hostname", Content::Text(format!("{hostname}\n"))), hosts_file(hostname)];
        let common = GuestFiles {
            files: self.network_files(),
            roots: self.roots().iter().map(sbx_net::ca_certs::to_pem).collect(),
        };
        (common, GuestFiles { files: names, roots: vec![authority.pem().into()] })
    }

    fn network_files(&self) -> Vec<FileEdit> {
        let Registries { pypi, pypi_extra, .. } = &self.registries;
        let npm = self.registries.for_npm();
        let list = |key: &str, words: Vec<String>| {
            if words.is_empty() { String::new() } else { format!("{key}={}\n", words.join(" ")) }
        };
        let [main, extra] = [pypi.as_slice(), pypi_extra].map(|urls| Vec::from_iter(urls.iter().map(seen_from_guest)));
        let plain = main.iter().chain(&extra).filter(|url| url.scheme() == "http").map(|url| url.authority().into());
        let words = |urls: &[url::Url]| urls.iter().map(ToString::to_string).collect();
        let indexes = list("index-url", words(&main))
            + &list("extra-index-url", words(&extra))
            + &list("trusted-host", plain.collect());
        // A lock file has each URL without its final slash, and is out of date if that differs.
        let for_uv = |url: &url::Url, is_default| {
            format!("[[index]]\nurl = {:?}\ndefault = {is_default}\n", url.as_str().trim_end_matches('/'))
        };
        let uv = extra.iter().map(|url| for_uv(url, false)).chain(main.iter().map(|url| for_uv(url, true)));
        let pip = "[global]\nbreak-system-packages=true\ndisable-pip-version-check=true\nroot-user-action=ignore\n";
        let mut files = vec![
            edit("/etc/resolv.conf", Content::Text(format!("nameserver {GUEST_ADDRESS}\n"))),
            edit("/etc/gai.conf", Content::Section(PREFER_IPV4.into())),
            // `npm audit` ignores this. An install would wait for an audit, and under `--offline` have it refused.
            edit("/etc/npmrc", Content::Section(format!("audit=false\nupdate-notifier=false\n{npm}"))),
            edit("/etc/pip.conf", Content::Text(format!("{pip}{indexes}"))),
            edit("/etc/uv/uv.toml", Content::Text(uv.collect())),
        ];
        let sources = self.suite.iter().map(|suite| Content::Text(apt_sources(&self.registries, suite)));
        files.extend(sources.map(|sources| edit("/etc/apt/sources.list.d/sbx.sources", sources)));
        files.extend(self.registries.toolchain_files());
        files
    }

    /// For a guest that someone will work in.
    pub fn user_files(&self) -> Vec<FileEdit> {
        // pnpm would put its store on the project's file system. Version 11 reads the variable, and earlier ones the file.
        let pnpm_store = format!("{AGENT_HOME}/.local/share/pnpm/store");
        let mut variables = self.locale.variables.clone();
        variables.extend([
            ("GIT_EDITOR".into(), format!("sh {EDITOR} core.editor")),
            ("GIT_SEQUENCE_EDITOR".into(), format!("sh {EDITOR} sequence.editor")),
            ("pnpm_config_store_dir".into(), pnpm_store.clone()),
        ]);
        let mut files = vec![
            edit(USER_ENV, Content::Text(serde_json::json!(variables).to_string())),
            edit(EDITOR, Content::Text(include_str!("editor.sh").into())),
            edit(&format!("{AGENT_HOME}/.config/pnpm/rc"), Content::Section(format!("store-dir={pnpm_store}"))),
            git_signing::unsigned_config(),
            edit(
                "/etc/gitconfig",
                Content::Section(format!(
                    "{GIT_CONFIG}[include]\n\tpath = {GIT_REMOTES}\n\tpath = {}\n",
                    git_config::CONFIG
                )),
            ),
            edit("/etc/profile.d/sbx.sh", Content::Text(PROFILE.into())),
            // pnpm and Yarn do not read npm's other files.
            edit(
                &format!("{AGENT_HOME}/.npmrc"),
                Content::Section(format!("prefix={AGENT_HOME}/.local\n{}", self.registries.for_npm())),
            ),
            // npx fails if its prefix is missing.
            edit(&format!("{AGENT_HOME}/.local/lib/.keep"), Content::Text(String::new())),
        ];
        files.extend(self.locale.localtime());
        files
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    /// What `editor.sh` prints for `setting`, with no terminal, and these git settings and variables.
    fn edit(setting: &str, config: &str, exported: &[(&str, &str)]) -> String {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("editor"), include_str!("editor.sh")).unwrap();
        let mut sh = Command::new("sh");
        sh.args(["editor", setting, "a file"]).current_dir(&folder).env_clear().env("PATH", env!("PATH"));
        sh.envs([
            ("GIT_CONFIG_NOSYSTEM", "1"),
            ("GIT_CONFIG_PARAMETERS", config),
            ("GIT_EDITOR", "sh editor core.editor"),
        ]);
        let output = sh.envs(exported.iter().copied()).output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    }

    #[test]
    fn gits_editor_is_the_first_choice_that_is_installed() {
        let usual = [("VISUAL", "absent -w"), ("EDITOR", "echo usual")];
        assert_eq!(edit("core.editor", "'core.editor=echo own'", &usual), "own a file\n");
        assert_eq!(edit("core.editor", "'core.editor=\"/no such/code\" --wait'", &usual), "usual a file\n");
        assert_eq!(edit("sequence.editor", "'sequence.editor=absent' 'core.editor=echo own'", &[]), "own a file\n");
        assert_eq!(edit("sequence.editor", "", &[("GIT_EDITOR", "echo exported")]), "exported a file\n");
        assert!(edit("core.editor", "", &[]).starts_with("an editor needs a terminal"));
    }
}
