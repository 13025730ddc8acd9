//! What the build script needs to know of an ELF executable.

use anyhow::{Context, Result, bail, ensure};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, elf};

pub struct Executable<'a> {
    /// The start of the file, up to the last byte that is ever loaded. That leaves out its symbols.
    pub loaded: &'a [u8],
    /// The path of its dynamic loader, unless it is static.
    pub loader: Option<&'a str>,
    /// As Rust names it.
    pub architecture: &'static str,
}

impl<'a> Executable<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self> {
        let header = elf::FileHeader64::<Endianness>::parse(file).context("it is not a 64-bit ELF file")?;
        let endian = header.endian()?;
        ensure!(header.e_entry(endian) != 0, "it is not an executable");
        ensure!([elf::ELFOSABI_SYSV, elf::ELFOSABI_GNU].contains(&header.e_ident().os_abi), "it is not for Linux");
        let mut end = 0;
        let mut loader = None;
        for segment in header.program_headers(endian, file)? {
            end = end.max(segment.p_offset(endian).saturating_add(segment.p_filesz(endian)));
            if let Some(path) = segment.interpreter(endian, file)? {
                loader = Some(str::from_utf8(path)?);
            }
        }
        let architecture = match header.e_machine(endian) {
            elf::EM_X86_64 => "x86_64",
            elf::EM_AARCH64 => "aarch64",
            _ => bail!("it is for neither x86-64 nor arm64"),
        };
        Ok(Self { loaded: file.get(..end as usize).context("it is truncated")?, loader, architecture })
    }

    /// Refuses a file that could not run by itself in a guest.
    pub fn parse_static(file: &'a [u8]) -> Result<Self> {
        let executable = Self::parse(file)?;
        if let Some(loader) = executable.loader {
            bail!("it is linked dynamically, with the loader {loader}");
        }
        Ok(executable)
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use std::env::consts::ARCH;

    fn init() -> &'static [u8] {
        crate::files(ARCH).unwrap().iter().find(|(path, _)| *path == "init").unwrap().1
    }

    fn refusal(file: &[u8]) -> String {
        Executable::parse_static(file).err().unwrap().to_string()
    }

    #[test]
    fn what_follows_the_last_segment_is_left_out() {
        let with_symbols = [init(), b"symbols"].concat();
        assert!(Executable::parse(&with_symbols).unwrap().loaded == init());
    }

    #[test]
    fn the_architecture_is_the_one_that_it_was_built_for() {
        assert_eq!(Executable::parse(init()).unwrap().architecture, ARCH);
    }

    #[test]
    fn a_script_is_refused() {
        assert_eq!(refusal(b"#!/bin/sh\n"), "it is not a 64-bit ELF file");
    }

    #[test]
    fn another_architecture_is_refused() {
        let mut other = init().to_vec();
        other[18..20].copy_from_slice(&243_u16.to_le_bytes());
        assert_eq!(refusal(&other), "it is for neither x86-64 nor arm64");
    }

    #[test]
    fn a_truncated_file_is_refused() {
        assert_eq!(refusal(&init()[..init().len() - 1]), "it is truncated");
    }

    #[test]
    #[cfg(not(target_feature = "crt-static"))]
    fn a_dynamic_executable_is_refused() {
        let own = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        assert!(refusal(&own).starts_with("it is linked dynamically"));
    }
}
