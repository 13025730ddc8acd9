//! Gives a sandbox its MCP servers: an entry in the agent's settings, and a launcher in the guest or a gate on the host.

use super::effective_policy::Sources;
use crate::model::env_vars::Variables;
use crate::{Environment, Spec};
use anyhow::Result;
use sbx_base::text::shell_word;
use sbx_kit::{Kit, Values};
use sbx_mcp::{Catalog, Place, Program, Server};
use sbx_net::Destination;
use sbx_policy::{Effect, Policy};
use sbx_protocol::{Content, FileEdit};
use sbx_proxy::{Access, Gate};
use sbx_secrets::{Broker, Grant, Store};
use std::collections::BTreeMap;
use std::path::Path;

const LAUNCHERS: &str = "/etc/sbx/mcp/";

impl Spec {
    pub fn mcp_servers<'a>(&'a self, all: &'a Catalog) -> impl Iterator<Item = (&'a String, &'a Server)> {
        all.selected(if self.untrusted { Some(&[]) } else { self.mcp.as_deref() })
    }
}

impl Environment<'_> {
    /// What `--mcp` selects. With no names, all that there are now or later.
    pub(crate) fn select_mcp(&self, typed: &[String]) -> Result<Option<Vec<String>>> {
        let all = Catalog::open(&Catalog::path(&self.home))?;
        let mut names = typed.iter().map(|name| sbx_mcp::name(name)).collect::<Result<Vec<_>>>()?;
        names.retain(|name| name != sbx_mcp::NONE);
        names.iter().try_for_each(|name| all.get(name).map(drop))?;
        Ok((!typed.is_empty()).then_some(names))
    }
}

/// `guests` is what the guest itself has. `store` is that of all sandboxes, with its folder.
pub fn gates(
    spec: &Spec,
    sources: &Sources,
    guests: &Access,
    store: (&Store, &Path),
) -> Result<BTreeMap<String, Gate>> {
    let mut gates = BTreeMap::new();
    let is_permitted = |name: &str, server: &Server| {
        sources.org.permits(|| super::org_policy::server_question(name, &server.place)).is_ok()
    };
    for (name, server) in
        spec.mcp_servers(&sources.mcp).filter(|(name, server)| sources.allows_agent() && is_permitted(name, server))
    {
        let access = match &server.place {
            Place::Guest { .. } => continue,
            Place::Host { .. } => Access::default(),
            Place::Remote { url, token } => {
                let (mut rules, _) = sources.rules(spec, &guests.registries, &[])?;
                let origin = format!("the MCP server {name}");
                rules.extend(
                    sbx_mcp::entry(Effect::Allow, url).iter().flat_map(|it| it.rules(&origin, &|_| Vec::new())),
                );
                let secret = sbx_mcp::secret_name(name);
                let token = token.as_ref().and_then(|token| {
                    let record = store.0.secrets.get(&secret).filter(|record| record.id == token.id)?;
                    let mut grant = record.grant(&secret, store.1, |source| Grant::bearer(&secret, Vec::new(), source));
                    grant.bind(Destination::of_host_url(url)?.into(), Some(token.scheme.clone()));
                    Some(grant.into())
                });
                Access {
                    policy: Policy::new(rules).under(&sources.org),
                    broker: Broker { grants: Vec::from_iter(token) },
                    ..guests.clone()
                }
            }
        };
        gates.insert(name.clone(), Gate { server: server.clone(), access: access.into() });
    }
    Ok(gates)
}

/// Agents hand their servers few variables, and without these none could use HTTPS or a secret.
fn launcher(program: &Program, variables: &Variables) -> String {
    let all = program.env.iter().chain(variables).map(|(name, value)| shell_word(format!("{name}={value}")));
    format!("#!/bin/sh\nexec env {} sh -c {}\n", Vec::from_iter(all).join(" "), shell_word(&program.command))
}

pub fn files(spec: &Spec, kit: &Kit, all: &Catalog, variables: &Variables) -> Vec<FileEdit> {
    let (mut files, mut entries) = (Vec::new(), serde_json::Map::new());
    for (name, server) in spec.mcp_servers(all) {
        let values =
            [("command", format!("{LAUNCHERS}{name}")), ("url", format!("http://{}/{name}", sbx_mcp::GATEWAY))];
        if let Place::Guest { program, .. } = &server.place {
            let content = Content::Own { text: launcher(program, variables), mode: 0o755, only_if_missing: false };
            files.push(FileEdit { path: values[0].1.clone(), content });
        }
        if let Some(form) = &kit.mcp {
            let entry = if let Place::Guest { .. } = server.place { &form.stdio } else { &form.remote };
            entries.insert(name.clone(), Values(&values).value(entry));
        }
    }
    let marks = vec![LAUNCHERS.into(), sbx_mcp::GATEWAY.into()];
    let settings =
        kit.mcp.as_ref().map(|form| (&form.file, Content::Entries { table: form.key.clone(), marks, entries }));
    files.extend(settings.map(|(path, content)| Values(&[]).edit(path, &content)));
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launcher_keeps_values_as_text_and_placeholders_win() {
        let env = [("A", "it's $(id)"), ("KEY", "mine")].map(|(name, value)| (name.into(), value.into())).into();
        let program = Program { command: "echo \"$A\" '$A' $KEY".into(), env };
        let script = launcher(&program, &[("KEY".into(), "placeholder".into())].into());
        let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
        assert_eq!(output.stdout, b"it's $(id) $A placeholder\n");
    }
}
