//! Lends an image the kernel's modules, and the programs that sbx relies on, from its own base.
//!
//! They keep Debian's libraries under one folder, so they work whatever C library the image has.

use super::Root;
use crate::erofs;
use crate::tree::{Attributes, Body, Tree, with_mode};
use anyhow::{Context, Result};
use object::read::elf::{Dyn, FileHeader};
use object::{Endianness, elf};
use sbx_base::arch::Arch;
use sbx_protocol::{AGENT_ID, SYSTEM_PATH, TOOLS};
use std::fs::File;
use std::path::Path;

pub const RUN: &str = include_str!("run.sh");
pub const SUDO: &str = include_str!("sudo.sh");
pub const MODPROBE: &str = include_str!("modprobe.sh");

const LOADER: &str = "/usr/bin/ld.so";
/// kmod loads it only once it meets a module.
const UNLISTED_LIBRARY: &str = "liblzma.so.5";
const KERNELS_HELPER: &str = "/sbin/modprobe";
const PROGRAMS: [&str; 8] = ["bash", "depmod", "fstrim", "mke2fs", "modprobe", "rg", "setpriv", "tar"];
const DATA: [&str; 2] = ["/etc/mke2fs.conf", "/usr/lib/modules"];
/// Each goes where its package would put it, so that installing that replaces it.
const WHERE_LACKING: [(&str, &str); 4] = [("bash", "/bin"), ("rg", "/usr/bin"), ("sudo", "/usr/bin"), ("tar", "/bin")];
/// What bash needs to edit a line.
const FOR_BASH: [&str; 2] = ["/usr/lib/locale/C.utf8", "/usr/share/terminfo"];

struct ToolInjector<'a> {
    file: File,
    tree: Tree,
    arch: Arch,
    root: &'a mut Root,
}

/// The libraries that an executable or a library names.
fn needed(program: &[u8]) -> Result<Vec<String>> {
    let header = elf::FileHeader64::<Endianness>::parse(program)?;
    let endian = header.endian()?;
    let sections = header.sections(endian, program)?;
    let Some((entries, names)) = sections.dynamic(endian, program)? else { return Ok(Vec::new()) };
    let names = sections.strings(endian, program, names)?;
    let libraries = entries.iter().filter(|entry| entry.tag(endian) == elf::DT_NEEDED);
    libraries.map(|entry| Ok(String::from_utf8_lossy(entry.string(endian, names)?).into())).collect()
}

impl ToolInjector<'_> {
    /// Links are followed. Returns a file's content.
    fn copy(&mut self, from: &str, to: &str) -> Result<Vec<u8>> {
        let node = self.tree.find(from).with_context(|| format!("the base image lacks {from}"))?;
        match (node.attributes, node.body.clone()) {
            (attributes, Body::File(extent)) => {
                let content = extent.read(&self.file)?;
                self.root.put(to, attributes, Body::File(self.root.image.store_bytes(&content)?))?;
                return Ok(content);
            }
            (_, Body::Folder(children)) => {
                for name in children.keys() {
                    self.copy(&format!("{from}/{name}"), &format!("{to}/{name}"))?;
                }
            }
            (_, Body::Symlink(_)) => {}
        }
        Ok(Vec::new())
    }

    fn with_libraries(&mut self, from: &str, to: &str) -> Result<()> {
        needed(&self.copy(from, to)?)?.iter().try_for_each(|name| self.library(name))
    }

    fn library(&mut self, name: &str) -> Result<()> {
        let from = format!("/{}/{name}", self.arch.library_folder());
        let to = format!("{TOOLS}/usr/lib/{name}");
        if self.root.has(&to) { Ok(()) } else { self.with_libraries(&from, &to) }
    }
}

fn places(program: &str) -> impl Iterator<Item = String> {
    SYSTEM_PATH.split(':').map(move |folder| format!("{folder}/{program}"))
}

pub fn lend(root: &mut Root, base: &Path, arch: Arch) -> Result<()> {
    let file = File::open(base)?;
    let at = |path: &str| format!("{TOOLS}{path}");
    let tree = erofs::read(&file).with_context(|| format!("cannot read {}", base.display()))?;
    root.tree.remove(TOOLS);
    root.folder(&at("/dev"), with_mode(0o755))?;
    root.link(&at("/lib"), "usr/lib")?;
    root.write(&at("/run"), with_mode(0o755), RUN)?;
    root.write(&at("/bin/sudo"), with_mode(0o755), SUDO)?;
    // The image's own could not find these modules.
    for path in places("modprobe") {
        if root.tree.remove(&path) || path == KERNELS_HELPER {
            root.write(&path, with_mode(0o755), MODPROBE)?;
        }
    }

    let mut injector = ToolInjector { file, tree, arch, root };
    for name in PROGRAMS {
        let from = Some(format!("/usr/bin/{name}")).filter(|path| injector.tree.find(path).is_some());
        injector.with_libraries(&from.unwrap_or(format!("/usr/sbin/{name}")), &at(&format!("/usr/sbin/{name}")))?;
        injector.root.link(&at(&format!("/bin/{name}")), "../run")?;
    }
    injector.library(UNLISTED_LIBRARY)?;
    for path in DATA {
        injector.copy(path, &at(path))?;
    }
    let loader = injector.copy(LOADER, &at(LOADER))?;
    let for_agent = Attributes { gid: AGENT_ID, ..with_mode(0o4750) };
    injector.root.put(&at("/as-root"), for_agent, Body::File(injector.root.image.store_bytes(&loader)?))?;

    for path in FOR_BASH {
        if !injector.root.has("/bin/bash") && !injector.root.has(path) {
            injector.copy(path, path)?;
        }
    }
    for (name, folder) in WHERE_LACKING {
        let usual = format!("{folder}/{name}");
        match places(name).find(|path| root.has(path)) {
            None => root.link(&usual, &at(&format!("/bin/{name}")))?,
            // It is the agent's login shell.
            Some(own) if name == "bash" && !root.has(&usual) => root.link(&usual, &own)?,
            Some(_) => {}
        }
    }
    Ok(())
}
