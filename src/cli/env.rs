//! Reads the process's environment, for the other crates to be given.

use crate::logging;
use anyhow::Result;
use sbx_base::env::Env;
use std::path::PathBuf;
use std::sync::OnceLock;

static ENV: OnceLock<Env> = OnceLock::new();

pub fn env() -> &'static Env {
    ENV.get_or_init(read)
}

/// Must precede any use of [`env`]. `-v` stands for `SBX_LOG=debug`, so a supervisor that this command starts follows it too.
pub fn init(is_verbose: bool) {
    ENV.get_or_init(|| {
        let mut env = read();
        if is_verbose && env.non_empty(logging::VARIABLE).is_none() {
            env.variables.insert(logging::VARIABLE.into(), "debug".into());
        }
        env
    });
}

/// Listing and stopping sandboxes need no settings, so a broken `config.toml` does not get in their way.
pub fn store() -> Result<sbx_sandbox::Store> {
    Ok(sbx_sandbox::Store::new(&sbx_base::home::Home::locate(env())?))
}

fn read() -> Env {
    Env {
        variables: std::env::vars_os().collect(),
        current_dir: std::env::current_dir().ok(),
        executable: std::env::current_exe().ok(),
        home_dir: dirs::home_dir(),
        config_dir: base_dir("XDG_CONFIG_HOME", ".config"),
        state_dir: base_dir("XDG_STATE_HOME", ".local/state"),
        cache_dir: base_dir("XDG_CACHE_HOME", ".cache"),
    }
}

/// By XDG's rules on macOS too. Its own would mix settings with state, and let the system purge images in use.
fn base_dir(variable: &str, in_home: &str) -> Option<PathBuf> {
    let chosen = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    chosen.or_else(|| Some(dirs::home_dir()?.join(in_home)))
}
