//! Joins packages into one tar archive, with their files as conda would install them.

use crate::Package;
use crate::prefix::{replace_in_binary, replace_in_text};
use anyhow::{Context, Result, bail, ensure};
use rattler_conda_types::package::{FileMode, LinkJson, NoArchLinks, PathsJson};
use sbx_base::error::hinted;
use std::collections::HashMap;
use std::io::{Cursor, Read, Write};
use std::path::{Path, PathBuf};
use tar::{Archive, Builder, EntryType, Header};

/// Of one package, unpacked.
const MAX_CONTENT: u64 = 8 << 30;
/// A file in which the prefix is replaced is held in memory.
const MAX_IN_MEMORY: u64 = 1 << 30;
/// It is left out. Rust's is most of its package.
const MANUALS: &str = "share/doc";

/// One folder of packages in the making.
pub struct Environment<W: Write> {
    archive: Builder<W>,
    /// Where the guest unpacks it.
    prefix: String,
    /// Beneath that, if one of its packages is Python.
    site_packages: Option<PathBuf>,
}

/// What a package's `info/` folder says.
#[derive(Default)]
struct Info {
    paths: Option<PathsJson>,
    link: Option<LinkJson>,
}

/// Visits the tar archive that has a package's `info` or its `pkg` files. The older format has one for both.
fn with_part<T>(bytes: &[u8], part: &str, visit: impl FnOnce(Archive<&mut dyn Read>) -> Result<T>) -> Result<T> {
    if bytes.starts_with(b"BZh") {
        return visit(Archive::new(&mut bzip2::bufread::MultiBzDecoder::new(bytes).take(MAX_CONTENT)));
    }
    let mut zip = zip::ZipArchive::new(Cursor::new(bytes))?;
    for number in 0..zip.len() {
        let file = zip.by_index(number)?;
        if file.name_raw().starts_with(format!("{part}-").as_bytes()) {
            return visit(Archive::new(&mut sbx_base::decompress::reader(file)?.take(MAX_CONTENT)));
        }
    }
    bail!("it has no {part} archive")
}

fn read_info(mut archive: Archive<&mut dyn Read>) -> Result<Info> {
    let mut info = Info::default();
    for entry in archive.entries()? {
        let entry = entry?;
        match &*entry.path_bytes() {
            b"info/paths.json" => info.paths = serde_json::from_slice(&read_whole(entry)?)?,
            b"info/link.json" => info.link = serde_json::from_slice(&read_whole(entry)?)?,
            _ => {}
        }
    }
    Ok(info)
}

fn read_whole(mut entry: tar::Entry<'_, impl Read>) -> Result<Vec<u8>> {
    ensure!(entry.size() <= MAX_IN_MEMORY, "{} is over 1 GiB", entry.path()?.display());
    let mut content = Vec::new();
    entry.read_to_end(&mut content)?;
    Ok(content)
}

/// For a file of root's, which only root can write.
fn header(kind: EntryType, mode: u32, mtime: u64, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(if mode & 0o111 == 0 { 0o644 } else { 0o755 });
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(mtime);
    header.set_size(size);
    header
}

impl<W: Write> Environment<W> {
    /// For these `packages`, which are then added one by one.
    pub fn new(output: W, prefix: &str, packages: &[Package]) -> Self {
        let site_packages = packages.iter().find(|package| package.name == "python").map(|python| {
            let series = Vec::from_iter(python.version.split('.').take(2)).join(".");
            format!("lib/python{series}/site-packages").into()
        });
        Self { archive: Builder::new(output), prefix: prefix.into(), site_packages }
    }

    /// Checks the downloaded `bytes` against the index first. Returns the names of the programs that it has in `bin/`.
    pub fn add(&mut self, package: &Package, bytes: &[u8]) -> Result<Vec<String>> {
        if sbx_base::hash::sha256(bytes) != package.sha256 {
            let problem = format!("{} {} does not match its checksum", package.name, package.version);
            return Err(hinted(problem, "run this again, or set `conda` under [registries] in config.toml"));
        }
        let paths = self.add_files(package, bytes).with_context(|| format!("cannot unpack {}", package.url))?;
        let programs = paths.iter().filter(|path| path.parent() == Some(Path::new("bin")));
        Ok(programs.filter_map(|path| Some(path.file_name()?.to_str()?.into())).collect())
    }

    pub fn finish(self) -> Result<W> {
        Ok(self.archive.into_inner()?)
    }

    fn place(&self, package: &Package, path: &Path) -> PathBuf {
        let moves = [("site-packages", self.site_packages.as_deref()), ("python-scripts", Some(Path::new("bin")))];
        let mut moved = moves.into_iter().filter_map(|(from, to)| Some(to?.join(path.strip_prefix(from).ok()?)));
        moved.next().filter(|_| package.is_noarch_python).unwrap_or(path.into())
    }

    fn add_files(&mut self, package: &Package, bytes: &[u8]) -> Result<Vec<PathBuf>> {
        let info = with_part(bytes, "info", read_info)?;
        let listed = info.paths.context("it does not list its files")?.paths;
        let listed = HashMap::<_, _>::from_iter(listed.into_iter().map(|it| (it.relative_path, it.prefix_placeholder)));
        let mut added = with_part(bytes, "pkg", |mut archive| {
            let mut added = Vec::new();
            for entry in archive.entries()? {
                let entry = entry?;
                let Some(placeholder) = listed.get(&*entry.path()?) else { continue };
                let path = self.place(package, &entry.path()?);
                if path.starts_with(MANUALS) {
                    continue;
                }
                let kind = entry.header().entry_type();
                // Python checks its bytecode by the time of the source.
                let mut header = header(kind, entry.header().mode()?, entry.header().mtime()?, entry.size());
                match (entry.link_name()?, placeholder) {
                    (Some(target), _) if kind.is_symlink() => self.archive.append_link(&mut header, &path, target)?,
                    (Some(target), _) if kind.is_hard_link() => {
                        let target = self.place(package, &target);
                        self.archive.append_link(&mut header, &path, target)?;
                    }
                    _ if !kind.is_file() => continue,
                    (_, Some(built)) if !built.placeholder.is_empty() && !built.placeholder.contains('\0') => {
                        let mut content = read_whole(entry)?;
                        match built.file_mode {
                            FileMode::Binary => replace_in_binary(&mut content, &built.placeholder, &self.prefix)?,
                            FileMode::Text => content = replace_in_text(&content, &built.placeholder, &self.prefix),
                        }
                        header.set_size(content.len() as u64);
                        self.archive.append_data(&mut header, &path, &content[..])?;
                    }
                    _ => self.archive.append_data(&mut header, &path, entry)?,
                }
                added.push(path);
            }
            Ok(added)
        })?;
        if let Some(LinkJson { noarch: NoArchLinks::Python(python), .. }) = info.link {
            for entry_point in python.entry_points {
                let path = Path::new("bin").join(&entry_point.command);
                let script = format!(
                    "#!{}/bin/python\nimport sys\nimport {module}\nif __name__ == '__main__':\n    sys.exit({}())\n",
                    self.prefix,
                    format_args!("sys.modules['{}'].{}", entry_point.module, entry_point.function),
                    module = entry_point.module,
                );
                let mut header = header(EntryType::Regular, 0o755, 0, script.len() as u64);
                self.archive.append_data(&mut header, &path, script.as_bytes())?;
                added.push(path);
            }
        }
        Ok(added)
    }
}
