//! Drops what is too old or too much, and leaves a record of that.

use crate::append::Writer;
use crate::{ALL, Event, Kind, Log, Settings, verify};
use anyhow::Result;
use std::path::Path;
use std::time::Duration;

const DAY: Duration = Duration::from_secs(24 * 3600);

fn is_older(path: &Path, age: Duration) -> bool {
    let modified = path.metadata().and_then(|found| found.modified());
    !age.is_zero() && modified.is_ok_and(|time| time.elapsed().is_ok_and(|elapsed| elapsed > age))
}

impl Log {
    /// Whole files go, the oldest first, and never the newest.
    pub fn trim(&self, sandbox: &str, settings: &Settings) -> Result<()> {
        let chain = self.chain(sandbox);
        let mut size = 0;
        let files = chain.files();
        let is_kept = |(newer, file): &(usize, &u64)| {
            size += chain.path(**file).metadata().map_or(0, |found| found.len());
            *newer == 0 || (size <= settings.max_size.0 && !is_older(&chain.path(**file), settings.keep.0))
        };
        let first = files.iter().rev().enumerate().take_while(is_kept).last().map(|(_, file)| *file);
        let Some(first) = first.filter(|first| *first > files[0]) else { return Ok(()) };
        let mut writer = Writer::open(chain, self.key()?)?;
        writer.head.first = writer.head.first.max(first);
        writer.write(&[Event::new(Kind::Log, "trimmed").with("first", first)])?;
        for file in files.into_iter().filter(|file| *file < first) {
            std::fs::remove_file(writer.chain.path(file))?;
        }
        Ok(())
    }

    /// Does that to all, at most once a day, and removes the logs of sandboxes that are long gone.
    pub fn expire(&self, settings: &Settings, exists: impl Fn(&str) -> bool) -> Result<()> {
        let mark = self.key_path.with_file_name("audit-expired");
        if mark.exists() && !is_older(&mark, DAY) {
            return Ok(());
        }
        std::fs::File::create(mark)?.set_modified(std::time::SystemTime::now())?;
        for name in self.names() {
            let chain = self.chain(&name);
            if name != ALL && !exists(&name) && is_older(&chain.head_path(), settings.keep.0) {
                self.record(ALL, &[Event::new(Kind::Log, verify::EXPIRED).with("log", &name)])?;
                // The head goes last, or a crash in between would look like tampering.
                let mut writer = Writer::open(chain, self.key()?)?;
                writer.head.first = writer.last() + 1;
                writer.save_head()?;
                for file in writer.chain.files() {
                    std::fs::remove_file(writer.chain.path(file))?;
                }
                std::fs::remove_dir_all(&writer.chain.folder)?;
            } else {
                self.trim(&name, settings)?;
            }
        }
        Ok(())
    }
}
