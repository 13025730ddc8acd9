//! Copies the user's own instructions, skills and dotfiles into a guest, if they have opted in.

use crate::client;
use crate::client::exec_capture::MAX_TEXT;
use crate::context::Context;
use crate::model::sandbox::Sandbox;
use crate::model::spec::Spec;
use anyhow::Context as _;
use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::size::Size;
use sbx_secret_scan::{FileKind, detectors};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

const MAX_FILES: usize = 10_000;
const MAX_SIZE: Size = Size::mib(64);
/// Of the files that are named, those with a section of sbx's keep it.
const UNPACK: &str = r#"cd; kept=$(mktemp -d); trap 'rm -rf "$kept"' EXIT
grep -ls 'begin sbx:' /dev/null "$@" >"$kept/list" || true
n=0; while read -r file; do n=$((n + 1)); sed -n '/begin sbx:/,/end sbx/p' "$file" >"$kept/$n"; done <"$kept/list"
tar -xf -
n=0; while read -r file; do n=$((n + 1)); cat "$file" >>"$kept/$n"; cat "$kept/$n" >"$file"; done <"$kept/list""#;

/// `policies/personal.toml`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DefaultPaths {
    paths: Vec<String>,
    skipped: Vec<String>,
}

#[derive(Default)]
struct Found {
    /// By their path below the home folder: where each really is.
    files: BTreeMap<PathBuf, (PathBuf, Metadata)>,
    unfollowed: Vec<PathBuf>,
    size: u64,
}

/// A link may lead into a folder that a guest has written, so no link beyond it is followed.
fn hop(link: &Path) -> Option<PathBuf> {
    let target = sbx_base::path::normalise(&link.parent()?.join(link.read_link().ok()?));
    (target.canonicalize().ok()? == target).then_some(target)
}

fn is_skill_or_note(path: &Path) -> bool {
    path.extension().is_some_and(|it| it.eq_ignore_ascii_case("md")) || path.join("SKILL.md").is_file()
}

impl Found {
    fn add(&mut self, home: &Path, name: &Path, skipped: &[String]) -> Result<()> {
        let mut real = home.to_owned();
        let mut has_hopped = false;
        for part in name.components() {
            real.push(part);
            if real.is_symlink() {
                match hop(&real).filter(|_| !std::mem::replace(&mut has_hopped, true)) {
                    Some(target) => real = target,
                    None => {
                        self.unfollowed.push(name.into());
                        return Ok(());
                    }
                }
            }
        }
        self.walk(name, &real, !has_hopped, skipped)
    }

    fn walk(&mut self, name: &Path, real: &Path, may_hop: bool, skipped: &[String]) -> Result<()> {
        let is_wanted = |entry: &walkdir::DirEntry| !skipped.iter().any(|name| entry.file_name() == &**name);
        for entry in walkdir::WalkDir::new(real).sort_by_file_name().into_iter().filter_entry(is_wanted).flatten() {
            let name = name.join(entry.path().strip_prefix(real)?).components().collect::<PathBuf>();
            if entry.path_is_symlink() {
                match hop(entry.path()).filter(|target| may_hop && entry.depth() == 1 && is_skill_or_note(target)) {
                    Some(target) => self.walk(&name, &target, false, skipped)?,
                    None => self.unfollowed.push(name),
                }
            } else if let Some(about) = entry.path().symlink_metadata().ok().filter(Metadata::is_file) {
                self.size += about.len();
                if self.files.len() >= MAX_FILES || self.size > MAX_SIZE.0 {
                    let problem =
                        format!("with ~/{}, they are more than {MAX_FILES} files or {MAX_SIZE}", name.display());
                    return Err(hinted(problem, "fewer `dotfiles` in config.toml"));
                }
                self.files.insert(name, (entry.into_path(), about));
            }
        }
        Ok(())
    }

    fn digest(&self) -> String {
        let about =
            Vec::from_iter(self.files.iter().map(|(name, (_, it))| (name, it.len(), it.ctime(), it.ctime_nsec())));
        hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, format!("{about:?}").as_bytes()))
    }

    /// Takes out those that look like credentials, and returns their names too.
    fn pack(&mut self, is_private: impl Fn(&Path) -> bool) -> Result<(Vec<u8>, Vec<PathBuf>)> {
        let mut archive = tar::Builder::new(Vec::new());
        let mut withheld = Vec::new();
        for (name, (real, about)) in &self.files {
            let content = std::fs::read(real).with_context(|| format!("cannot read {}", real.display()))?;
            let holds_credential = |path: &Path| FileKind::of(path).holds_credential(&content);
            // Nothing here is a project's fixture, whatever its folder is called.
            let own_name = Path::new(name.file_name().unwrap_or_default());
            if is_private(name)
                || [name, real, own_name].into_iter().any(holds_credential)
                || detectors::is_in(&content)
            {
                withheld.push(name.clone());
                continue;
            }
            let mut header = tar::Header::new_gnu();
            header.set_size(content.len() as u64);
            header.set_mode(about.mode() & 0o755 | 0o600);
            header.set_mtime(about.mtime().unsigned_abs());
            archive.append_data(&mut header, name, &content[..])?;
        }
        self.files.retain(|name, _| !withheld.contains(name));
        Ok((archive.into_inner()?, withheld))
    }
}

fn matches_glob(glob: &str, path: &Path) -> bool {
    let mode = gix::glob::wildmatch::Mode::NO_MATCH_SLASH_LITERAL;
    gix::glob::wildmatch(glob.into(), path.as_os_str().as_encoded_bytes().into(), mode)
}

fn below(home: &Path, written: &str) -> Result<PathBuf> {
    let path = Path::new(written.trim());
    let path = path.strip_prefix("~").or(path.strip_prefix(home)).or(path.strip_prefix(".")).unwrap_or(path);
    if path.components().next().is_none() || !path.components().all(|part| matches!(part, Component::Normal(_))) {
        return Err(hinted(format!("`{written}` is not inside your home folder"), "`dotfiles` like \"~/.bashrc\""));
    }
    Ok(path.into())
}

/// Nothing is copied again until one of the files changes on the host.
pub(crate) fn copy_dotfiles(ctx: &Context<'_>, sandbox: &Sandbox, spec: &Spec) -> Result<()> {
    if spec.untrusted || (!ctx.config.personal && ctx.config.dotfiles.is_empty()) {
        return Ok(());
    }
    let defaults: DefaultPaths =
        sbx_base::text::parse_toml(include_str!("../personal.toml"), "policies/personal.toml")?;
    let home = ctx.env.home_dir()?;
    let mut found = Found::default();
    let written = defaults.paths.iter().filter(|_| ctx.config.personal).chain(&ctx.config.dotfiles);
    let names = written.map(|path| below(home, path)).collect::<Result<Vec<_>>>()?;
    let home = home.canonicalize()?;
    names.iter().try_for_each(|name| found.add(&home, name, &defaults.skipped))?;
    let mark = sandbox.folder.join("personal");
    let digest = found.digest();
    if std::fs::read_to_string(&mark).is_ok_and(|had| had == digest) {
        return Ok(());
    }
    let own = [&ctx.home.state, &ctx.home.config].map(|folder| folder.canonicalize().unwrap_or(folder.clone()));
    found.files.retain(|_, (real, _)| !own.iter().any(|folder| real.starts_with(folder)));
    let logins = spec.kit()?.private_paths()?;
    let is_login = |name: &Path| {
        logins.iter().any(|pattern| Path::new("~").join(name).ancestors().any(|it| matches_glob(pattern, it)))
    };
    let (archive, withheld) = found.pack(is_login)?;
    let plain = Vec::from_iter(
        names.iter().filter(|name| found.files.contains_key(*name)).map(|name| format!("./{}", name.display())),
    );
    if !found.files.is_empty() {
        let command = Vec::from_iter(["sh", "-ec", UNPACK, "sh"].into_iter().chain(plain.iter().map(String::as_str)));
        client::capture(sandbox, &command, &archive[..], MAX_TEXT)?;
    }
    for (names, why) in [(withheld, "may hold a credential"), (found.unfollowed, "is a link that sbx does not follow")]
    {
        if let Some(names) = sbx_base::text::some_of(names.iter().map(|name| format!("~/{}", name.display())), 5) {
            ctx.progress.notice(&format!("not copied, since it {why}: {names}"));
        }
    }
    Ok(std::fs::write(mark, digest)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn one_link_is_followed_and_no_credential_is_packed() {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().canonicalize().unwrap();
        let key = format!("ghp_{}", "a".repeat(36));
        for (path, text) in [
            ("dots/vimrc", ""),
            ("mine/SKILL.md", ""),
            ("mine/.git/a", ""),
            ("skills/a/key", &key),
            ("skills/a/.env.production", ""),
            ("diary", ""),
        ] {
            std::fs::create_dir_all(home.join(path).parent().unwrap()).unwrap();
            std::fs::write(home.join(path), text).unwrap();
        }
        for (link, target) in [
            (".vimrc", "dots/vimrc"),
            (".inputrc", "dots/planted"),
            ("dots/planted", "../diary"),
            ("skills/mine", "../mine"),
            ("skills/diary", "../diary"),
            ("mine/planted.md", "../diary"),
        ] {
            symlink(target, home.join(link)).unwrap();
        }
        let mut found = Found::default();
        for name in [".vimrc", ".inputrc", "skills", "absent"] {
            found.add(&home, name.as_ref(), &[".git".into()]).unwrap();
        }
        assert_eq!(found.pack(|_| false).unwrap().1, ["skills/a/.env.production", "skills/a/key"].map(Path::new));
        assert_eq!(Vec::from_iter(found.files.keys()), [".vimrc", "skills/mine/SKILL.md"].map(Path::new));
        assert_eq!(found.unfollowed, [".inputrc", "skills/diary", "skills/mine/planted.md"].map(Path::new));
    }

    #[test]
    fn a_dotfile_must_be_inside_the_home_folder() {
        let home = PathBuf::from("/home/user");
        assert!(["~", "../a", "/etc/passwd", ""].iter().all(|path| below(&home, path).is_err()));
    }
}
