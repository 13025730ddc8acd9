//! Looks into a package's file for what runs when it is installed. What a listing claims comes from the publisher, and may differ.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{deb, pypi};
use crate::{Ecosystem, PackageName};

/// So much of an archive is unpacked, and so much of one file in it is read. Past either, nothing is known.
const MAX_UNPACKED: u64 = 1 << 30;
const MAX_MANIFEST: u64 = 16 << 20;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Contents {
    /// Absent if it could not be read.
    pub has_scripts: Option<bool>,
    /// For PyPI, whose listings do not say.
    pub needs: Vec<PackageName>,
}

fn text(file: impl Read) -> Result<String> {
    let mut bytes = Vec::new();
    file.take(MAX_MANIFEST).read_to_end(&mut bytes)?;
    Ok(sbx_base::text::decode_lossy(&bytes).into())
}

/// The text of each of `names` that lies in the archive's top folder. Of two with one name, unpacking leaves the last.
fn top_files<const N: usize>(file: File, names: [&str; N]) -> Result<[Option<String>; N]> {
    let mut found = [const { None }; N];
    let mut archive = tar::Archive::new(sbx_base::decompress::reader(file)?.take(MAX_UNPACKED));
    for entry in archive.entries()? {
        let entry = entry?;
        let path = deb::tidy(&entry.path_bytes());
        if let Some(at) = names.iter().position(|name| path.split_once('/').is_some_and(|(_, rest)| rest == *name)) {
            found[at] = Some(text(entry)?);
        }
    }
    anyhow::ensure!(archive.into_inner().limit() > 0, "it is too large");
    Ok(found)
}

fn requirements(metadata: &str) -> Vec<PackageName> {
    let lines =
        metadata.lines().take_while(|line| !line.is_empty()).filter_map(|line| line.strip_prefix("Requires-Dist:"));
    lines.filter_map(pypi::requirement).collect()
}

fn npm(file: File) -> Result<bool> {
    let [manifest, native] = top_files(file, ["package.json", "binding.gyp"])?;
    let manifest: Value = serde_json::from_str(&manifest.context("it has no manifest")?)?;
    let has = |name| manifest["scripts"][name].as_str().is_some_and(|script| !script.trim().is_empty());
    Ok(["preinstall", "install", "postinstall"].into_iter().any(has)
        || (native.is_some() && manifest["gypfile"] != false))
}

/// A macro runs at build time too.
fn cargo(file: File) -> Result<bool> {
    let [manifest, script] = top_files(file, ["Cargo.toml", "build.rs"])?;
    let manifest: Value = toml::from_str(&manifest.context("it has no manifest")?)?;
    let build = &manifest["package"]["build"];
    let is_macro = ["proc-macro", "proc_macro"].iter().any(|key| manifest["lib"][key] == true);
    Ok(is_macro || if build.is_null() { script.is_some() } else { *build != false })
}

fn apt(file: File) -> Result<bool> {
    // The scripts come before the bulk.
    let mut start = Vec::new();
    file.take(MAX_MANIFEST).read_to_end(&mut start)?;
    let mut found = false;
    let mut count = 0;
    deb::read(&start, "control", |path, entry| {
        count += entry.size() + 512;
        found |= ["preinst", "postinst", "config"].contains(&path);
        anyhow::ensure!(count < MAX_UNPACKED, "it is too large");
        Ok(())
    })?;
    Ok(found)
}

/// The core metadata of a wheel or a source archive, and whether it has code that runs by itself.
///
/// A source archive is built by its own code. A wheel's `.pth` file may run at each start of Python.
pub fn python_metadata(name: &str, mut file: File) -> Result<(String, bool)> {
    let is_wheel = name.ends_with(".whl");
    if !is_wheel && !name.ends_with(".zip") {
        let [metadata] = top_files(file, ["PKG-INFO"]).unwrap_or_default();
        return Ok((metadata.unwrap_or_default(), true));
    }
    let is_metadata = |(top, rest): (&str, &str)| {
        if is_wheel { top.ends_with(".dist-info") && rest == "METADATA" } else { rest == "PKG-INFO" }
    };
    let mut archive = zip::ZipArchive::new(&mut file)?;
    let mut metadata = String::new();
    let mut has_scripts = !is_wheel;
    for index in 0..archive.len() {
        let path = String::from_utf8_lossy(archive.by_index_raw(index)?.name_raw()).into_owned();
        if path.ends_with(".pth") && (!path.contains('/') || path.contains(".data/p")) {
            has_scripts = true;
        } else if path.split_once('/').is_some_and(is_metadata) && metadata.is_empty() {
            metadata = text(archive.by_index(index)?)?;
        }
    }
    Ok((metadata, has_scripts))
}

impl Contents {
    /// `name` is the file's.
    pub fn of(ecosystem: Ecosystem, name: &str, mut file: File) -> Self {
        let scripts = |found: Result<bool>| found.map(|found| Self { has_scripts: Some(found), needs: Vec::new() });
        let read = match ecosystem {
            _ if file.rewind().is_err() => return Self::default(),
            Ecosystem::Npm => scripts(npm(file)),
            Ecosystem::Cargo => scripts(cargo(file)),
            Ecosystem::Apt => scripts(apt(file)),
            Ecosystem::Pypi if name.ends_with(".metadata") => {
                text(file).map(|text| Self { has_scripts: None, needs: requirements(&text) })
            }
            Ecosystem::Pypi => python_metadata(name, file)
                .map(|(metadata, has_scripts)| Self { has_scripts: Some(has_scripts), needs: requirements(&metadata) }),
        };
        read.unwrap_or_default()
    }
}
