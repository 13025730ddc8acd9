//! Reads the files of an OCI layout or a `docker save` file, without unpacking either.

use super::blob::{Limited, Slice};
use super::{MAX_IMAGE, too_large};
use anyhow::{Context, Result, ensure};
use sbx_base::error::{Hinted, hinted};
use sbx_base::path::beneath_top;
use sbx_base::text::printable;
use sbx_host::fs::{Symlinks, open_beneath};
use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

pub const FORMS: &str = "a folder with an OCI layout, or a file from `docker save`";
const MAX_MEMBERS: usize = 100_000;

pub enum Member {
    File(Slice),
    /// `docker save` stores a repeated layer once.
    Link(String),
}

pub enum Local {
    Folder(File),
    Archive(HashMap<String, Member>),
}

fn list(file: File, scratch: &Path) -> Result<HashMap<String, Member>> {
    let whole = Slice::whole(file)?;
    let file = if whole.is_compressed()? {
        let mut limited = Limited { inner: whole.plain()?, left: MAX_IMAGE.0, message: too_large(MAX_IMAGE) };
        let mut plain = tempfile::tempfile_in(scratch)?;
        std::io::copy(&mut limited, &mut plain)?;
        std::io::Seek::rewind(&mut plain)?;
        Arc::new(plain)
    } else {
        whole.file
    };
    let mut archive = tar::Archive::new(&*file);
    let mut members = HashMap::new();
    // Raw, or a long name of any size would be read into memory. Those that matter here are short.
    let mut entries = archive.entries_with_seek()?.raw(true);
    let mut count = 0;
    while let Some(entry) = entries.next().transpose().ok().context("it is not a whole tar file")? {
        count += 1;
        ensure!(count <= MAX_MEMBERS, "it holds more than {MAX_MEMBERS} files");
        let name = beneath_top(&String::from_utf8_lossy(&entry.path_bytes()));
        let kind = entry.header().entry_type();
        let member = match entry.link_name_bytes().as_deref().map(String::from_utf8_lossy) {
            Some(target) if kind.is_symlink() => Member::Link(beneath_top(&format!("{name}/../{target}"))),
            Some(target) if kind.is_hard_link() => Member::Link(beneath_top(&target)),
            _ if kind.is_file() => {
                Member::File(Slice { file: file.clone(), start: entry.raw_file_position(), size: entry.size() })
            }
            _ => continue,
        };
        members.insert(name, member);
    }
    Ok(members)
}

impl Local {
    pub fn open(path: &Path, scratch: &Path) -> Result<Self> {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).hint(FORMS)?;
        if file.metadata()?.is_dir() {
            Ok(Self::Folder(file))
        } else {
            list(file, scratch).map(Self::Archive).hint(FORMS)
        }
    }

    /// A link is followed only within the folder or the archive.
    pub fn find(&self, name: &str) -> Option<Slice> {
        match self {
            Self::Folder(folder) => {
                let file = open_beneath(folder, name, Symlinks::FollowWithin).ok()?;
                if file.metadata().ok()?.is_file() { Slice::whole(file).ok() } else { None }
            }
            Self::Archive(members) => {
                let member = match members.get(&beneath_top(name))? {
                    Member::Link(target) => members.get(target)?,
                    file => file,
                };
                if let Member::File(slice) = member { Some(slice.clone()) } else { None }
            }
        }
    }

    pub fn get(&self, name: &str) -> Result<Slice> {
        let missing = || format!("{} is missing from it, or links out of it", printable(name));
        self.find(name).ok_or_else(|| hinted(missing(), "save the image again"))
    }
}
