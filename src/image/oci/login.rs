//! The login for a registry, from wherever `docker login` put it.

use super::documents;
use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use oci_spec::distribution::Reference;
use sbx_base::env::Env;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

pub enum Login {
    /// The value of an `Authorization` header.
    Basic(String),
    /// An OAuth refresh token, for the registry's token service.
    Identity(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Settings {
    auths: BTreeMap<String, Stored>,
    creds_store: String,
    cred_helpers: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    auth: String,
    #[serde(alias = "Username")]
    username: String,
    #[serde(alias = "Secret")]
    password: String,
    identitytoken: String,
}

impl Stored {
    fn login(&self) -> Option<Login> {
        let Self { auth, username, password, identitytoken } = self;
        Some(match (auth.trim(), username.as_str()) {
            _ if !identitytoken.is_empty() => Login::Identity(identitytoken.clone()),
            (_, "<token>") => Login::Identity(password.clone()),
            ("", "") => return None,
            ("", _) => Login::Basic(format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))),
            (auth, _) => Login::Basic(format!("Basic {auth}")),
        })
    }
}

pub fn settings_path(env: &Env) -> Option<PathBuf> {
    let chosen = env.non_empty("DOCKER_CONFIG").map(PathBuf::from);
    Some(chosen.or_else(|| Some(env.home_dir.as_ref()?.join(".docker")))?.join("config.json"))
}

/// `text` is that of Docker's `config.json`.
pub fn find(text: &str, reference: &Reference) -> Result<Option<Login>> {
    // A parser's message could quote a password.
    let settings: Settings = serde_json::from_str(text).ok().context("Docker's config.json cannot be read")?;
    let name = reference.registry();
    let host = reference.resolve_registry();
    let is_ours = |key: &&String| {
        let key = key.split_once("://").map_or(key.as_str(), |(_, rest)| rest).split('/').next().unwrap_or_default();
        key.eq_ignore_ascii_case(name) || key.eq_ignore_ascii_case(host)
    };
    let own = settings.cred_helpers.iter().find(|(key, _)| is_ours(key)).map(|(_, helper)| helper);
    let stored = settings.auths.iter().filter(|(key, _)| is_ours(key)).find_map(|(_, stored)| stored.login());
    // Docker keeps its default registry's login under the URL of an older protocol.
    let key = if name == host { name.to_owned() } else { format!("https://{host}/v1/") };
    match own.unwrap_or(&settings.creds_store).as_str() {
        "" => Ok(stored),
        helper => match run_helper(helper, &key) {
            Ok(None) | Err(_) if stored.is_some() => Ok(stored),
            output => output,
        },
    }
}

fn run_helper(helper: &str, key: &str) -> Result<Option<Login>> {
    let program = format!("docker-credential-{helper}");
    ensure!(!helper.contains('/'), "`{helper}` is not the name of a credential helper");
    let mut command = Command::new(&program);
    // Not in the workspace, where a guest may have left settings for it.
    command.arg("get").current_dir("/").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    if let Some(mut input) = child.stdin.take() {
        // A helper may exit without reading it. Its exit status then says how it went.
        let _ = input.write_all(key.as_bytes());
    }
    let output = child.wait_with_output()?;
    if !output.status.success() {
        // The helpers' protocol has no other sign for this.
        if String::from_utf8_lossy(&output.stdout).contains("credentials not found") {
            return Ok(None);
        }
        tracing::warn!(program, status = %output.status, "a credential helper failed");
        bail!("{program} failed ({})", output.status);
    }
    // A parser's message could quote a password.
    let stored = documents::parse::<Stored>(&output.stdout, "output").ok();
    Ok(stored.with_context(|| format!("the output of {program} cannot be read"))?.login())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn a_login_is_found_only_for_its_own_registry() {
        let default: Reference = "alpine".parse().unwrap();
        let text = json!({"credHelpers": {"c.test": "no-such-helper"}, "auths": {
            format!("https://{}/v1/", default.resolve_registry()): {"auth": "ZGVmYXVsdA=="},
            "a.test:5000": {"username": "u", "password": "p"},
            "b.test": {"auth": "eDo=", "identitytoken": "refresh"},
        }});
        let found = |name: &str| {
            find(&text.to_string(), &name.parse().unwrap())
                .map(|login| login.map(|(Login::Basic(text) | Login::Identity(text))| text))
        };
        assert_eq!(found("alpine").unwrap().unwrap(), "Basic ZGVmYXVsdA==");
        assert_eq!(found("a.test:5000/x").unwrap().unwrap(), "Basic dTpw");
        assert_eq!(found("b.test/x").unwrap().unwrap(), "refresh");
        assert!(found("a.test/x").unwrap().is_none() && found("b.test.evil.test/x").unwrap().is_none());
        assert!(found("c.test/x").unwrap_err().to_string().contains("docker-credential-no-such-helper"));
    }
}
