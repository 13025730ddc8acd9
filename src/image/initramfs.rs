//! The first file system of a guest: this executable as its init, its libraries, and a few modules.
//!
//! It is made afresh for every boot, so host and guest always speak the same protocol.

use anyhow::{Context, Result};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, ReadCache, elf};
use sbx_protocol::{INIT_MARKER, MODULES_FOLDER};
use std::collections::BTreeSet;
use std::ffi::{CStr, OsStr, c_int, c_void};
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const LIBRARIES: &str = "sbx-lib";

/// What the kernel must put in init's environment.
pub fn init_environment() -> String {
    format!("{INIT_MARKER}=1 LD_LIBRARY_PATH=/{LIBRARIES}")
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
    if let Some(interpreter) = &interpreter {
        cpio.add_file(interpreter.strip_prefix("/")?, interpreter)?;
    }
    for library in shared_objects().iter().filter(|path| Some(*path) != interpreter.as_ref()) {
        let name = library.file_name().with_context(|| format!("{} is no library", library.display()))?;
        cpio.add_file(&Path::new(LIBRARIES).join(name), library)?;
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

/// The paths by which the loader opened this process's libraries, and its own. Each ends in the name that was asked for.
/// That is often a link, and only the loader knows it: on Fedora, `libgcc_s.so.1` leads to `libgcc_s-15-20250425.so.1`.
#[allow(unsafe_code)]
fn shared_objects() -> Vec<PathBuf> {
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader describes one object, and passes on the vector below, which nothing else is using.
        let (name, paths) = unsafe { ((*object).dlpi_name, &mut *paths.cast::<Vec<PathBuf>>()) };
        if !name.is_null() {
            // SAFETY: it is a C string, which lasts for this call.
            let name = unsafe { CStr::from_ptr(name) }.to_bytes();
            // The executable has no name here, and the kernel's vDSO no path.
            if name.contains(&b'/') {
                paths.push(OsStr::from_bytes(name).into());
            }
        }
        0
    }
    let mut paths = Vec::new();
    // SAFETY: `note` takes the pointer for what it is, and does not keep it.
    unsafe { libc::dl_iterate_phdr(Some(note), std::ptr::from_mut::<Vec<PathBuf>>(&mut paths).cast()) };
    paths
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    const LIBRARY: &str = "libgcc_s.so.1";
    const IS_RERUN: &str = "SBX_TEST_LINKED_LIBRARY";

    /// The test runs itself again for each layout, since only a new process loads its libraries anew.
    #[test]
    fn a_library_behind_a_link_is_packed_under_the_name_that_is_asked_for() {
        let loaded = shared_objects().into_iter().find(|path| path.ends_with(LIBRARY)).unwrap();
        if std::env::var_os(IS_RERUN).is_some() {
            let mut archive = Vec::new();
            build(tempfile::tempdir().unwrap().path()).unwrap().read_to_end(&mut archive).unwrap();
            let entry = format!("{LIBRARIES}/{LIBRARY}\0");
            assert!(loaded.is_symlink() && memchr::memmem::find(&archive, entry.as_bytes()).is_some());
            return;
        }
        // As Fedora names it, and as glibc named its own before 2.34.
        for file in ["libgcc_s-15-20250425.so.1", "libgcc_s-2.31.so"] {
            let folder = tempfile::tempdir().unwrap();
            std::fs::copy(&loaded, folder.path().join(file)).unwrap();
            std::os::unix::fs::symlink(file, folder.path().join(LIBRARY)).unwrap();
            let mut rerun = Command::new(std::env::current_exe().unwrap());
            rerun.arg("a_library_behind_a_link").env(IS_RERUN, "1").env("LD_LIBRARY_PATH", folder.path());
            let report = String::from_utf8(rerun.output().unwrap().stdout).unwrap();
            assert!(report.contains("ok. 1 passed"), "{file}: {report}");
        }
    }
}
