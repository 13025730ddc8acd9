//! The first file system of a guest: this executable as its init, its libraries, and a few modules.
//!
//! It is made afresh for every boot, so host and guest always speak the same protocol.

use crate::protocol::{INIT_MARKER, LOADER_VARIABLE, MODULES_FOLDER};
use anyhow::{Context, Result};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, ReadCache, elf};
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

const LIBRARIES: &str = "sbx-lib";

/// What the kernel must put in init's environment.
pub fn init_environment() -> String {
    let loader = inspect(Path::new("/proc/self/exe")).ok().and_then(|(_, loader)| loader);
    let loader = loader.map(|path| format!(" {LOADER_VARIABLE}={}", path.display())).unwrap_or_default();
    format!("{INIT_MARKER}=1 LD_LIBRARY_PATH=/{LIBRARIES}{loader}")
}

/// A `newc` cpio archive, in memory.
struct Cpio {
    file: File,
    folders: BTreeSet<PathBuf>,
}

impl Cpio {
    fn add(&mut self, path: &Path, mode: u32, size: u64, content: impl Read) -> io::Result<()> {
        if let Some(parent) = path.parent().filter(|parent| *parent != Path::new(""))
            && self.folders.insert(parent.into())
        {
            self.add(parent, 0o040755, 0, io::empty())?;
        }
        let name = path.to_string_lossy();
        let fields = [0, mode.into(), 0, 0, 1, 0, size, 0, 0, 0, 0, name.len() as u64 + 1, 0];
        self.file
            .write_all(format!("070701{}{name}\0", fields.map(|field| format!("{field:08x}")).concat()).as_bytes())?;
        self.align()?;
        io::copy(&mut content.take(size), &mut self.file)?;
        self.align()
    }

    fn align(&mut self) -> io::Result<()> {
        let position = self.file.stream_position()?;
        self.file.write_all(&[0; 3][..(position.next_multiple_of(4) - position) as usize])
    }

    fn add_file(&mut self, path: &Path, source: &Path) -> Result<()> {
        let file = File::open(source).with_context(|| format!("cannot read {}", source.display()))?;
        Ok(self.add(path, 0o100755, file.metadata()?.len(), file)?)
    }
}

pub fn build(modules: &Path) -> Result<File> {
    let file = rustix::fs::memfd_create("sbx-initramfs", rustix::fs::MemfdFlags::CLOEXEC)?.into();
    let mut cpio = Cpio { file, folders: BTreeSet::new() };
    let executable = Path::new("/proc/self/exe");
    let (loaded, interpreter) = inspect(executable).context("cannot read sbx's own executable")?;
    cpio.add(Path::new("init"), 0o100755, loaded, File::open(executable)?)?;
    if let Some(interpreter) = interpreter {
        cpio.add_file(interpreter.strip_prefix("/")?, &interpreter)?;
    }
    for (name, source) in libraries()? {
        cpio.add_file(&Path::new(LIBRARIES).join(name), &source)?;
    }
    for module in std::fs::read_dir(modules).with_context(|| format!("cannot read {}", modules.display()))? {
        let module = module?;
        cpio.add_file(&Path::new(MODULES_FOLDER).join(module.file_name()), &module.path())?;
    }
    cpio.add(Path::new("TRAILER!!!"), 0, 0, io::empty())?;
    cpio.file.rewind()?;
    Ok(cpio.file)
}

/// Tells this build of sbx from any other. A saved guest has its own as init, and speaks only that one's protocol.
pub fn build_id() -> Result<String> {
    let file = File::open("/proc/self/exe")?;
    let (stamp, data) = (file.metadata()?, &ReadCache::new(file));
    let header = elf::FileHeader64::<Endianness>::parse(data)?;
    let endian = header.endian()?;
    for segment in header.program_headers(endian, data)? {
        let Some(mut notes) = segment.notes(endian, data)? else { continue };
        while let Some(note) = notes.next()? {
            if note.name() == elf::ELF_NOTE_GNU && note.n_type(endian) == elf::NT_GNU_BUILD_ID {
                return Ok(hex::encode(note.desc()));
            }
        }
    }
    Ok(format!("{} {:?}", stamp.len(), stamp.modified()?))
}

/// How much of an executable is ever loaded, which leaves out its symbols, and its dynamic loader.
fn inspect(path: &Path) -> Result<(u64, Option<PathBuf>)> {
    let data = &ReadCache::new(File::open(path)?);
    let header = elf::FileHeader64::<Endianness>::parse(data)?;
    let (endian, mut loaded, mut interpreter) = (header.endian()?, 0, None);
    for segment in header.program_headers(endian, data)? {
        loaded = loaded.max(segment.p_offset(endian) + segment.p_filesz(endian));
        if let Some(path) = segment.interpreter(endian, data)? {
            interpreter = Some(String::from_utf8_lossy(path).into_owned().into());
        }
    }
    Ok((loaded, interpreter))
}

/// The libraries that this process has loaded, under the names by which they are asked for.
fn libraries() -> Result<BTreeSet<(String, PathBuf)>> {
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let library = |line: &str| {
        let path = Path::new(line[line.find('/')?..].trim_end_matches(" (deleted)"));
        let (stem, version) = path.file_name()?.to_str()?.split_once(".so.")?;
        let name = format!("{stem}.so.{}", version.split('.').next()?);
        stem.starts_with("lib").then(|| (name.clone(), path.with_file_name(name)))
    };
    Ok(maps.lines().filter_map(library).collect())
}
