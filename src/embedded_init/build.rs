//! Puts the guest's init in `OUT_DIR`, for the library to embed.
//!
//! `SBX_INIT` lists static builds. Unless one is for the target's architecture, this script is that init: it links `sbx-init` as a build dependency, runs it
//! when it finds itself the first process of a guest, and embeds its own executable with the libraries that it has
//! loaded. So cargo builds init like any other crate, with no second cargo, extra target or static C library.

#![allow(clippy::disallowed_methods, reason = "cargo talks to a build script through its environment")]

mod elf;
#[cfg(target_os = "linux")]
mod libraries;

use anyhow::{Context, Result, bail};
use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;
use std::{env, fs};

const LIBRARY_FOLDER: &str = "sbx-lib";
const HOW_TO_BUILD: &str = "`packaging/build-init.sh` builds one";

/// A file of the initramfs.
struct Entry {
    path: String,
    content: Vec<u8>,
}

fn main() -> ExitCode {
    #[cfg(target_os = "linux")]
    if sbx_init::is_in_guest() {
        return sbx_init::main();
    }
    if let Err(error) = embed() {
        // This fails the build.
        println!("cargo::error={error:#}");
    }
    ExitCode::SUCCESS
}

fn embed() -> Result<()> {
    println!("cargo::rerun-if-env-changed=SBX_INIT");
    println!("cargo::rustc-env=SBX_INIT_LIBRARY_FOLDER=/{LIBRARY_FOLDER}");
    let architecture = env::var("CARGO_CFG_TARGET_ARCH")?;
    let mut inits = BTreeMap::new();
    for path in env::split_paths(&env::var_os("SBX_INIT").unwrap_or_default()).filter(|path| path != Path::new("")) {
        let (architecture, init) =
            prebuilt(&path).with_context(|| format!("cannot use {} in SBX_INIT as a guest's init", path.display()))?;
        inits.insert(architecture, vec![init]);
    }
    if !inits.contains_key(architecture.as_str()) {
        #[cfg(target_os = "linux")]
        if architecture == env::consts::ARCH && env::var("CARGO_CFG_TARGET_OS")? == "linux" {
            inits.insert(env::consts::ARCH, this_script()?);
        }
        if !inits.contains_key(architecture.as_str()) {
            bail!("set SBX_INIT to a static build of sbx-init for {architecture} Linux; {HOW_TO_BUILD}");
        }
    }

    let out = env::var("OUT_DIR")?;
    let mut list = String::new();
    for (architecture, entries) in inits {
        list += &format!("({architecture:?}, &[\n");
        for (number, Entry { path, content }) in entries.iter().enumerate() {
            let name = format!("{architecture}-{number}");
            fs::write(format!("{out}/{name}"), content)?;
            list += &format!("({path:?}, include_bytes!(concat!(env!(\"OUT_DIR\"), \"/{name}\"))),\n");
        }
        list += "]),\n";
    }
    Ok(fs::write(format!("{out}/inits.rs"), format!("&[\n{list}]\n"))?)
}

/// Also returns its architecture.
fn prebuilt(path: &Path) -> Result<(&'static str, Entry)> {
    // Cargo runs this script in the crate's folder, and not in the one that the user is in.
    if !path.is_absolute() {
        bail!("the path must be absolute");
    }
    println!("cargo::rerun-if-changed={}", path.display());
    let file = fs::read(path)?;
    match elf::Executable::parse_static(&file) {
        Ok(executable) => {
            Ok((executable.architecture, Entry { path: "init".into(), content: executable.loaded.into() }))
        }
        Err(error) => bail!("{error}, and a static Linux executable is needed; {HOW_TO_BUILD}"),
    }
}

#[cfg(target_os = "linux")]
fn this_script() -> Result<Vec<Entry>> {
    let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    let file = read(&env::current_exe()?)?;
    let executable = elf::Executable::parse(&file)?;
    let mut entries = vec![Entry { path: "init".into(), content: executable.loaded.into() }];
    let Some(loader) = executable.loader else { return Ok(entries) };

    // The kernel looks for the loader at the path that the executable names.
    entries.push(Entry { path: loader.trim_start_matches('/').into(), content: read(Path::new(loader))? });
    for library in libraries::loaded().iter().filter(|path| *path != Path::new(loader)) {
        let name = library.file_name().with_context(|| format!("{} is not a library", library.display()))?;
        entries.push(Entry { path: format!("{LIBRARY_FOLDER}/{}", name.display()), content: read(library)? });
    }
    Ok(entries)
}
