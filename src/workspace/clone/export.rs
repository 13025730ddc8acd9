//! Copies a repository's committed history into a bare one for the guest to read.
//!
//! Sharing the objects themselves would show stashes, and whatever was once added but never committed.

use super::{Repository, index_pack};
use anyhow::{Result, ensure};
use gix::ObjectId;
use gix::objs::{Kind, ObjectRef};
use gix_pack::data::output;
use sbx_base::versioned_file;
use std::collections::{BTreeMap, HashSet};
use std::io::{BufReader, BufWriter, Seek};
use std::path::Path;

/// The objects that one names, each with the kind that it should be. A submodule's commit is elsewhere.
pub(super) fn links(object: &ObjectRef<'_>) -> Vec<(ObjectId, Kind)> {
    match object {
        ObjectRef::Blob(_) => Vec::new(),
        ObjectRef::Tag(tag) => vec![(tag.target(), tag.target_kind)],
        ObjectRef::Commit(commit) => {
            [(commit.tree(), Kind::Tree)].into_iter().chain(commit.parents().map(|id| (id, Kind::Commit))).collect()
        }
        ObjectRef::Tree(tree) => {
            let entries = tree.entries.iter().filter(|entry| !entry.mode.is_commit());
            entries
                .map(|entry| (entry.oid.to_owned(), if entry.mode.is_tree() { Kind::Tree } else { Kind::Blob }))
                .collect()
        }
    }
}

impl Repository {
    /// Brings `source` up to date with the branches, the tags, `HEAD` and `start`. It only ever gains objects.
    pub fn export(&self, source: &Path, start: Option<&str>) -> Result<()> {
        let mut refs: BTreeMap<_, _> =
            [self.refs("refs/heads/")?, self.refs("refs/tags/")?].concat().into_iter().collect();
        let head = self.head()?;
        refs.extend(
            head.map(|id| ("refs/sbx/head".into(), id))
                .into_iter()
                .chain(start.map(str::parse).transpose()?.map(|id| ("refs/sbx/start".into(), id))),
        );
        let packed: String = refs.iter().map(|(name, id)| format!("{id} {name}\n")).collect();
        let pointer = self
            .git
            .head_name()?
            .map(|name| format!("ref: {}\n", name.as_bstr()))
            .or(head.map(|id| format!("{id}\n")))
            .unwrap_or_default();
        let is_current =
            |file: &str, content: &str| std::fs::read_to_string(source.join(file)).is_ok_and(|old| old == content);
        if is_current("packed-refs", &packed) && is_current("HEAD", &pointer) {
            return Ok(());
        }

        let _lock = versioned_file::lock_folder(source, || ())?;
        ["objects/pack", "refs"].iter().try_for_each(|folder| sbx_base::home::create_private(&source.join(folder)))?;
        let config = format!(
            "[core]\n\trepositoryformatversion = 1\n\tbare = true\n[extensions]\n\tobjectformat = {}\n",
            self.git.object_hash()
        );
        versioned_file::write(&source.join("config"), config.as_bytes())?;
        versioned_file::write(&source.join("HEAD"), pointer.as_bytes())?;
        let copy = Self::open(source)?;
        let shallow =
            self.git.shallow_commits()?.map(|ids| HashSet::from_iter(ids.iter().copied())).unwrap_or_default();
        let missing = self
            .missing_from(&copy, refs.values().copied().collect(), &shallow)
            .map_err(|error| self.corrupt(error))?;
        if !missing.is_empty() {
            let mut pack = tempfile::tempfile_in(source)?;
            self.write_pack(missing, &mut pack)?;
            pack.rewind()?;
            index_pack(&mut BufReader::new(pack), &source.join("objects/pack"), &copy.git)
                .map_err(|error| self.corrupt(error))?;
        }
        if !shallow.is_empty() {
            versioned_file::write(
                &source.join("shallow"),
                shallow.iter().map(|id| format!("{id}\n")).collect::<String>().as_bytes(),
            )?;
        }
        refs.iter()
            .filter(|(name, id)| name.starts_with("refs/sbx/") && self.git.has_object(id))
            .try_for_each(|(_, id)| self.export_large_files(source, *id))?;
        versioned_file::write(&source.join("packed-refs"), packed.as_bytes())
    }

    fn missing_from(
        &self,
        copy: &Self,
        mut pending: Vec<ObjectId>,
        shallow: &HashSet<ObjectId>,
    ) -> Result<Vec<ObjectId>> {
        let mut known = copy.git.objects.clone();
        known.refresh_never();
        let mut seen = HashSet::new();
        let mut missing = Vec::new();
        let mut is_new = |id: ObjectId| seen.insert(id) && !gix::objs::Exists::exists(&known, &id);
        pending.retain(|id| is_new(*id));
        while let Some(id) = pending.pop() {
            let object = self.git.find_object(id)?;
            let links = links(&ObjectRef::from_bytes(&object.data, object.kind, self.git.object_hash())?);
            for (link, kind) in links
                .into_iter()
                .filter(|(link, kind)| !(*kind == Kind::Commit && shallow.contains(&id)) && is_new(*link))
            {
                ensure!(kind != Kind::Blob || self.git.has_object(link), "the file {link} is missing");
                if kind == Kind::Blob { missing.push(link) } else { pending.push(link) }
            }
            // Git knows the empty tree without storing it.
            missing
                .extend(Some(id).filter(|id| !id.is_empty_tree() || gix::objs::Exists::exists(&self.git.objects, id)));
        }
        Ok(missing)
    }

    /// Deltas are copied as they are where their base is in the pack too.
    fn write_pack(&self, ids: Vec<ObjectId>, pack: &mut std::fs::File) -> Result<()> {
        let mut objects = self.git.objects.clone().into_inner().into_arc()?;
        objects.prevent_pack_unload();
        let progress = gix::progress::Discard;
        let as_is = output::count::objects::ObjectExpansion::AsIs;
        let (counts, _) = output::count::objects_unthreaded(
            &objects,
            &mut ids.into_iter().map(Ok),
            &progress,
            &Default::default(),
            as_is,
        )?;
        let total = u32::try_from(counts.len())?;
        let entries = gix::parallel::InOrderIter::from(output::entry::iter_from_counts(
            counts,
            objects,
            Box::new(progress),
            Default::default(),
        )?);
        let mut writer = output::bytes::FromEntriesIter::new(
            entries,
            BufWriter::new(pack),
            total,
            gix_pack::data::Version::V2,
            self.git.object_hash(),
        );
        writer.try_for_each(|written| written.map(drop))?;
        Ok(std::io::Write::flush(&mut writer.into_write())?)
    }

    /// The Git LFS files of one commit, as far as the host has them.
    fn export_large_files(&self, source: &Path, commit: ObjectId) -> Result<()> {
        if !self.git.common_dir().join("lfs/objects").exists() {
            return Ok(());
        }
        for (_, _, id) in self
            .files(commit)?
            .into_iter()
            .filter(|(_, _, id)| self.git.find_header(*id).is_ok_and(|header| header.size() < 1024))
        {
            let pointer = self.git.find_object(id)?;
            let hash = std::str::from_utf8(&pointer.data)
                .ok()
                .and_then(|text| text.lines().find_map(|line| line.strip_prefix("oid sha256:")))
                .unwrap_or_default();
            if let Some((from, to)) = Self::lfs_object(self.git.common_dir(), hash).zip(Self::lfs_object(source, hash))
                && from.symlink_metadata().is_ok_and(|found| found.is_file())
                && !to.exists()
            {
                sbx_base::home::create_private(to.parent().unwrap_or(source))?;
                std::fs::hard_link(&from, &to).or_else(|_| std::fs::copy(&from, &to).map(drop))?;
            }
        }
        Ok(())
    }
}
