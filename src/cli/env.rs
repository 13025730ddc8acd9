//! Reads the process's environment, for the other crates to be given.

use sbx_base::env::Env;

pub fn read() -> Env {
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
