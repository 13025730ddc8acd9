//! Takes a guest's commits into the host's repository, once every object in them has been checked.

use super::export::links;
use super::{Repository, index_pack};
use anyhow::{Context, Result, ensure};
use gix::ObjectId;
use gix::objs::{Kind, ObjectRef};
use gix::refs::transaction::{Change, LogChange, PreviousValue, RefEdit, RefLog};
use gix::validate::path::component;
use sbx_base::error::hinted;
use std::collections::{HashMap, HashSet};
use std::io::{BufRead, Read};

/// A branch or other work of the guest's, by its short name. It is a commit, or an annotated tag of one.
pub type Tip = (String, ObjectId);

const MAX_TIPS: usize = 10_000;

/// A name that a checkout would refuse, or worse, obey: `..`, or `.git` in any spelling.
fn check_names(tree: &gix::objs::TreeRef<'_>) -> Result<()> {
    let options = component::Options { protect_windows: false, protect_hfs: true, protect_ntfs: true };
    let mut names = HashSet::new();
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
        let mut taken = HashSet::new();
        for (name, id) in &mut tips {
            if taken.contains(name.as_str()) {
                *name = format!("{name}-{}", id.to_hex_with_len(7));
            }
            taken.extend(name.match_indices('/').map(|(end, _)| name[..end].to_owned()).chain([name.clone()]));
        }
        Ok(tips)
    }

    /// The commit that `id` is, or is a tag of.
    fn peel(&self, id: ObjectId) -> Option<ObjectId> {
        if id.kind() != self.git.object_hash() {
            return None;
        }
        match self.git.find_header(id).ok()?.kind() {
            Kind::Commit => Some(id),
            Kind::Tag => Some(self.git.find_object(id).ok()?.peel_to_commit().ok()?.id),
            Kind::Tree | Kind::Blob => None,
        }
    }

    pub fn has_commit(&self, id: ObjectId) -> bool {
        self.peel(id).is_some()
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
        let quarantine = self.quarantine()?;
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
        let hash = self.git.object_hash();
        let mut kinds = HashMap::new();
        let mut wanted = HashSet::new();
        let bundle = gix_pack::Bundle::at(index, hash)?;
        let mut buffer = Vec::new();
        let mut inflate = Default::default();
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
        let quarantine = self.quarantine()?;
        for entry in tar::Archive::new(archive).entries()? {
            let mut entry = entry?;
            let mut digest = aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256);
            let mut buffer = vec![0; 64 << 10];
            let mut file = tempfile::NamedTempFile::new_in(quarantine.path())?;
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

    pub(super) fn edit(&self, changes: impl IntoIterator<Item = (String, Option<ObjectId>)>) -> Result<()> {
        let edit = |(name, id): (String, Option<ObjectId>)| {
            let log = LogChange { mode: RefLog::AndReference, force_create_reflog: true, message: "sbx fetch".into() };
            let change = match id {
                Some(id) => Change::Update { log, expected: PreviousValue::Any, new: id.into() },
                None => Change::Delete { expected: PreviousValue::Any, log: RefLog::AndReference },
            };
            anyhow::Ok(RefEdit { change, name: name.try_into()?, deref: false })
        };
        let edits = changes.into_iter().map(edit).collect::<Result<Vec<_>>>()?;
        let now = gix::date::Time::now_utc().to_string();
        let done = self.git.edit_references_as(
            edits,
            Some(gix::actor::SignatureRef { name: "sbx".into(), email: "".into(), time: &now }),
        );
        done.map(drop).with_context(|| format!("cannot update the refs in {}", self.top.display()))
    }

    /// Those of `commits` that neither `others` nor a lasting ref reaches: a branch, a tag or a real remote's branch.
    /// A sandbox's refs do not count, since its next fetch may move them.
    pub fn unreached(&self, commits: impl Iterator<Item = ObjectId>, others: &[ObjectId]) -> Result<HashSet<ObjectId>> {
        let (present, mut unreached): (HashSet<_>, HashSet<_>) = commits.partition(|id| self.has_commit(*id));
        if present.is_empty() {
            return Ok(unreached);
        }
        let mut lasting = [self.refs("refs/heads/")?, self.refs("refs/tags/")?, self.refs("refs/remotes/")?].concat();
        lasting.retain(|(name, _)| !name.starts_with("refs/remotes/sandbox-"));
        let named = HashSet::<_>::from_iter(lasting.iter().map(|(_, id)| *id).chain(others.iter().copied()));
        let hidden = HashSet::<_>::from_iter(named.iter().filter_map(|id| self.peel(*id)));
        let unnamed = present.into_iter().filter(|id| !named.contains(id) && !hidden.contains(id));
        // Nothing but a ref of its own keeps a tag's message.
        let (starts, tags): (Vec<_>, Vec<_>) = unnamed.partition(|id| self.peel(*id) == Some(*id));
        unreached.extend(tags);
        if starts.is_empty() {
            return Ok(unreached);
        }
        let walk = || {
            let mut seen = HashSet::new();
            for commit in self.git.rev_walk(starts.iter().copied()).with_hidden(hidden.iter().copied()).all()? {
                seen.insert(commit?.id);
            }
            anyhow::Ok(seen)
        };
        // In a history that cannot be walked, a ref too many does no harm.
        let seen = walk().ok();
        unreached.extend(starts.iter().filter(|id| seen.as_ref().is_none_or(|seen| seen.contains(*id))));
        Ok(unreached)
    }

    /// Before `refs` of a sandbox move or go, gives each a name that no fetch takes away, unless it is safe without.
    fn keep<'a>(&self, remote: &str, refs: impl Iterator<Item = &'a ObjectId>, tips: &[Tip]) -> Result<()> {
        let staying = Vec::from_iter(tips.iter().map(|(_, id)| *id));
        let at_risk = self.unreached(refs.copied().filter(|id| self.has_commit(*id)), &staying)?;
        self.edit(at_risk.into_iter().map(|id| (format!("refs/sbx/{remote}/{}", id.to_hex_with_len(12)), Some(id))))
    }

    /// Before `git fetch` sets the refs to `tips`. It may prune all the others.
    pub fn keep_all_but(&self, remote: &str, tips: &[Tip]) -> Result<()> {
        self.keep(remote, self.refs(&format!("refs/remotes/{remote}/"))?.iter().map(|(_, id)| id), tips)
    }

    /// Makes what has been imported survive a power cut.
    pub fn sync(&self) -> Result<()> {
        Ok(sbx_host::fs::sync_file_system(std::fs::File::open(self.git.common_dir())?)?)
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
        let replaced = moving.iter().filter_map(|(name, _)| before.get(name));
        self.keep(remote, replaced.chain(in_the_way.iter().map(|(_, id)| *id)), tips)?;
        self.edit(in_the_way.iter().map(|(name, _)| (name.to_string(), None)))?;
        self.edit(moving.iter().map(|(name, id)| (name.clone(), Some(*id))))?;
        Ok(moving.iter().map(|(name, _)| name.trim_start_matches("refs/remotes/").into()).collect())
    }
}

/// Refs are files, so one cannot be called what another is in.
fn clash(a: &str, b: &str) -> bool {
    std::path::Path::new(a).starts_with(b) || std::path::Path::new(b).starts_with(a)
}
