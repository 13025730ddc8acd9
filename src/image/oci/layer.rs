//! A layer, which is fetched and checked when it is first needed.

use super::blob::{Limited, Slice};
use super::digest::Digest;
use super::{MAX_IMAGE, Store, too_large};
use anyhow::{Context, Result, anyhow};
use sbx_base::progress::Step;
use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

const ATTEMPTS: u32 = 3;

pub struct Layer {
    pub media_type: String,
    /// As it is stored.
    pub size: u64,
    pub(super) digest: Digest,
    /// In an older `docker save` file, which has digests only of uncompressed content.
    pub(super) saved_as: Option<String>,
    pub(super) store: Arc<Store>,
    pub(super) scratch: PathBuf,
    /// A copy of our own, since a file in a workspace could change after it was checked.
    pub(super) checked: OnceLock<Slice>,
}

impl Layer {
    /// Its content, decompressed. No byte comes before the digest has been checked.
    pub fn open(&self) -> Result<Box<dyn Read>> {
        Ok(self.fetch(None)?.plain()?)
    }

    /// Does the slow part of [`Self::open`] ahead of it.
    pub fn prefetch(&self, step: &dyn Step) -> Result<()> {
        self.fetch(Some(step)).map(drop)
    }

    fn fetch(&self, step: Option<&dyn Step>) -> Result<&Slice> {
        if let Some(slice) = self.checked.get() {
            return Ok(slice);
        }
        let fetched = self.download(step).and_then(|file| {
            let slice = Slice::whole(file)?;
            let inner = if self.saved_as.is_some() { slice.plain()? } else { Box::new(slice.clone()) };
            self.digest.check(Limited { inner, left: MAX_IMAGE.0, message: too_large(MAX_IMAGE) })?;
            Ok(slice)
        });
        let slice = fetched.context("cannot read a layer")?;
        Ok(self.checked.get_or_init(|| slice))
    }

    /// A download that breaks off goes on from there, for as long as it gets further.
    fn download(&self, step: Option<&dyn Step>) -> Result<File> {
        std::fs::create_dir_all(&self.scratch)?;
        let mut file = tempfile::tempfile_in(&self.scratch)?;
        let mut done = 0;
        let mut failures = 0;
        let name = self.saved_as.clone().unwrap_or(self.digest.path());
        let mut buffer = vec![0; 256 << 10];
        while done < self.size {
            let mut rest = self.store.blob(&self.digest, &name, done)?.take(self.size - done);
            let before = done;
            // A read that fails ends this attempt, as an early end does.
            while let Ok(length @ 1..) = rest.read(&mut buffer) {
                io::Write::write_all(&mut file, &buffer[..length])?;
                done += length as u64;
                if let Some(step) = step {
                    step.advance(length as u64);
                }
            }
            failures += u32::from(done - before < 1 << 20);
            if done < self.size && failures >= ATTEMPTS {
                return Err(anyhow!("{} ends after {done} of its {} bytes", self.digest, self.size));
            }
            if done < self.size {
                tracing::info!(digest = %self.digest, done, size = self.size, "resuming the download of a layer");
            }
        }
        Ok(file)
    }
}
