//! SSH into a guest with no listening port: the client's proxy command runs an sshd there, for that one connection.

use crate::file_ops::delete;
use anyhow::{Context as _, Result};
use sbx_base::env::Env;
use sbx_base::error::{Hinted, hinted};
use sbx_base::home::Home;
use sbx_base::versioned_file;
use sbx_protocol::Exec;
use std::path::PathBuf;
use std::process::{Command, Stdio};

/// After a sandbox's name, it makes a host name.
pub const SUFFIX: &str = ".sbx";
pub const NO_CLIENT: &str = "install OpenSSH's client";
/// An editor starts ssh without the user's shell.
const PASSED_ON: [&str; 5] = ["SBX_HOME", "SBX_CACHE_DIR", "SBX_BACKEND", "XDG_CONFIG_HOME", "XDG_STATE_HOME"];

pub struct Ssh(PathBuf);

impl Ssh {
    /// Makes sbx's own key, the first time.
    pub fn open(home: &Home) -> Result<Self> {
        let ssh = Self(home.state.join("ssh"));
        let _lock = versioned_file::lock_folder(&ssh.0, || ())?;
        if !ssh.0.join("key.pub").exists() {
            // ssh-keygen would ask before it overwrites what an interrupted run left.
            delete(&ssh.0.join("key"))?;
            let mut keygen = Command::new("ssh-keygen");
            keygen
                .args(["-q", "-t", "ed25519", "-N", "", "-C", "sbx", "-f"])
                .arg(ssh.0.join("key"))
                .stdin(Stdio::null());
            let made = keygen.status().context("cannot run ssh-keygen").hint(NO_CLIENT)?;
            anyhow::ensure!(made.success(), "ssh-keygen failed");
        }
        Ok(ssh)
    }

    fn quoted(&self, file: &str) -> Result<String> {
        let path = self.0.join(file).to_string_lossy().into_owned();
        if path.contains(['"', '\n', '%', '$', '\\', '*', '?', '[']) {
            return Err(hinted(format!("ssh cannot be told of {path}"), "an SBX_HOME with a plainer name"));
        }
        Ok(format!("\"{path}\""))
    }

    /// Whatever else the user's settings say, a guest gets neither their agent nor their display.
    /// It is reached through its owner's socket, so its host key proves nothing more.
    pub fn entry(&self, env: &Env) -> Result<String> {
        let variables = PASSED_ON.iter().filter_map(|name| Some(format!("{name}={}", env.var(name)?)));
        let words = Vec::from_iter(variables.chain([env.executable()?.to_string_lossy().into()]));
        let command = shlex::try_join(words.iter().map(String::as_str))?.replace('%', "%%");
        Ok(format!(
            "Host *{SUFFIX}
    User agent
    ProxyCommand env {command} ssh --stdio '%n'
    IdentityFile {}
    IdentitiesOnly yes
    PreferredAuthentications publickey
    ForwardAgent no
    ForwardX11 no
    StrictHostKeyChecking no
    UserKnownHostsFile /dev/null
    LogLevel ERROR
",
            self.quoted("key")?
        ))
    }

    pub fn write_entry(&self, env: &Env) -> Result<PathBuf> {
        let path = self.0.join("config");
        versioned_file::write(&path, self.entry(env)?.as_bytes()).map(|()| path)
    }

    /// At the top of the user's settings, where the first value wins. Returns their path.
    pub fn install(&self, env: &Env) -> Result<PathBuf> {
        let folder = env.home_dir()?.join(".ssh");
        sbx_base::home::create_private(&folder).and_then(|()| self.write_entry(env))?;
        let path = folder.join("config");
        let line = format!("Include {}", self.quoted("config")?);
        let old = sbx_base::text::read(&path)?.unwrap_or_default();
        if !old.lines().any(|known| known.trim() == line) {
            versioned_file::write(&path, format!("{line}\n{old}").as_bytes())?;
        }
        Ok(path)
    }

    /// Speaks SSH on its standard streams.
    pub fn server(&self) -> Result<Exec> {
        let key = std::fs::read_to_string(self.0.join("key.pub"))?;
        Ok(Exec {
            command: ["sh", "-ec", include_str!("sshd.sh"), "sh", key.trim()].map(Into::into).into(),
            ..Exec::default()
        })
    }
}
