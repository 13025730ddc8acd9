//! Counts a secret's requests, across sandboxes and restarts.

use anyhow::Result;
use sbx_base::versioned_file::{self, Format};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub struct Budget {
    path: PathBuf,
    id: String,
    pub requests: u64,
}

/// `spent.json`. It is apart from the store, so that a request is no change of settings.
#[derive(Default, Serialize, Deserialize)]
struct Spent {
    requests: BTreeMap<String, u64>,
}

impl Format for Spent {
    const VERSION: u32 = 1;
}

impl Budget {
    pub(crate) fn new(folder: &Path, id: &str, requests: u64) -> Self {
        Self { path: folder.join("spent.json"), id: id.into(), requests }
    }

    pub fn spent(&self) -> Result<u64> {
        Ok(Spent::load(&self.path)?.and_then(|spent| spent.requests.get(&self.id).copied()).unwrap_or(0))
    }

    /// False if nothing is left. The request is on disk before it is sent.
    pub(crate) fn spend(&self) -> Result<bool> {
        let _lock = versioned_file::lock_file(&self.path.with_extension("lock"))?;
        let mut spent = Spent::load(&self.path)?.unwrap_or_default();
        let count = spent.requests.entry(self.id.clone()).or_default();
        if *count >= self.requests {
            return Ok(false);
        }
        *count += 1;
        spent.save(&self.path).map(|()| true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_spenders_share_one_budget() {
        let folder = tempfile::tempdir().unwrap();
        let spend = || (0..4).filter(|_| Budget::new(folder.path(), "a", 10).spend().unwrap()).count();
        let spent: usize =
            std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(spend)).map(|thread| thread.join().unwrap()))
                .iter()
                .sum();
        assert_eq!((spent, Budget::new(folder.path(), "b", 1).spent().unwrap()), (10, 0));
    }
}
