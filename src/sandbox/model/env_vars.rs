//! Environment variables for the guest, from `-e` and `--env-file`.

use anyhow::{Context as _, Result};
use sbx_base::env::Env;
use sbx_base::error::hinted;
use sbx_base::text::dotenv::{self, Assignment, check_name};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub type Variables = BTreeMap<String, String>;

/// The files in order, then the single assignments. A bare name takes the host's value, if it has one.
pub fn collect(env: &Env, files: &[PathBuf], assignments: &[String]) -> Result<Variables> {
    let mut entries = Vec::new();
    for file in files {
        entries.extend(read_file(file)?.into_iter().map(|one| (one.name, one.value.map(|(value, _)| value))));
    }
    for assignment in assignments {
        let (name, value) =
            assignment.split_once('=').map_or((assignment.as_str(), None), |(name, value)| (name, Some(value)));
        entries.push((check_name(name).context("cannot use -e")?, value.map(Into::into)));
    }
    let complete =
        |(name, value): (String, Option<String>)| value.or_else(|| env.var(&name)).map(|value| (name, value));
    Ok(entries.into_iter().filter_map(complete).collect())
}

pub fn read_file(file: &Path) -> Result<Vec<Assignment>> {
    let missing = || hinted(format!("{} does not exist", file.display()), "a file with one NAME=VALUE per line");
    dotenv::parse(&sbx_base::text::read(file)?.ok_or_else(missing)?).with_context(|| file.display().to_string())
}
