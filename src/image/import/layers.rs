//! Lays a layer, which may be hostile, over those beneath it.

use super::Root;
use crate::oci::MAX_IMAGE;
use crate::tree::{Attributes, Body, MAX_NODES};
use anyhow::{Context, Result, ensure};
use sbx_base::size::Size;
use sbx_packages::deb::tidy;
use std::cell::Cell;
use std::io::{self, BufReader, Read};
use tar::{Entry, EntryType};

const WHITEOUT: &str = ".wh.";
/// After that prefix: nothing from beneath is left in this folder.
const OPAQUE: &str = ".wh..opq";
const MAX_PATH: usize = 4095;
/// Of the headers of one entry, which are read into memory.
const MAX_HEADERS: u64 = 1 << 20;
const MAX_NAMES: Size = Size::mib(512);
/// Any image may unpack to this much, and to so many times its stored size besides.
const FREE_EXPANSION: (Size, u64) = (Size::mib(1024), 100);

/// What all the layers of an image may take together.
pub struct Allowance {
    limit: Size,
    content: u64,
    names: u64,
    entries: usize,
}

impl Allowance {
    pub fn for_stored(size: u64) -> Self {
        let limit = size.saturating_mul(FREE_EXPANSION.1).saturating_add(FREE_EXPANSION.0.0).min(MAX_IMAGE.0);
        Self { limit: Size(limit), content: 0, names: 0, entries: 0 }
    }

    fn spend(&mut self, content: u64, names: usize) -> Result<()> {
        self.content = self.content.saturating_add(content);
        (self.names, self.entries) = (self.names + names as u64, self.entries + 1);
        ensure!(self.content <= self.limit.0, "it unpacks to more than its limit of {}", self.limit.rounded());
        ensure!(self.names <= MAX_NAMES.0, "its paths are over the limit of {} together", MAX_NAMES.rounded());
        ensure!(self.entries <= MAX_NODES, "the image is over the limit of {MAX_NODES} files");
        Ok(())
    }
}

/// Keeps the tar reader from taking more than was meant for it.
struct LimitedReader<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(left.ok_or_else(|| io::Error::other("a file's headers are over the limit of 1 MiB"))?);
        Ok(length)
    }
}

enum Change {
    Node(Attributes, Body),
    HardLink(String),
    /// A device or a pipe, which is left out.
    Special,
}

fn inside(path: &[u8]) -> Result<String> {
    let path = tidy(path);
    ensure!(path.len() <= MAX_PATH, "a path is over the limit of {MAX_PATH} bytes");
    ensure!(path.split('/').all(|name| name != ".."), "the path {path} has `..` in it");
    Ok(path)
}

fn change(root: &Root, entry: &mut Entry<'_, impl Read>) -> Result<Change> {
    let header = entry.header();
    let id = |field: io::Result<u64>| u32::try_from(field.unwrap_or(0)).context("its owner's number is too large");
    let uid = id(header.uid())?;
    let gid = id(header.gid())?;
    let modified = header.mtime().unwrap_or(0);
    let attributes = Attributes { mode: header.mode()? & 0o7777, uid, gid, modified };
    let target = entry.link_name_bytes().unwrap_or_default().into_owned();
    let body = match header.entry_type() {
        EntryType::Link => return inside(&target).map(Change::HardLink),
        EntryType::Symlink => {
            let target = String::from_utf8_lossy(&target);
            ensure!((1..=MAX_PATH).contains(&target.len()), "its target is empty, or longer than {MAX_PATH} bytes");
            Body::Symlink(target.into())
        }
        EntryType::Directory => Body::Folder(Default::default()),
        EntryType::Regular if entry.path_bytes().ends_with(b"/") => Body::Folder(Default::default()),
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Body::File(root.image.store(entry.size(), entry)?)
        }
        _ => return Ok(Change::Special),
    };
    Ok(Change::Node(attributes, body))
}

/// A whiteout hides only what is beneath its layer, wherever in that it comes. So all else waits for the end.
pub fn apply(root: &mut Root, layer: impl Read, allowance: &mut Allowance) -> Result<()> {
    let limit = Cell::new(MAX_HEADERS);
    let mut changes = Vec::new();
    let mut archive = tar::Archive::new(LimitedReader(BufReader::with_capacity(256 << 10, layer), &limit));
    for entry in archive.entries()? {
        let mut entry = entry.context("it is not a whole tar file")?;
        let path = inside(&entry.path_bytes())?;
        let headers = MAX_HEADERS - limit.get();
        allowance.spend(
            entry.size().saturating_add(headers),
            path.len() + entry.link_name_bytes().map_or(0, |to| to.len()),
        )?;
        limit.set(entry.size());
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", &path));
        match (name.strip_prefix(WHITEOUT), root.tree.entries(folder)) {
            (Some(OPAQUE), Some(entries)) => entries.clear(),
            (Some(hidden), Some(entries)) => {
                entries.remove(hidden);
            }
            (Some(_), None) => {}
            (None, _) if entry.header().entry_type().is_pax_global_extensions() => {}
            (None, _) => changes.push((change(root, &mut entry).with_context(|| format!("/{path}"))?, path)),
        }
        io::copy(&mut entry, &mut io::sink())?;
        limit.set(MAX_HEADERS);
    }
    for (change, path) in changes {
        match change {
            Change::Node(attributes, body) => root.tree.overwrite(&path, attributes, body),
            Change::HardLink(target) => root.tree.hard_link(&path, &target),
            Change::Special => Ok(_ = root.tree.remove(&path)),
        }
        .with_context(|| format!("/{path}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::erofs;
    use crate::tree::Tree;
    use proptest::prelude::*;

    /// Of `folder/`, `link -> target`, `hard => target` and `file`, which holds its own name. All belong to `owner`.
    fn layer(owner: u64, entries: &[impl AsRef<str>]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for entry in entries.iter().map(AsRef::as_ref) {
            let (kind, path, target) = match (entry.split_once(" -> "), entry.split_once(" => ")) {
                (Some((path, target)), _) => (EntryType::Symlink, path, target),
                (_, Some((path, target))) => (EntryType::Link, path, target),
                _ if entry.ends_with('/') => (EntryType::Directory, entry, ""),
                _ => (EntryType::Regular, entry, ""),
            };
            let content = if kind.is_file() { path } else { "" };
            bytes.extend(header(kind, path, target, content.len() as u64, owner).into_iter().chain(content.bytes()));
            bytes.resize(bytes.len().next_multiple_of(512), 0);
        }
        bytes
    }

    fn header(kind: EntryType, path: &str, target: &str, size: u64, owner: u64) -> [u8; 512] {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_size(size);
        header.set_mode(0o4711);
        header.set_uid(owner);
        header.set_cksum();
        *header.as_bytes()
    }

    /// As it is read back from the finished image. Nothing else may have been written.
    fn unpacked(layers: &[Vec<u8>]) -> Result<Root> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("image");
        let mut allowance = Allowance::for_stored(0);
        let mut root = Root::create(&path)?;
        let applied = layers.iter().try_for_each(|layer| apply(&mut root, &layer[..], &mut allowance));
        assert_eq!(folder.path().read_dir()?.count(), 1);
        applied.and_then(|()| root.image.finish(&root.tree))?;
        let file = std::fs::File::open(path)?;
        Ok(Root { tree: erofs::read(&file)?, image: erofs::Writer::new(file) })
    }

    fn names(tree: &mut Tree, folder: &str) -> Vec<String> {
        tree.entries(folder).unwrap().keys().cloned().collect()
    }

    #[test]
    fn a_whiteout_hides_only_what_is_beneath_its_layer() {
        let lower = layer(0, &["a/gone/x", "a/stays", "a/again", "b/old", "c/kept", "d -> c"]);
        let upper =
            layer(0, &["a/.wh.gone", "a/again/", "a/.wh.again", "b/new", "b/.wh..wh..opq", "d/", "d/.wh..wh..opq"]);
        let tree = &mut unpacked(&[lower, upper]).unwrap().tree;
        assert_eq!(
            ["a", "b", "c", "d"].map(|folder| names(tree, folder).join(" ")),
            ["again stays", "new", "kept", ""]
        );
    }

    #[test]
    fn owners_and_modes_are_the_last_layers_and_a_hard_link_keeps_its_content() {
        let layers = [layer(1, &["./d/", "./d/f", "d/g => d/f"]), layer(70_000, &["d/", "/d/f", "h => d/g"])];
        let mut root = unpacked(&layers).unwrap();
        assert_eq!(["d/f", "d/g", "h"].map(|path| root.text(path).unwrap()), ["/d/f", "./d/f", "./d/f"]);
        let owners = ["d", "d/f", "h"].map(|path| root.tree.find(path).unwrap().attributes).map(|it| (it.uid, it.mode));
        assert_eq!(owners, [(70_000, 0o4711), (70_000, 0o4711), (1, 0o4711)]);
    }

    #[test]
    fn a_link_that_escapes_leads_into_the_image() {
        let outside = tempfile::tempdir().unwrap();
        let place = outside.path().display();
        let entries = [&format!("a -> {place}"), "a/x", &format!("b -> ../../../..{place}"), "b/y"];
        assert_eq!(names(&mut unpacked(&[layer(0, &entries)]).unwrap().tree, &place.to_string()), ["x", "y"]);
        assert_eq!(outside.path().read_dir().unwrap().count(), 0);
    }

    #[test]
    fn a_hostile_layer_is_refused_with_its_fault() {
        let long_name = [&header(EntryType::GNULongName, "x", "", 2 << 20, 0)[..], &vec![b'a'; 2 << 20]].concat();
        for (layer, fault) in [
            (layer(0, &["a/../../x"]), "has `..`"),
            (layer(0, &["x => ../etc/passwd"]), "has `..`"),
            (layer(0, &["x => /etc/passwd"]), "link to nothing"),
            (layer(0, &["d/", "d/x => d"]), "link to a folder"),
            (layer(0, &["a -> a/a/a/a", "a/x"]), "loop of links"),
            (layer(0, &["."]), "no file can have that name"),
            (layer(1 << 40, &["x"]), "too large"),
            (header(EntryType::Regular, "x", "", 1 << 31, 0).into(), "limit of 1.0GiB"),
            (header(EntryType::Regular, "x", "", 9, 0).into(), "/x"),
            (long_name, "limit of 1 MiB"),
            (vec![b'x'; 600], "not a whole tar file"),
        ] {
            let error = sbx_base::error::causes(&unpacked(&[layer]).err().unwrap());
            assert!(error.contains(fault), "{error}");
        }
    }

    proptest! {
        #![proptest_config(sbx_testing::seeded(256))]
        #[test]
        fn any_layers_give_a_tree_or_an_error(
            layers in prop::collection::vec(
                prop::collection::vec("([ab]/){0,2}(\\.wh\\.(\\.wh\\.\\.opq)?)?[ab]?( [-=]> [ab/.]{1,4})?", 0..5),
                1..4,
            ),
        ) {
            if let Ok(Root { tree, .. }) = unpacked(&Vec::from_iter(layers.iter().map(|entries| layer(0, entries)))) {
                for (index, node) in tree.nodes.iter().enumerate() {
                    let Body::Folder(children) = &node.body else { continue };
                    for (name, child) in children.iter().map(|(name, child)| (name, &tree.nodes[*child])) {
                        prop_assert!(!name.is_empty() && (child.parent == index || !matches!(child.body, Body::Folder(_))));
                    }
                }
            }
        }
    }
}
