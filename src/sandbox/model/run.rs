//! `run.json`: what a running supervisor says of itself.

use sbx_base::versioned_file::Format;
use sbx_packages::Registries;
use sbx_vmm::BackendKind;
use serde::{Deserialize, Serialize};

/// It means something only while its supervisor holds the lock.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub backend: BackendKind,
    pub started: String,
    pub pids: Pids,
    pub registries: Registries,
}

#[derive(Serialize, Deserialize)]
pub struct Pids {
    pub supervisor: u32,
    pub vm: Option<u32>,
    pub file_server: Option<u32>,
}

impl Format for Run {
    const VERSION: u32 = 1;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_of_a_run_opens() {
        let fixtures = sbx_testing::Fixtures::new();
        let run = Run::load(&crate::stored_formats::fixture_sandbox(&fixtures, "demo").run_path()).unwrap().unwrap();
        assert_eq!((run.backend.name(), run.pids.supervisor, run.pids.vm), ("tcg", 29101, Some(29188)));
    }
}
