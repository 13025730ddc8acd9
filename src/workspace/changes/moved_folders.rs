//! Rewrites the paths in an event log, after shared folders have moved.

use super::event_log::EVENT_LOG_FILE;
use crate::path_key::PathKey;
use anyhow::{Context, Result};
use serde_json::Value;
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Each folder's old path and its new one. The innermost folder that holds a path decides.
pub struct Renames(pub Vec<(PathBuf, PathBuf)>);

impl Renames {
    pub fn apply(&self, path: &Path) -> Option<PathBuf> {
        let holders = self.0.iter().filter(|(old, _)| path.starts_with(old));
        let (old, new) = holders.max_by_key(|(old, _)| old.as_os_str().len())?;
        Some(PathBuf::from_iter(new.join(path.strip_prefix(old).ok()?).components()))
    }

    /// Every absolute path in an event is a [`PathKey`] of the host's, in each version of the format.
    fn rewrite(&self, value: &mut Value) -> Result<()> {
        match value {
            Value::String(text) if text.starts_with('/') => {
                if let Some(new) = self.apply(&serde_json::from_value::<PathKey>(value.clone())?) {
                    *value = serde_json::to_value(PathKey(new))?;
                }
                Ok(())
            }
            Value::Array(items) => items.iter_mut().try_for_each(|item| self.rewrite(item)),
            Value::Object(fields) => {
                for (name, mut field) in std::mem::take(fields) {
                    let mut name = Value::String(name);
                    self.rewrite(&mut name)?;
                    self.rewrite(&mut field)?;
                    fields.insert(serde_json::from_value(name)?, field);
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Writes the event log of the folder `from`, if it has one, into the folder `to`. No file server may be running.
    pub fn copy_ledger(&self, from: &Path, to: &Path) -> Result<()> {
        let old = match File::open(from.join(EVENT_LOG_FILE)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            other => other.context("cannot read the record of changes")?,
        };
        let mut new =
            BufWriter::new(File::options().write(true).create_new(true).mode(0o600).open(to.join(EVENT_LOG_FILE))?);
        for line in BufReader::new(old).split(b'\n') {
            let line = line?;
            match serde_json::from_slice::<Value>(&line) {
                Ok(mut event) => {
                    self.rewrite(&mut event)?;
                    // A space at the start marks what the user did.
                    new.write_all(&line[..line.len() - line.trim_ascii_start().len()])?;
                    serde_json::to_writer(&mut new, &event)?;
                }
                // A crash has torn it, and readers skip it.
                Err(_) => new.write_all(&line)?,
            }
            new.write_all(b"\n")?;
        }
        Ok(new.into_inner()?.sync_all()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_follow_their_innermost_folder_and_all_else_stays() {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let old =
            "{\"a\":[\"/p/app\",\"/p/app/x%25\",\"/p/app2/x\"]}\n {\"b\":\"/p/app/in/y\",\"/q/k\":\"/q/z\"}\n{\"torn\n";
        std::fs::write(from.path().join(EVENT_LOG_FILE), old).unwrap();
        let pairs = [("/p/app", "/q"), ("/q", "/p/app"), ("/p/app/in", "/p/app/in")];
        Renames(pairs.map(|(old, new)| (old.into(), new.into())).into()).copy_ledger(from.path(), to.path()).unwrap();
        assert_eq!(
            std::fs::read_to_string(to.path().join(EVENT_LOG_FILE)).unwrap(),
            "{\"a\":[\"/q\",\"/q/x%25\",\"/p/app2/x\"]}\n {\"b\":\"/p/app/in/y\",\"/p/app/k\":\"/p/app/z\"}\n{\"torn\n"
        );
    }
}
