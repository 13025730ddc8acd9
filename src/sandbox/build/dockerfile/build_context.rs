//! Packs a Dockerfile with the files that it copies, as a sandbox would see them.
//!
//! The guest gets nothing but this archive, so its digest is all that the cache need know of the project.

use super::dockerignore::{Dockerignore, matches};
use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;
use sbx_base::error::hinted;
use sbx_base::size::Size;
use sbx_base::text::{decode_lossy, printable};
use sbx_detect::Build;
use sbx_host::fs::Metadata;
use sbx_workspace::RootedDirs;
use sbx_workspace::guard::{Rules, Scan, Settings};
use sbx_workspace::mask::{self, GuestWork, Masks, Visibility};
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use tar::{EntryType, Header};

const MAX_SIZE: Size = Size::mib(4 << 10);
const MAX_ENTRIES: usize = 200_000;
const MAX_DOCKERIGNORE: u64 = 64 << 10;
/// Every file's, so that it is no part of the digest. Zip files cannot hold a time before 1980.
const MODIFIED: u64 = 1_000_000_000;

/// The folder that a build is in, and what the user has said to hide there.
pub struct ProjectMasks<'a> {
    /// Absolute, and through no link.
    pub root: &'a Path,
    pub settings: Settings,
}

pub struct BuildContext<'a> {
    build: &'a Build,
    /// The paths that the Dockerfile copies.
    wanted: BTreeSet<String>,
    folders: RootedDirs,
    rules: Rules,
}

pub struct Packed {
    pub digest: String,
    /// What a mask kept out.
    pub masked: Vec<String>,
}

/// No guest has worked on the files, so each is judged as the user's.
struct NoGuest;

impl GuestWork for NoGuest {
    fn has_written(&self, _: &Path, _: &Metadata) -> bool {
        false
    }

    fn held_content(&self, _: &Path) -> Option<Vec<u8>> {
        None
    }

    fn placeholder_files(&self) -> Vec<PathBuf> {
        Vec::new()
    }
}

impl<'a> BuildContext<'a> {
    pub fn new(build: &'a Build, wanted: BTreeSet<String>, masks: &ProjectMasks<'_>) -> Result<Self> {
        let is_inside = [&build.dockerfile, &build.context].iter().all(|path| path.starts_with(masks.root));
        ensure!(is_inside, "it or its context is outside {}", masks.root.display());
        let folders = RootedDirs::at(masks.root)?;
        let mut scan = Scan { settings: masks.settings.clone(), ..Scan::default() };
        if !wanted.is_empty() {
            (scan, _) = Scan::take(&folders, scan, &|_| false);
        }
        Ok(Self { build, wanted, folders, rules: Rules::new(scan) })
    }

    /// `text` is the Dockerfile as BuildKit is to read it.
    pub fn pack(&self, text: &str, output: impl Write) -> Result<Packed> {
        let (repositories, cache) = (Default::default(), mask::Cache::default());
        let Self { folders, rules, .. } = self;
        let masks = Masks { folders, rules, repositories: &repositories, cache: &cache, guest: &NoGuest };
        let dockerfile = &self.build.dockerfile;
        if masks.visibility(dockerfile, &folders.open(dockerfile)?.metadata()?) != Visibility::Shown {
            return Err(hinted("it is masked, or holds a credential", "pass --unmask with its name"));
        }
        let ignore = Dockerignore::parse(&self.dockerignore()?);
        let mut archive = Archive::new(output, text)?;
        let mut masked = Vec::new();
        for relative in self.list(&self.wanted, &ignore)? {
            let name = printable(&relative.to_string_lossy());
            if !self.add(&mut archive, &masks, &relative).with_context(|| format!("cannot copy {name}"))? {
                masked.push(name);
            }
        }
        Ok(Packed { digest: archive.finish()?, masked })
    }

    /// The Dockerfile's own, or else the context's.
    fn dockerignore(&self) -> Result<String> {
        let own = self.build.dockerfile.with_added_extension("dockerignore");
        for path in [own, self.build.context.join(".dockerignore")] {
            // Some projects link it to `.gitignore`. `folders` refuses a link that leaves the project.
            let target = match path.canonicalize() {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                target => target?,
            };
            let bytes = self.folders.read(&target, MAX_DOCKERIGNORE);
            return Ok(decode_lossy(&bytes.with_context(|| format!("cannot read {}", path.display()))?).into());
        }
        Ok(String::new())
    }

    /// The paths that are `wanted`, lie beneath one or lead to one, relative to the context and in a fixed order.
    fn list(&self, wanted: &BTreeSet<String>, ignore: &Dockerignore) -> Result<BTreeSet<PathBuf>> {
        let mut found = BTreeSet::new();
        let mut pending = Vec::from_iter((!wanted.is_empty()).then(PathBuf::new));
        while let Some(folder) = pending.pop() {
            let entries = self.folders.list(&self.build.context.join(&folder));
            for (name, kind) in
                entries.with_context(|| format!("cannot list {}", printable(&folder.to_string_lossy())))?
            {
                let relative = folder.join(&name);
                let bytes = relative.as_os_str().as_bytes();
                let depths = wanted.iter().filter_map(|pattern| depth_if_related(pattern, &relative));
                let Some(wanted_depth) = depths.max() else { continue };
                // Git's folder has logins and stashes, and a sandbox never sees the host's dependencies.
                let path = self.build.context.join(&relative);
                if name == ".git" || self.rules.is_guest_only(&self.folders, &path, kind.is_dir()) {
                    continue;
                }
                let is_ignored = ignore.ignores(bytes);
                if kind.is_dir()
                    && (!is_ignored || ignore.may_keep_beneath(bytes))
                    && !self.rules.masks(&self.folders, &path)
                {
                    pending.push(relative.clone());
                }
                if is_ignored {
                    continue;
                }
                // BuildKit follows a link that is named, to anywhere in the context.
                if kind.is_symlink() && relative.iter().count() <= wanted_depth {
                    return self.list(&[String::new()].into(), ignore);
                }
                found.insert(relative);
                ensure!(found.len() <= MAX_ENTRIES, too_large(&format!("{MAX_ENTRIES} files")));
            }
        }
        Ok(found)
    }

    /// Returns whether the guest may see it.
    fn add(&self, archive: &mut Archive<impl Write>, masks: &Masks<'_>, relative: &Path) -> Result<bool> {
        let path = self.build.context.join(relative);
        let name = Path::new("context").join(relative);
        let file = match self.folders.open(&path) {
            Err(Errno::NOENT) => return Ok(true),
            file => file?,
        };
        let metadata = file.metadata()?;
        let mode = u32::from(metadata.mode & 0o777);
        match (masks.visibility(&path, &metadata), metadata.kind()) {
            (Visibility::Hidden, _) => return Ok(false),
            (Visibility::Replaced(_, shown), _) => archive.add_bytes(&name, mode, &shown)?,
            (Visibility::Shown, FileType::Directory) => {
                archive.add(&name, header(EntryType::Directory, mode, 0), io::empty())?
            }
            (Visibility::Shown, FileType::Symlink) => {
                let mut header = header(EntryType::Symlink, mode, 0);
                archive.tar.append_link(&mut header, &name, OsStr::from_bytes(&file.read_link()?))?
            }
            (Visibility::Shown, FileType::RegularFile) => {
                let mut content = file.reopen(OFlags::RDONLY)?.take(metadata.size);
                archive.add(&name, header(EntryType::Regular, mode, metadata.size), &mut content)?;
                let is_as_judged = content.limit() == 0 && file.metadata()?.changed == metadata.changed;
                ensure!(is_as_judged, "it changed while it was read");
            }
            // Docker leaves out sockets and the like too.
            (Visibility::Shown, _) => {}
        }
        Ok(true)
    }
}

/// How many names `pattern` has, if it and `path` agree for as long as both go on.
fn depth_if_related(pattern: &str, path: &Path) -> Option<usize> {
    let parts = pattern.split('/').take_while(|part| !part.is_empty() && !part.contains("**"));
    parts.clone().zip(path).all(|(part, name)| matches(part, name.as_bytes())).then(|| parts.count())
}

fn too_large(limit: &str) -> anyhow::Error {
    hinted(format!("it copies more than {limit}"), "list what it does not need in .dockerignore")
}

fn header(kind: EntryType, mode: u32, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(MODIFIED);
    header
}

/// A tar file with `Dockerfile` and the folder `context`.
pub struct Archive<W: Write> {
    tar: tar::Builder<Hashing<W>>,
    size: u64,
}

impl<W: Write> Archive<W> {
    pub fn new(output: W, dockerfile: &str) -> Result<Self> {
        let mut archive =
            Self { tar: tar::Builder::new(Hashing(output, digest::Context::new(&digest::SHA256))), size: 0 };
        archive.add_bytes(Path::new("Dockerfile"), 0o644, dockerfile.as_bytes())?;
        // The patterns are applied on the host. This keeps BuildKit from applying a `.dockerignore` that they override.
        archive.add_bytes(Path::new("Dockerfile.dockerignore"), 0o644, b"#\n")?;
        archive.add(Path::new("context"), header(EntryType::Directory, 0o755, 0), io::empty())?;
        Ok(archive)
    }

    fn add(&mut self, name: &Path, mut header: Header, content: impl Read) -> Result<()> {
        self.size = self.size.saturating_add(header.size()?);
        ensure!(self.size <= MAX_SIZE.0, too_large(&MAX_SIZE.to_string()));
        Ok(self.tar.append_data(&mut header, name, content)?)
    }

    pub fn add_bytes(&mut self, name: &Path, mode: u32, content: &[u8]) -> Result<()> {
        self.add(name, header(EntryType::Regular, mode, content.len() as u64), content)
    }

    /// Returns its digest.
    pub fn finish(self) -> Result<String> {
        let Hashing(mut output, hash) = self.tar.into_inner()?;
        output.flush()?;
        Ok(hex::encode(hash.finish()))
    }
}

struct Hashing<W>(W, digest::Context);

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::BTreeMap;
    use std::os::unix::fs::symlink;

    struct Project(tempfile::TempDir);

    impl Project {
        fn new(copies: &str, files: &[&str]) -> Self {
            let project = Self(tempfile::tempdir().unwrap());
            project.write("Dockerfile", &format!("FROM scratch\nCOPY {copies} /\n"));
            files.iter().for_each(|name| project.write(name, name));
            project
        }

        fn path(&self, name: &str) -> PathBuf {
            self.0.path().canonicalize().unwrap().join(name)
        }

        fn write(&self, name: &str, text: &str) {
            std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
            std::fs::write(self.path(name), text).unwrap();
        }

        /// And the content of all that is not a folder in the context.
        fn pack(&self, mask: &[&str]) -> Result<(Packed, BTreeMap<String, String>)> {
            let build = Build::new(&self.path("Dockerfile"), &self.path(""))?;
            let settings = Settings { mask: mask.iter().map(ToString::to_string).collect(), ..Settings::default() };
            let masks = ProjectMasks { root: &build.context, settings };
            let mut bytes = Vec::new();
            let packed = BuildContext::new(&build, build.inputs(sbx_base::arch::Arch::HOST)?.context_paths, &masks)?
                .pack(&build.text()?, &mut bytes)?;
            let mut files = BTreeMap::new();
            for entry in tar::Archive::new(&bytes[..]).entries()? {
                let entry = entry?;
                let path = entry.path()?.display().to_string();
                if let Some(name) = path.strip_prefix("context/").filter(|_| !entry.header().entry_type().is_dir()) {
                    files.insert(name.into(), io::read_to_string(entry)?);
                }
            }
            Ok((packed, files))
        }

        fn names(&self) -> Vec<String> {
            self.pack(&[]).unwrap().1.into_keys().collect()
        }

        fn digest(&self) -> String {
            self.pack(&[]).unwrap().0.digest
        }
    }

    #[test]
    fn only_what_is_copied_is_packed() {
        let project = Project::new("*.txt conf/a", &["a.txt", "b.rs", "conf/a/b/c", "conf/b", "src/c.txt"]);
        assert_eq!(project.names(), ["a.txt", "conf/a/b/c"]);
    }

    #[test]
    fn the_digest_follows_only_the_content_that_is_copied() {
        let project = Project::new("a.txt", &["a.txt", "b.rs"]);
        let before = project.digest();
        project.write("b.rs", "edited");
        project.write("a.txt", "a.txt");
        assert_eq!(project.digest(), before);
        project.write("a.txt", "edited");
        assert_ne!(project.digest(), before);
    }

    #[test]
    fn the_dockerfiles_own_ignore_file_wins() {
        let project = Project::new("d", &["d/a", "d/b/c", "d/b/keep"]);
        project.write(".dockerignore", "d/b\n!d/b/keep");
        assert_eq!(project.names(), ["d/a", "d/b/keep"]);
        project.write("Dockerfile.dockerignore", "d/a");
        assert_eq!(project.names(), ["d/b/c", "d/b/keep"]);
    }

    #[test]
    fn credentials_masked_files_and_gits_folder_stay_out() {
        let project = Project::new(".", &["a", "private/b", ".git/config"]);
        project.write(".env", "API_KEY=6f1c9e0b7a2d4c58aa71\n");
        project.write(".npmrc", "fund=false\n//npm.test/:_authToken=6f1c9e0b7a2d4c58aa71\n");
        let (packed, files) = project.pack(&["private"]).unwrap();
        assert_eq!(packed.masked, [".env", "private"]);
        assert_eq!(Vec::from_iter(files.keys()), [".npmrc", "Dockerfile", "a"]);
        assert!(files[".npmrc"].contains("fund=false") && !files[".npmrc"].contains("6f1c"));
    }

    #[test]
    fn a_masked_dockerfile_is_not_built() {
        assert!(Project::new("a", &["a"]).pack(&["Dockerfile"]).is_err());
    }

    #[test]
    fn a_link_is_packed_as_a_link_with_what_it_may_lead_to() {
        let (project, outside) = (Project::new("link", &["target"]), Project::new("a", &["a"]));
        symlink("target", project.path("link")).unwrap();
        symlink(outside.path(""), project.path("out")).unwrap();
        let (_, files) = project.pack(&[]).unwrap();
        assert_eq!(Vec::from_iter(files.keys()), ["Dockerfile", "link", "out", "target"]);
        assert_eq!(files["link"], "");
    }

    #[test]
    fn an_ignore_file_is_not_read_through_a_link_that_leaves_the_project() {
        let (project, outside) = (Project::new("a", &["a"]), Project::new("a", &["a"]));
        symlink(outside.path("a"), project.path(".dockerignore")).unwrap();
        assert!(project.pack(&[]).is_err());
    }
}
