//! Debian's archive: a signed index, and packages that match it.

mod catalogue;
pub mod dpkg;
mod release;
pub mod stanza;

pub use catalogue::{Catalogue, Package};

use crate::download::Downloader;
use anyhow::{Context, Result, anyhow};
use release::{DEBIAN_KEYS, Release};
use sbx_base::arch::Arch;
use sbx_base::progress::{Progress, Step};
use sbx_net::HostNetwork;
use sbx_packages::Registries;
use sbx_packages::registries::{apt_list_path, security_archive, seen_from_guest};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use url::Url;

pub use sbx_packages::DEBIAN_SUITE as SUITE;
const MAX_RELEASE: u64 = 4 << 20;
const PARALLEL_DOWNLOADS: usize = 16;

struct Index {
    archive: Url,
    suite: String,
    release: Vec<u8>,
    packages: String,
}

pub struct Archive {
    pub arch: Arch,
    downloader: Downloader,
    indexes: Vec<Index>,
    /// Packages wait here until the build is done, so that an interrupted one need not fetch them again.
    downloads: PathBuf,
}

fn component(arch: Arch) -> String {
    format!("main/binary-{arch}")
}

fn suites<'a>(registries: &'a Registries, release: &'a str) -> impl Iterator<Item = (&'a Url, String)> {
    let main = registries.apt.iter().map(|url| (url, release.to_owned()));
    main.chain(registries.apt_security.iter().map(move |url| (url, format!("{release}-security"))))
}

/// The guest's apt sources.
pub fn sources(registries: &Registries, release: &str) -> String {
    let keys = "/usr/share/keyrings/debian-archive-keyring.gpg";
    let source = |(url, suite)| {
        format!("Types: deb\nURIs: {}\nSuites: {suite}\nComponents: main\nSigned-By: {keys}\n\n", seen_from_guest(url))
    };
    suites(registries, release).map(source).collect()
}

impl Archive {
    pub fn open(
        arch: Arch,
        registries: &Registries,
        network: &HostNetwork,
        downloads: &Path,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let downloader = Downloader::new(network);
        let step = progress.step("Reading Debian's package index", None);
        let indexes = suites(registries, SUITE).map(|(url, suite)| Index::fetch(&downloader, url, suite, arch, &*step));
        let indexes = indexes.collect::<Result<_>>()?;
        Ok(Self { arch, downloader, indexes, downloads: downloads.into() })
    }

    /// Adds the security archive that apt's own package gives as its example, and returns its URL.
    pub fn add_usual_security(&mut self, progress: &dyn Progress) -> Result<Url> {
        let step = progress.step("Reading the index of Debian's security updates", None);
        let mut examples = String::new();
        sbx_packages::deb::read(&self.download(&self.catalogue().get("apt")?, &*step)?, "data", |path, entry| {
            if path.starts_with("usr/share/doc/apt/examples/") && path.contains("sources") {
                entry.read_to_string(&mut examples)?;
            }
            Ok(())
        })?;
        let url = security_archive(&examples).context("apt's package names no security archive")?;
        self.indexes.push(Index::fetch(&self.downloader, &url, format!("{SUITE}-security"), self.arch, &*step)?);
        Ok(url)
    }

    pub fn catalogue(&self) -> Catalogue<'_> {
        Catalogue::new(self.indexes.iter().map(|index| (&index.archive, index.packages.as_str())))
    }

    /// What `apt update` would leave in the guest, by path.
    pub fn apt_lists(&self) -> impl Iterator<Item = (String, &[u8])> {
        self.indexes.iter().flat_map(|index| {
            let path = |file: &str| apt_list_path(&seen_from_guest(&index.archive), &index.suite, file);
            [
                (path("InRelease"), &index.release[..]),
                (path(&format!("{}/Packages", component(self.arch))), index.packages.as_bytes()),
            ]
        })
    }

    /// Downloads the packages side by side, and hands each to `unpack`. The results keep their order.
    pub fn fetch<T: Send>(
        &self,
        packages: &[Package<'_>],
        label: &str,
        progress: &dyn Progress,
        unpack: impl Fn(&Package<'_>, &[u8]) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let step = progress.step(label, Some(packages.iter().map(|package| package.expected().size).sum()));
        let mut queue: Vec<_> = packages.iter().enumerate().collect();
        queue.sort_by_key(|(_, package)| std::cmp::Reverse(package.expected().size));
        let next = AtomicUsize::new(0);
        let work = || {
            let mut done = Vec::new();
            while let Some(&(place, package)) = queue.get(next.fetch_add(1, Ordering::Relaxed)) {
                let unpack =
                    |deb: Vec<u8>| unpack(package, &deb).with_context(|| format!("cannot unpack {}", package.name));
                let result = self.download(package, &*step).and_then(unpack);
                done.push((place, result.inspect_err(|_| next.store(queue.len(), Ordering::Relaxed))?));
            }
            anyhow::Ok(done)
        };
        let mut results = Vec::new();
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..PARALLEL_DOWNLOADS).map(|_| scope.spawn(work)).collect();
            for worker in workers {
                results.extend(worker.join().map_err(|_| anyhow!("unpacking crashed"))??);
            }
            anyhow::Ok(())
        })?;
        results.sort_by_key(|(place, _)| *place);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }

    fn download(&self, package: &Package<'_>, step: &dyn Step) -> Result<Vec<u8>> {
        let expected = package.expected();
        let path = self.downloads.join(format!("{}_{}", package.name, self.arch));
        if let Some(kept) = std::fs::read(&path).ok().filter(|bytes| expected.matches(bytes)) {
            step.advance(expected.size);
            return Ok(kept);
        }
        let bytes = self.downloader.checked(&package.url()?, &expected, step)?;
        sbx_base::home::create_private(&self.downloads)?;
        std::fs::write(&path, &bytes).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(bytes)
    }
}

impl Index {
    fn fetch(downloader: &Downloader, archive: &Url, suite: String, arch: Arch, step: &dyn Step) -> Result<Self> {
        let component = component(arch);
        let url = archive.join(&format!("dists/{suite}/InRelease"))?;
        let release = downloader.unchecked(&url, MAX_RELEASE)?;
        let verified = Release::verify(&release, DEBIAN_KEYS, &suite, time::OffsetDateTime::now_utc());
        let expected =
            verified.with_context(|| format!("cannot trust {url}"))?.file(&format!("{component}/Packages.xz"))?;
        // The copy under its hash cannot change while a mirror is being updated, but not every mirror has it.
        let get = |file: &str| downloader.checked(&url.join(&format!("{component}/{file}"))?, &expected, step);
        let compressed = get(&format!("by-hash/SHA256/{}", expected.sha256)).or_else(|_| get("Packages.xz"))?;
        let mut packages = String::new();
        sbx_base::decompress::reader(&compressed[..])?.read_to_string(&mut packages)?;
        Ok(Self { archive: archive.clone(), suite, release, packages })
    }
}
