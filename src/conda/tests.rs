//! A small channel in memory, from its index to the files that a guest gets.

use crate::{Environment, Index, Package, Query};
use anyhow::Result;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::{Cursor, Read, Write};

const BUILT_IN: &str = "/a/long/folder/in/which/it/was/built";

fn tar(files: &[(&str, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o4777);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path, content.as_bytes()).unwrap();
    }
    archive.into_inner().unwrap()
}

/// In the format that the file's name says.
fn pack(file: &str, files: &[(&str, &str)], entry_points: &[&str]) -> Vec<u8> {
    let listed = files.iter().map(|(path, content)| {
        let mode = if content.contains('\0') { "binary" } else { "text" };
        json!({"_path": path, "path_type": "hardlink", "file_mode": mode, "prefix_placeholder": BUILT_IN})
    });
    let paths = json!({"paths_version": 1, "paths": Vec::from_iter(listed)}).to_string();
    let link = json!({"noarch": {"type": "python", "entry_points": entry_points}, "package_metadata_version": 1});
    let link = link.to_string();
    let info = [("info/paths.json", &*paths), ("info/link.json", &*link)];
    let mut packed = Vec::new();
    if file.ends_with(".tar.bz2") {
        let whole = tar(&[files, &info].concat());
        bzip2::read::BzEncoder::new(&whole[..], Default::default()).read_to_end(&mut packed).unwrap();
        return packed;
    }
    let mut zip = zip::ZipWriter::new(Cursor::new(packed));
    for (part, files) in [("pkg", files), ("info", &info)] {
        zip.start_file(format!("{part}-a.tar.zst"), zip::write::SimpleFileOptions::default()).unwrap();
        zip.write_all(&zstd::encode_all(&tar(files)[..], 1).unwrap()).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

#[derive(Default)]
struct Channel {
    records: BTreeMap<String, Value>,
    files: BTreeMap<String, Vec<u8>>,
}

impl Channel {
    fn add(&mut self, file: &str, depends: &[&str], files: &[(&str, &str)], entry_points: &[&str]) {
        let bytes = pack(file, files, entry_points);
        let parts = Vec::from_iter(file.rsplitn(3, '-'));
        let record = json!({
            "name": parts[2], "version": parts[1], "build": "0", "build_number": 0, "depends": depends,
            "sha256": sbx_base::hash::sha256(&bytes), "size": bytes.len(),
            "noarch": if entry_points.is_empty() { json!(false) } else { json!("python") },
        });
        self.records.insert(file.into(), record);
        self.files.insert(file.into(), bytes);
    }

    fn sample() -> Self {
        let mut channel = Self::default();
        let binary = format!("\0{BUILT_IN}/lib\0end");
        channel.add("python-3.12.1-0.tar.bz2", &["gcc_impl_linux-64"], &[("bin/python", &binary)], &[]);
        channel.add("python-3.13.0-0.conda", &["__glibc >=3"], &[], &[]);
        let module = [("site-packages/app.py", BUILT_IN)];
        channel.add("my-app-1.0-0.conda", &["python >=3"], &module, &["app = app:main"]);
        channel
    }

    fn index(&self) -> Index {
        let download = |url: &url::Url| {
            let records = if url.path().contains("noarch") { json!({}) } else { json!(self.records) };
            Ok(zstd::encode_all(json!({"packages.conda": records}).to_string().as_bytes(), 1)?)
        };
        Index::fetch(&"https://conda.test/channel/".parse().unwrap(), "linux-64", download).unwrap()
    }

    fn solve(&self, spec: &str) -> Result<Vec<Package>> {
        self.index().solve(&Query { specs: &[spec.into()], provided: &["gcc_impl_*".into()], glibc: "2.41" })
    }

    fn install(&self, spec: &str) -> Result<BTreeMap<String, (u32, String)>> {
        let packages = self.solve(spec)?;
        let mut environment = Environment::new(Vec::new(), "/opt/x", &packages);
        for package in &packages {
            environment.add(package, &self.files[package.url.path().rsplit('/').next().unwrap()])?;
        }
        let archive = environment.finish()?;
        let read = |entry: tar::Entry<'_, &[u8]>| {
            let path = entry.path().unwrap().display().to_string();
            (path, (entry.header().mode().unwrap(), std::io::read_to_string(entry).unwrap()))
        };
        Ok(tar::Archive::new(&archive[..]).entries()?.map(|entry| read(entry.unwrap())).collect())
    }
}

#[test]
fn the_newest_that_fits_the_guest_is_chosen_without_what_it_provides() {
    let mut chosen = Vec::from_iter(Channel::sample().solve("my-app").unwrap().into_iter().map(|it| it.version));
    chosen.sort();
    assert_eq!(chosen, ["1.0", "3.12.1"]);
    assert!(Channel::sample().solve("python ==3.13.0").is_err());
}

#[test]
fn files_of_both_formats_arrive_for_their_new_folder() {
    let files = Channel::sample().install("my-app").unwrap();
    assert_eq!(Vec::from_iter(files.keys()), ["bin/app", "bin/python", "lib/python3.12/site-packages/app.py"]);
    assert_eq!(files["lib/python3.12/site-packages/app.py"], (0o755, "/opt/x".into()));
    assert!(files["bin/app"].1.starts_with("#!/opt/x/bin/python\n"));
    let binary = &files["bin/python"].1;
    assert!(binary.starts_with("\0/opt/x/lib\0") && binary.ends_with("\0end") && binary.len() == BUILT_IN.len() + 9);
}

#[test]
fn a_download_that_differs_from_the_index_is_refused() {
    let mut channel = Channel::sample();
    channel.files.insert("my-app-1.0-0.conda".into(), pack("a.conda", &[("bin/app", "other")], &[]));
    assert!(sbx_base::error::causes(&channel.install("my-app").unwrap_err()).contains("checksum"));
    assert!(channel.install("python").is_ok());
}

#[test]
fn a_record_with_no_checksum_or_a_path_for_a_name_is_left_out() {
    let mut channel = Channel::sample();
    channel.add("//other.test/python-3.9-0.conda", &[], &[], &[]);
    channel.add("python-3.8-0.conda", &[], &[], &[]);
    channel.records.get_mut("python-3.8-0.conda").unwrap()["sha256"] = Value::Null;
    assert_eq!(channel.index().versions("python"), ["3.12.1", "3.13.0"]);
    assert!(channel.index().versions("//other.test/python").is_empty());
}
