//! The `${...}` variables of `devcontainer.json`. None is ever read from the host's environment.

use super::is_variable_name;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::Path;

/// Of all that variables add to a file's values.
const MAX_EXPANSION: usize = 1 << 20;

#[derive(Clone)]
pub struct Variables {
    folder_on_host: String,
    workspace: String,
    bytes_left: Cell<usize>,
}

impl Variables {
    pub fn new(folder: &Path, workspace_in_guest: &str) -> Self {
        let folder_on_host = folder.to_string_lossy().into();
        Self { folder_on_host, workspace: workspace_in_guest.into(), bytes_left: Cell::new(MAX_EXPANSION) }
    }

    /// For the few values that are paths on the host.
    pub fn for_host_paths(&self) -> Self {
        Self { workspace: self.folder_on_host.clone(), ..self.clone() }
    }

    /// `None` if `text` needs one of the host's variables, or cannot be passed to a program.
    ///
    /// `${containerEnv:NAME}` is taken from `container_env`, and becomes `${NAME}` if it is not there. With no
    /// `container_env`, nothing would expand that later.
    pub fn substitute(&self, mut text: &str, container_env: Option<&BTreeMap<String, String>>) -> Option<String> {
        let mut result = String::new();
        while let Some((before, after)) = text.split_once("${")
            && let Some((expression, rest)) = after.split_once('}')
        {
            let value = self.value(expression, container_env)?;
            self.bytes_left.set(self.bytes_left.get().checked_sub(value.len())?);
            result.extend([before, &value]);
            text = rest;
        }
        Some(result + text).filter(|result| !result.contains('\0'))
    }

    fn value(&self, expression: &str, container_env: Option<&BTreeMap<String, String>>) -> Option<String> {
        let mut parts = expression.splitn(3, ':');
        Some(match (parts.next()?, parts.next(), parts.next()) {
            ("localEnv" | "env", Some(_), default) => default?.into(),
            ("containerEnv", Some(name), _) if is_variable_name(name) => {
                container_env?.get(name).cloned().unwrap_or_else(|| format!("${{{name}}}"))
            }
            ("containerWorkspaceFolder" | "localWorkspaceFolder", None, _) => self.workspace.clone(),
            ("containerWorkspaceFolderBasename" | "localWorkspaceFolderBasename", None, _) => {
                self.workspace.trim_end_matches('/').rsplit('/').next()?.into()
            }
            ("devcontainerId", None, _) => sbx_base::hash::sha256(self.folder_on_host.as_bytes()),
            // It is the shell's.
            _ => format!("${{{expression}}}"),
        })
    }
}
