//! `sbx doctor --report`: versions, settings and logs for a bug report.
//!
//! It is made to be posted, so it takes only what is known to hold no secret.

use super::doctor::{Health, Status};
use crate::config::Config;
use crate::model::sandbox::Sandbox;
use crate::model::store::Store;
use anyhow::Result;
use sbx_base::env::Env;
use sbx_base::home::Home;
use sbx_base::text;
use std::path::Path;

/// The checks whose errors quote a line of the user's files, or an environment variable.
const QUOTING_CHECKS: [&str; 4] = ["settings", "policy", "registries", "keys"];
/// The keys of `config.toml` whose text is shown. Of the others, only numbers and switches are.
const PLAIN_KEYS: &str = "auth backend disk disk_reserve idle keep large_upload max_copies max_disks max_size \
    max_tokens max_upload max_write memory package_cache timeout undo_limit";
const PLAIN_VARIABLES: [&str; 7] =
    ["SBX_ARCH", "SBX_BACKEND", "SBX_CACHE_DIR", "SBX_HOME", "SBX_LOG", "SBX_PORTABLE", "TERM"];
/// Of these, only whether they are set.
const OTHER_VARIABLES: [&str; 6] =
    ["ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "SSL_CERT_DIR", "SSL_CERT_FILE"];
const LOG_LINES: usize = 200;
const REMOVED_SANDBOXES: usize = 3;

pub fn bug_report(env: &Env, health: &Health) -> Result<String> {
    let home = Home::locate(env)?;
    let mut sections = vec![
        section("Versions", versions()),
        section("Checks", checks(health)),
        section("Environment variables", variables(env)),
        section("config.toml", config(&home)),
    ];
    let store = Store::new(&home);
    for sandbox in store.list()? {
        sections.push(section(&format!("Sandbox {}", sandbox.name), describe(&sandbox)));
    }
    for log in store.kept_logs("log")?.iter().take(REMOVED_SANDBOXES) {
        let name = log.file_stem().unwrap_or_default().display();
        sections.push(section(&format!("Removed sandbox {name}"), vec![log_tail(log)]));
    }
    Ok(text::printable(&sbx_secret_scan::detectors::redact(sections.join("\n"))))
}

fn section(heading: &str, lines: Vec<String>) -> String {
    format!("## {heading}\n\n{}\n", lines.join("\n"))
}

fn versions() -> Vec<String> {
    let host = format!("{} {} {}", std::env::consts::OS, sbx_host::system::kernel_version(), std::env::consts::ARCH);
    vec![format!("sbx {}", env!("CARGO_PKG_VERSION")), host]
}

fn checks(health: &Health) -> Vec<String> {
    let line = |check: &super::doctor::Check| {
        let may_quote = check.status != Status::Ok && QUOTING_CHECKS.contains(&check.name);
        let detail = if may_quote { "(left out; `sbx doctor` shows it)" } else { &check.detail };
        format!("{:?} {}: {detail}", check.status, check.name)
    };
    health.checks.iter().map(line).collect()
}

fn variables(env: &Env) -> Vec<String> {
    let is_set = |name: &&str| env.non_empty(name).or(env.non_empty(&name.to_lowercase())).is_some();
    let plain = PLAIN_VARIABLES.into_iter().filter_map(|name| Some(format!("{name}={}", env.var(name)?)));
    plain.chain(OTHER_VARIABLES.into_iter().filter(is_set).map(|name| format!("{name} is set"))).collect()
}

fn config(home: &Home) -> Vec<String> {
    let content = text::read(&home.config.join("config.toml")).ok().flatten().unwrap_or_default();
    match content.parse() {
        // Only loading it shows that a key is sbx's, and that a size is a size.
        Ok(table) if Config::load(home).is_ok() => settings("", &table),
        _ => vec!["(left out, since it does not load)".into()],
    }
}

fn settings(prefix: &str, table: &toml::Table) -> Vec<String> {
    let mut lines = Vec::new();
    for (key, value) in table {
        let is_plain = PLAIN_KEYS.split_whitespace().any(|plain| plain == key.replace('-', "_"));
        match value {
            toml::Value::Table(inner) => lines.extend(settings(&format!("{prefix}{key}."), inner)),
            toml::Value::Array(items) => lines.push(format!("{prefix}{key} has {}", text::count(items.len(), "item"))),
            toml::Value::String(_) if !is_plain => lines.push(format!("{prefix}{key} is set")),
            _ => lines.push(format!("{prefix}{key} = {value}")),
        }
    }
    lines
}

fn describe(sandbox: &Sandbox) -> Vec<String> {
    let mut lines = vec![format!("state: {}", sandbox.state())];
    match sandbox.spec() {
        Ok(spec) => {
            let kits = Vec::from_iter(spec.kits.refs().iter().map(|kit| kit.name.as_str()));
            lines.push(format!("kits: {}", kits.join(", ")));
            lines.push(format!("size: {} vCPUs, {}; backend: {:?}", spec.cpus, spec.memory, spec.backend));
            lines.push(format!("clone: {}; auth: {:?}", spec.clone.is_some(), spec.auth_mode()));
        }
        Err(_) => lines.push("its sandbox.json cannot be read".into()),
    }
    lines.push(log_tail(&sandbox.system_log_path()));
    lines
}

fn log_tail(path: &Path) -> String {
    // A sandbox that has never started has no log.
    let log = std::fs::read(path).unwrap_or_default();
    format!("system log:{}", text::tail(&log, LOG_LINES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_the_config_only_plain_values_are_shown() {
        let config = "cpus = 2\nmax-write = '1g'\nenv = ['A=canary']\n[registries]\nnpm = 'https://a.test/canary'";
        let mut lines = settings("", &config.parse().unwrap());
        lines.sort();
        assert_eq!(lines, ["cpus = 2", "env has 1 item", "max-write = \"1g\"", "registries.npm is set"]);
    }

    #[test]
    fn nothing_is_shown_of_a_config_that_does_not_load() {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::under(folder.path());
        std::fs::create_dir_all(&home.config).unwrap();
        let shown = |content: &str| {
            std::fs::write(home.config.join("config.toml"), content).unwrap();
            config(&home).join("\n")
        };
        assert_eq!(shown("memory = '1g'"), "memory = \"1g\"");
        for broken in ["memory = 'canary'", "backend = 'canary'", "canary = 1", "[audit]\ncanary = true", "canary"] {
            assert!(!shown(broken).contains("canary"), "{broken}");
        }
    }

    #[test]
    fn of_a_proxy_variable_only_the_name_is_shown() {
        let set = [("https_proxy", "http://me:canary@a.test"), ("SBX_API_TOKEN", "canary"), ("SBX_BACKEND", "tcg")];
        let env = Env { variables: set.map(|(name, value)| (name.into(), value.into())).into(), ..Env::default() };
        assert_eq!(variables(&env), ["SBX_BACKEND=tcg", "HTTPS_PROXY is set"]);
    }
}
