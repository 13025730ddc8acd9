//! The names and attributes of a file system that is being assembled. Nothing here touches the host's.

use super::erofs::Extent;
use anyhow::{Context, Result, bail};
use std::collections::BTreeMap;

const MAX_LINKS_FOLLOWED: u32 = 16;
pub const ROOT: usize = 0;

#[derive(Clone, Copy, Default)]
pub struct Attributes {
    /// Permission bits only.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: u64,
}

pub enum Body {
    File(Extent),
    Symlink(String),
    Folder(BTreeMap<String, usize>),
}

pub struct Node {
    pub attributes: Attributes,
    pub body: Body,
    pub parent: usize,
}

pub struct Tree {
    pub nodes: Vec<Node>,
}

impl Tree {
    pub fn new() -> Self {
        Self { nodes: vec![Self::plain_folder(ROOT)] }
    }

    fn plain_folder(parent: usize) -> Node {
        Node {
            attributes: Attributes { mode: 0o755, ..Attributes::default() },
            body: Body::Folder(BTreeMap::new()),
            parent,
        }
    }

    /// Adds `path`, and any folder on the way to it. A folder never replaces what is there; all else does.
    pub fn insert(&mut self, path: &str, attributes: Attributes, body: Body) -> Result<()> {
        let (parent, name) = self.parent_of(path)?;
        if name.is_empty() || (matches!(body, Body::Folder(_)) && self.children(parent)?.contains_key(name)) {
            return Ok(());
        }
        self.adopt(name, Node { attributes, body, parent }).map(drop)
    }

    pub fn hard_link(&mut self, path: &str, target: &str) -> Result<()> {
        let (folder, name) = self.parent_of(target)?;
        let node = *self.children(folder)?.get(name).with_context(|| format!("/{path} links to nothing"))?;
        let (parent, name) = self.parent_of(path)?;
        self.children(parent)?.insert(name.into(), node);
        Ok(())
    }

    fn adopt(&mut self, name: &str, node: Node) -> Result<usize> {
        let index = self.nodes.len();
        self.children(node.parent)?.insert(name.into(), index);
        self.nodes.push(node);
        Ok(index)
    }

    fn children(&mut self, folder: usize) -> Result<&mut BTreeMap<String, usize>> {
        match &mut self.nodes[folder].body {
            Body::Folder(children) => Ok(children),
            _ => bail!("a file is in the way of a folder"),
        }
    }

    fn parent_of<'a>(&mut self, path: &'a str) -> Result<(usize, &'a str)> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.walk(ROOT, folder, MAX_LINKS_FOLLOWED)?, name))
    }

    fn walk(&mut self, from: usize, path: &str, links_left: u32) -> Result<usize> {
        let mut at = if path.starts_with('/') { ROOT } else { from };
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let next = match self.children(at)?.get(name).copied() {
                _ if name == ".." => self.nodes[at].parent,
                Some(child) => child,
                None => self.adopt(name, Self::plain_folder(at))?,
            };
            at = match &self.nodes[next].body {
                Body::Symlink(target) => {
                    self.walk(at, &target.clone(), links_left.checked_sub(1).context("a loop of links")?)?
                }
                _ => next,
            };
        }
        Ok(at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_under_a_linked_folder_lands_at_the_target() {
        let mut tree = Tree::new();
        let mut link = |path, target: &str| tree.insert(path, Attributes::default(), Body::Symlink(target.into()));
        link("lib", "../../usr/lib").unwrap();
        link("lib/libc.so", "libc.so.6").unwrap();
        link("loop", "loop").unwrap();
        assert!(link("loop/file", "anything").is_err());
        let folder = tree.walk(ROOT, "usr/lib", 0).unwrap();
        assert!(tree.children(folder).unwrap().contains_key("libc.so"));
    }
}
