//! Keeps OCI images in the cache, each as a base of its own.

use crate::Environment;
use anyhow::{Context, Result};
use sbx_base::error::hinted;
use sbx_base::versioned_file::Format;
use sbx_image::oci::{self, Source};
use sbx_image::{Base, Manifest, import};
use std::fs::File;
use std::time::SystemTime;

impl Environment<'_> {
    /// A registry is asked only for an image that is not in the cache, or to `refresh` it. A file is always read.
    pub fn image_base(&self, source: &Source, refresh: bool) -> Result<Base> {
        let may_be_kept = !refresh && matches!(source, Source::Registry(_));
        if let Some(base) = may_be_kept.then(|| self.cache.pulled(source)).flatten() {
            return Ok(base);
        }
        sbx_base::home::create_private(&self.home.cache)?;
        let found = oci::fetch(source, &self.home.cache, self.progress)?;
        if !found.is_image() {
            return Err(hinted(format!("{source} is not an image"), "if it is a kit, pass it with --kit"));
        }
        let debian = self.prepare_base()?;
        let manifest = debian.manifest()?;
        let base = self.cache.image(source, &found.digest, &manifest);
        self.cache.fill(&base.0, self.progress, |scratch| {
            let new = Base(scratch.into());
            let origin = import::build(source, found, &debian, &new, self.progress);
            let image = Some(origin.with_context(|| format!("cannot use {source}"))?);
            // The same image always gives the same disk, so kits' layers still fit after it was pruned.
            let id = base.0.file_name().unwrap_or_default().to_string_lossy().into();
            Manifest { id, image, ..manifest }.save(&new.manifest_path())
        })?;
        // A tag can go back to an image that it had before.
        let _ = File::open(&base.0).and_then(|folder| folder.set_modified(SystemTime::now()));
        Ok(base)
    }
}
