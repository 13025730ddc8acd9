//! A channel's `repodata.json`. It has hundreds of thousands of records, so only those that are asked for are parsed.

use anyhow::{Context, Result, ensure};
use rattler_conda_types::{PackageRecord, RepoDataRecord};
use serde::Deserialize;
use serde_json::value::RawValue;
use std::collections::HashMap;
use std::io::Read;
use std::ops::Range;
use url::Url;

/// Unpacked. conda-forge's largest is a fraction of that.
const MAX_INDEX: u64 = 2 << 30;

/// The packages of one platform, with those that fit all.
pub struct Index {
    subdirs: Vec<Subdir>,
}

struct Subdir {
    url: Url,
    text: String,
    /// By package: where `text` has each file's name, and its record.
    files: HashMap<String, Vec<[Range<usize>; 2]>>,
}

#[derive(Deserialize)]
struct Repodata<'a> {
    #[serde(borrow, default, rename = "packages")]
    bzip2: HashMap<&'a str, &'a RawValue>,
    #[serde(borrow, default, rename = "packages.conda")]
    conda: HashMap<&'a str, &'a RawValue>,
}

impl Subdir {
    fn parse(url: Url, packed: &[u8]) -> Result<Self> {
        let text = std::io::read_to_string(sbx_base::decompress::reader(packed)?.take(MAX_INDEX))?;
        ensure!((text.len() as u64) < MAX_INDEX, "it is over 2 GiB");
        let repodata: Repodata<'_> = serde_json::from_str(&text)?;
        let place = |part: &str| {
            let start = part.as_ptr().addr() - text.as_ptr().addr();
            start..start + part.len()
        };
        let mut files = HashMap::<String, Vec<_>>::new();
        for (file, record) in repodata.bzip2.into_iter().chain(repodata.conda) {
            // NAME-VERSION-BUILD. Anything else could lead to another folder or server.
            let is_plain = file.chars().all(|c| c.is_ascii_alphanumeric() || "._-+!".contains(c));
            if let Some(name) = file.rsplitn(3, '-').nth(2).filter(|_| is_plain) {
                files.entry(name.into()).or_default().push([place(file), place(record.get())]);
            }
        }
        Ok(Self { url, text, files })
    }

    fn record(&self, [file, record]: &[Range<usize>; 2]) -> Option<RepoDataRecord> {
        let file = &self.text[file.clone()];
        let package_record: PackageRecord = serde_json::from_str(&self.text[record.clone()]).ok()?;
        let url = self.url.join(file).ok()?;
        Some(RepoDataRecord { package_record, identifier: file.parse().ok()?, url, channel: None })
    }
}

impl Index {
    /// `platform` is conda's name for the guest's, such as `linux-64`.
    pub fn fetch(channel: &Url, platform: &str, download: impl Fn(&Url) -> Result<Vec<u8>>) -> Result<Self> {
        let fetch = |name: &str| {
            let folder = channel.join(&format!("{name}/"))?;
            let url = folder.join("repodata.json.zst")?;
            Subdir::parse(folder, &download(&url)?).with_context(|| format!("{url} is not a conda index"))
        };
        Ok(Self { subdirs: vec![fetch(platform)?, fetch("noarch")?] })
    }

    /// Without those that are malformed, or that have no checksum to check a download against.
    pub(crate) fn records(&self, name: &str) -> Vec<RepoDataRecord> {
        let all = self
            .subdirs
            .iter()
            .flat_map(|subdir| subdir.files.get(name).into_iter().flatten().filter_map(|places| subdir.record(places)));
        all.filter(|it| it.package_record.sha256.is_some() && it.package_record.name.as_normalized() == name).collect()
    }

    /// Each once, in no order.
    pub fn versions(&self, name: &str) -> Vec<String> {
        let mut all = Vec::from_iter(self.records(name).iter().map(|it| it.package_record.version.to_string()));
        all.sort();
        all.dedup();
        all
    }
}
