//! Downloads a kit's npm packages while its guest boots, and each while the guest unpacks the one before.

use super::builder_guest::as_root;
use super::layer_guest::{LayerBuilder, UNPACK};
use crate::machine::guest_client::Guest;
use anyhow::{Context, Result};
use sbx_base::decompress;
use sbx_kit::npm;
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::thread::Scope;

/// An archive that matches its checksum.
struct Archive {
    /// Of the kit's package that it belongs to.
    version: String,
    into: String,
    bytes: Vec<u8>,
}

pub(super) struct NpmDownloads {
    /// Absent if the downloads need not wait to hear whether the guest has musl.
    has_musl: Option<Sender<bool>>,
    /// `None` follows the last.
    archives: Receiver<Result<Option<Archive>>>,
}

impl NpmDownloads {
    /// Dropping the result ends the downloads, after the one that is under way.
    pub fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        builder: &'scope LayerBuilder<'_, '_>,
        packages: &'scope [npm::Package],
    ) -> Result<Self> {
        let must_ask = !packages.is_empty() && builder.beneath.manifest()?.image.is_some();
        let (has_musl, answer) = mpsc::channel();
        let (sender, archives) = mpsc::sync_channel(0);
        let registry = builder.npm();
        scope.spawn(move || {
            let Ok(has_musl) = (if must_ask { answer.recv() } else { Ok(false) }) else { return };
            let outcome = download(&registry, packages, has_musl, &sender);
            // Nobody listens if the install has failed already.
            let _ = sender.send(outcome.map(|()| None));
        });
        Ok(Self { has_musl: must_ask.then_some(has_musl), archives })
    }

    /// Returns the version of the first package.
    pub async fn unpack(&self, guest: &Guest) -> Result<Option<String>> {
        if let Some(has_musl) = &self.has_musl {
            has_musl.send(guest.output(as_root("ls /lib/ld-musl-*", "")).await.is_ok())?;
        }
        let mut first_version = None;
        while let Some(Archive { version, into, bytes }) = self.archives.recv().context("the downloads crashed")?? {
            let unpack = as_root(&format!("{UNPACK} --strip-components=1"), &into);
            guest.feed(unpack, decompress::reader(&bytes[..])?).await?;
            first_version.get_or_insert(version);
        }
        Ok(first_version)
    }
}

fn download(
    registry: &npm::Registry<'_>,
    packages: &[npm::Package],
    has_musl: bool,
    archives: &SyncSender<Result<Option<Archive>>>,
) -> Result<()> {
    for package in packages {
        let (version, downloads) = registry.resolve(package, has_musl)?;
        for download in downloads {
            let archive = Archive { version: version.clone(), bytes: registry.fetch(&download)?, into: download.into };
            if archives.send(Ok(Some(archive))).is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}
