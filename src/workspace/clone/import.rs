//! Takes a guest's commits into the host's repository, once every object in them has been checked.

use super::export::links;
use super::{Repository, index_pack};
use crate::error::hinted;
use anyhow::{Context, Result, ensure};
use gix::ObjectId;
use gix::objs::{Kind, ObjectRef};
use gix::refs::transaction::{Change, LogChange, PreviousValue, RefEdit, RefLog};
use gix::validate::path::component;
use std::collections::HashMap;
use std::io::{BufRead, Read};

/// A branch of the guest's, by its short name.
pub type Tip = (String, ObjectId);

const MAX_TIPS: usize = 10_000;

/// A name that a checkout would refuse, or worse, obey: `..`, or `.git` in any spelling.
fn check_names(tree: &gix::objs::TreeRef<'_>) -> Result<()> {
    let (options, mut names) = (
        component::Options { protect_windows: false, protect_hfs: true, protect_ntfs: true },
        std::collections::HashSet::new(),
    );
    for entry in &tree.entries {
        let is_safe =
            component(entry.filename, entry.mode.is_link().then_some(component::Mode::Symlink), options).is_ok();
        ensure!(is_safe && names.insert(entry.filename), "it has a file named {:?}", entry.filename);
    }
    Ok(())
}

impl Repository {
    /// Reads lines of `ID NAME`.
    pub fn parse_tips(text: &[u8]) -> Result<Vec<Tip>> {
        let tip = |line: &str| {
            let (id, name) = line.split_once(' ')?;
            gix::refs::FullName::try_from(format!("refs/remotes/sandbox/{name}")).ok()?;
            Some((name.to_owned(), id.parse().ok()?))
        };
        let tips: Option<Vec<Tip>> = String::from_utf8_lossy(text).lines().map(tip).collect();
        let mut tips = tips
            .filter(|tips| tips.len() <= MAX_TIPS)
            .with_context(|| format!("the sandbox's list of branches is malformed, or has over {MAX_TIPS}"))?;
        // Branches come first, and one may have the name that is then given to a stash, say.
        let mut taken = std::collections::HashSet::new();
        for (name, id) in &mut tips {
            if taken.contains(name.as_str()) {
                *name = format!("{name}-{}", id.to_hex_with_len(7));
            }
            taken.extend(name.match_indices('/').map(|(end, _)| name[..end].to_owned()).chain([name.clone()]));
        }
        Ok(tips)
    }

    pub fn has_commit(&self, id: ObjectId) -> bool {
        id.kind() == self.git.object_hash()
            && self.git.find_header(id).is_ok_and(|header| header.kind() == Kind::Commit)
    }

    /// What the guest need not send, if it has them too.
    pub fn haves(&self, remote: &str) -> Result<Vec<ObjectId>> {
        let refs =
            [self.refs("refs/heads/")?, self.refs("refs/tags/")?, self.refs(&format!("refs/remotes/{remote}/"))?]
                .concat();
        Ok(refs.into_iter().map(|(_, id)| id).chain(self.head()?).collect())
    }

    /// The pack waits in a folder of its own, and joins the repository only if all of it is sound.
    pub fn import(&self, pack: &mut dyn BufRead) -> Result<()> {
        let packs = self.git.common_dir().join("objects/pack");
        std::fs::create_dir_all(&packs)?;
        let quarantine =
            tempfile::Builder::new().prefix("tmp_sbx-").tempdir_in(self.git.common_dir().join("objects"))?;
        let checked = index_pack(pack, quarantine.path(), &self.git)
            .and_then(|index| index.map(|index| self.check(&index).map(|()| index)).transpose());
        let refuse = |error: anyhow::Error| {
            hinted(
                format!("what the sandbox sent was refused: {error:#}"),
                "`git fsck` in the sandbox; `sbx cp` can still get files out",
            )
        };
        let Some(index) = checked.map_err(refuse)? else { return Ok(()) };
        // Git takes no notice of a pack until it has an index.
        for file in [index.with_extension("pack"), index] {
            std::fs::File::open(&file)?.sync_all()?;
            std::fs::rename(&file, packs.join(file.file_name().unwrap_or_default()))?;
        }
        Ok(())
    }

    fn check(&self, index: &std::path::Path) -> Result<()> {
        let (hash, mut kinds, mut wanted) = (self.git.object_hash(), HashMap::new(), std::collections::HashSet::new());
        let (bundle, mut buffer, mut inflate) = (gix_pack::Bundle::at(index, hash)?, Vec::new(), Default::default());
        let mut cache = gix_pack::cache::lru::MemoryCappedHashmap::new(64 << 20);
        for place in 0..bundle.index.num_objects() {
            let (object, _) = bundle.get_object_by_index(place, &mut buffer, &mut inflate, &mut cache)?;
            kinds.insert(bundle.index.oid_at_index(place).to_owned(), object.kind);
            let object = object.decode()?;
            if let ObjectRef::Tree(tree) = &object {
                check_names(tree)?;
            }
            wanted.extend(links(&object));
        }
        let kind_of = |id: ObjectId| {
            kinds.get(&id).copied().or_else(|| self.git.find_header(id).ok().map(|header| header.kind()))
        };
        for (id, kind) in wanted {
            ensure!(kind_of(id) == Some(kind), "it needs the {kind} {id}, which is missing");
        }
        Ok(())
    }

    /// Takes Git LFS files from an archive. Each is stored under the hash of what it holds, whatever it was called.
    pub fn import_large_files(&self, archive: impl Read) -> Result<()> {
        for entry in tar::Archive::new(archive).entries()? {
            let (mut entry, mut digest, mut buffer) =
                (entry?, aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256), vec![0; 64 << 10]);
            let mut file = tempfile::NamedTempFile::new_in(self.git.common_dir())?;
            while let count @ 1.. = entry.read(&mut buffer)? {
                digest.update(&buffer[..count]);
                std::io::Write::write_all(&mut file, &buffer[..count])?;
            }
            if let Some(path) =
                Self::lfs_object(self.git.common_dir(), &hex::encode(digest.finish())).filter(|path| !path.exists())
            {
                std::fs::create_dir_all(path.with_file_name(""))?;
                file.persist(path)?;
            }
        }
        Ok(())
    }

    fn edit(&self, changes: impl IntoIterator<Item = (String, Option<ObjectId>)>) -> Result<()> {
        let edit = |(name, id): (String, Option<ObjectId>)| {
            let log = LogChange { mode: RefLog::AndReference, force_create_reflog: true, message: "sbx fetch".into() };
            let change = match id {
                Some(id) => Change::Update { log, expected: PreviousValue::Any, new: id.into() },
                None => Change::Delete { expected: PreviousValue::Any, log: RefLog::AndReference },
            };
            anyhow::Ok(RefEdit { change, name: name.try_into()?, deref: false })
        };
        let (edits, now) =
            (changes.into_iter().map(edit).collect::<Result<Vec<_>>>()?, gix::date::Time::now_utc().to_string());
        let done = self.git.edit_references_as(
            edits,
            Some(gix::actor::SignatureRef { name: "sbx".into(), email: "".into(), time: &now }),
        );
        done.map(drop).with_context(|| format!("cannot update the refs in {}", self.top.display()))
    }

    /// Gives unmerged commits names that neither a later fetch nor a prune can take away.
    fn keep(&self, remote: &str, ids: impl Iterator<Item = ObjectId>) -> Result<()> {
        let head = self.head()?;
        let is_merged = |id: ObjectId| {
            head.is_some_and(|head| self.git.merge_base(id, head).is_ok_and(|base| base.is_some_and(|base| base == id)))
        };
        self.edit(HashMap::<_, _>::from_iter(
            ids.filter(|id| !is_merged(*id))
                .map(|id| (format!("refs/sbx/{remote}/{}", id.to_hex_with_len(12)), Some(id))),
        ))
    }

    /// For what an earlier sandbox of the same name left.
    pub fn keep_leftovers(&self, remote: &str) -> Result<()> {
        self.keep(remote, self.refs(&format!("refs/remotes/{remote}/"))?.into_iter().map(|(_, id)| id))
    }

    /// Sets `refs/remotes/REMOTE/*`. Returns the names that moved.
    pub fn set_tips(&self, remote: &str, tips: &[Tip]) -> Result<Vec<String>> {
        let before: HashMap<_, _> = self.refs(&format!("refs/remotes/{remote}/"))?.into_iter().collect();
        let named = tips.iter().map(|(name, id)| (format!("refs/remotes/{remote}/{name}"), *id));
        let moving = Vec::from_iter(named.filter(|(name, id)| before.get(name) != Some(id)));
        ensure!(moving.iter().all(|(_, id)| self.has_commit(*id)), "the sandbox did not send a commit that it named");
        // As when `fix` has become `fix/a`.
        let in_the_way = Vec::from_iter(
            before.iter().filter(|(old, _)| moving.iter().any(|(new, _)| new != *old && clash(old, new))),
        );
        self.keep(remote, in_the_way.iter().map(|(_, id)| **id))?;
        self.edit(in_the_way.iter().map(|(name, _)| (name.to_string(), None)))?;
        self.edit(moving.iter().map(|(name, id)| (name.clone(), Some(*id))))?;
        Ok(moving.iter().map(|(name, _)| name.trim_start_matches("refs/remotes/").into()).collect())
    }
}

/// Refs are files, so one cannot be called what another is in.
fn clash(a: &str, b: &str) -> bool {
    std::path::Path::new(a).starts_with(b) || std::path::Path::new(b).starts_with(a)
}
