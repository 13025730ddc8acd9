//! Reads the process's environment, for the other crates to be given.

use crate::logging;
use anyhow::Result;
use sbx_base::env::Env;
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
        config_dir: dirs::config_dir(),
        state_dir: dirs::state_dir().or_else(dirs::data_dir),
        cache_dir: dirs::cache_dir(),
    }
}
