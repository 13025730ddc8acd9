//! The first file system of a guest: the init that is embedded in sbx, and a few kernel modules.
//!
//! It is made afresh for every boot, so host and guest always speak the same protocol.

use anyhow::{Context, Result};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, ReadCache, elf};
use sbx_base::arch::Arch;
use sbx_base::error::hinted;
use sbx_embedded_init::{Files, LIBRARY_FOLDER};
use sbx_protocol::{INIT_MARKER, INIT_VERBOSE, MODULES_FOLDER};
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

const FOLDER_MODE: u32 = 0o040755;
const FILE_MODE: u32 = 0o100755;

/// The environment variables that the kernel must give init. It logs details if this process does.
pub fn init_environment() -> String {
    let mut environment = format!("{INIT_MARKER}=1 LD_LIBRARY_PATH={LIBRARY_FOLDER}");
    if tracing::enabled!(target: "sbx_init", tracing::Level::DEBUG) {
        environment += &format!(" {INIT_VERBOSE}=1");
    }
    environment
}

/// A `newc` cpio archive.
#[derive(Default)]
struct Cpio {
    bytes: Vec<u8>,
    folders: BTreeSet<PathBuf>,
}

impl Cpio {
    /// Adds the folders above `path` too, since the kernel makes none by itself.
    fn add(&mut self, path: &Path, mode: u32, content: &[u8]) {
        if let Some(parent) = path.parent().filter(|parent| *parent != Path::new(""))
            && self.folders.insert(parent.into())
        {
            self.add(parent, FOLDER_MODE, &[]);
        }
        let name = path.to_string_lossy();
        // Inode, mode, owner, group, links, time, size, four device numbers, the name's size, and a checksum.
        let fields = [0, mode as usize, 0, 0, 1, 0, content.len(), 0, 0, 0, 0, name.len() + 1, 0];
        let header = format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat());
        for part in [header.as_bytes(), content] {
            self.bytes.extend_from_slice(part);
            self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
        }
    }

    fn finish(mut self) -> Vec<u8> {
        self.add(Path::new("TRAILER!!!"), 0, &[]);
        self.bytes
    }
}

/// Fails if this build of sbx cannot run a guest of that architecture.
pub fn init_files(arch: Arch) -> Result<Files> {
    sbx_embedded_init::files(arch.machine()).ok_or_else(|| {
        let hint = format!("a release, or build sbx with `SBX_INIT=$(packaging/build-init.sh {arch})`");
        hinted(format!("this sbx was built without an init for {arch} guests"), hint)
    })
}

pub fn build(arch: Arch, modules: &Path) -> Result<Vec<u8>> {
    let mut cpio = Cpio::default();
    for (path, content) in init_files(arch)? {
        cpio.add(Path::new(path), FILE_MODE, content);
    }
    for module in fs::read_dir(modules).with_context(|| format!("cannot read {}", modules.display()))? {
        let module = module?;
        let content = fs::read(module.path()).with_context(|| format!("cannot read {}", module.path().display()))?;
        cpio.add(&Path::new(MODULES_FOLDER).join(module.file_name()), FILE_MODE, &content);
    }
    Ok(cpio.finish())
}

/// Tells this build of sbx from any other. A saved guest has that build's init, and speaks only its protocol.
pub fn build_id() -> Result<String> {
    let file = sbx_host::process::own_executable_file()?;
    let metadata = file.metadata()?;
    // The linker's id is better, since a copy of the executable has the same.
    match linker_build_id(&ReadCache::new(file)) {
        Some(id) => Ok(hex::encode(id)),
        None => Ok(format!("{} {:?}", metadata.len(), metadata.modified()?)),
    }
}

/// `None` if the linker wrote none, or the executable is not ELF.
fn linker_build_id(data: &ReadCache<File>) -> Option<&[u8]> {
    let header = elf::FileHeader64::<Endianness>::parse(data).ok()?;
    let endian = header.endian().ok()?;
    for segment in header.program_headers(endian, data).ok()? {
        let Some(mut notes) = segment.notes(endian, data).ok()? else { continue };
        while let Some(note) = notes.next().ok()? {
            if note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID {
                return Some(note.desc());
            }
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The name and the content of each entry.
    fn entries(mut archive: &[u8]) -> Vec<(&str, &[u8])> {
        let mut entries = Vec::new();
        while !archive.is_empty() {
            let field =
                |index: usize| usize::from_str_radix(str::from_utf8(&archive[6 + 8 * index..][..8]).unwrap(), 16);
            let name_end = 110 + field(11).unwrap();
            let start = name_end.next_multiple_of(4);
            let end = start + field(6).unwrap();
            entries.push((str::from_utf8(&archive[110..name_end - 1]).unwrap(), &archive[start..end]));
            archive = &archive[end.next_multiple_of(4)..];
        }
        entries
    }

    #[test]
    fn the_archive_has_init_and_then_the_modules_in_their_folder() {
        let modules = tempfile::tempdir().unwrap();
        fs::write(modules.path().join("00-a.ko"), "module").unwrap();
        let archive = build(Arch::HOST, modules.path()).unwrap();
        let entries = entries(&archive);
        assert!(init_files(Arch::HOST).unwrap().iter().all(|file| entries.contains(file)));
        assert!(entries.ends_with(&[("modules", b""), ("modules/00-a.ko", b"module"), ("TRAILER!!!", b"")]));
    }
}
