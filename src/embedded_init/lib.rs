//! The guest's init, as the build script has embedded it. `docs/releasing.md` describes the two ways to build it.

#![allow(clippy::disallowed_methods, reason = "its tests run their own executable again")]

// The build script's modules, for their tests.
#[cfg(test)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "its own tests need Linux"))]
mod elf;
#[cfg(all(test, target_os = "linux"))]
mod libraries;

/// Init, and for a dynamically linked one its loader and libraries: the path of each in the initramfs, and its content.
pub type Files = &'static [(&'static str, &'static [u8])];

static INITS: &[(&str, Files)] = include!(concat!(env!("OUT_DIR"), "/inits.rs"));

/// For an architecture as Rust names it. Every build has those for its own.
pub fn files(architecture: &str) -> Option<Files> {
    INITS.iter().find(|(known, _)| *known == architecture).map(|(_, files)| *files)
}

/// Where the loader must look for those libraries.
pub const LIBRARY_FOLDER: &str = env!("SBX_INIT_LIBRARY_FOLDER");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn init_comes_with_its_loader_unless_it_is_static() {
        let files = files(std::env::consts::ARCH).unwrap();
        let content = |wanted: &str| files.iter().find(|(path, _)| *path == wanted).map(|(_, content)| *content);
        match elf::Executable::parse(content("init").unwrap()).unwrap().loader {
            Some(loader) => assert!(content(loader.trim_start_matches('/')).is_some(), "{loader} is missing"),
            None => assert_eq!(files.len(), 1),
        }
    }
}
