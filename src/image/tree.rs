//! The names and attributes of a file system that is being assembled. Nothing here touches the host's.

use crate::extent::Extent;
use anyhow::{Context, Result, bail, ensure};
use std::collections::BTreeMap;

const MAX_LINKS_FOLLOWED: u32 = 40;
const MAX_NAME: usize = 255;
pub const MAX_NODES: usize = 4_000_000;
pub const ROOT: usize = 0;

#[derive(Clone, Copy, Default)]
pub struct Attributes {
    /// Permission bits only.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub modified: u64,
}

/// Owned by root.
pub fn with_mode(mode: u32) -> Attributes {
    Attributes { mode, ..Attributes::default() }
}

#[derive(Clone)]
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

/// What becomes of a folder that is not there.
#[derive(Clone, Copy)]
enum Missing {
    IsMade,
    Fails,
}

pub struct Tree {
    pub nodes: Vec<Node>,
}

impl Tree {
    pub fn new() -> Self {
        Self { nodes: vec![Self::plain_folder(ROOT)] }
    }

    fn plain_folder(parent: usize) -> Node {
        Node { attributes: with_mode(0o755), body: Body::Folder(BTreeMap::new()), parent }
    }

    /// Adds `path`, and any folder on the way to it. A folder never replaces what is there; all else does.
    pub fn insert(&mut self, path: &str, attributes: Attributes, body: Body) -> Result<()> {
        let (parent, name) = self.parent_of(path)?;
        if name.is_empty() || (matches!(body, Body::Folder(_)) && self.children(parent)?.contains_key(name)) {
            return Ok(());
        }
        self.adopt(name, Node { attributes, body, parent }).map(drop)
    }

    /// As a layer does it: a folder keeps the entries of a folder that is there, and replaces anything else.
    pub fn overwrite(&mut self, path: &str, attributes: Attributes, body: Body) -> Result<()> {
        let (parent, name) = self.parent_of(path)?;
        let old = if name.is_empty() { Some(parent) } else { self.children(parent)?.get(name).copied() };
        match old.filter(|&old| matches!((&self.nodes[old].body, &body), (Body::Folder(_), Body::Folder(_)))) {
            Some(folder) => self.nodes[folder].attributes = attributes,
            None => {
                self.adopt(name, Node { attributes, body, parent })?;
            }
        }
        Ok(())
    }

    pub fn hard_link(&mut self, path: &str, target: &str) -> Result<()> {
        let (folder, name) = self.parent_of(target)?;
        let node = *self.children(folder)?.get(name).context("it is a hard link to nothing")?;
        ensure!(!matches!(self.nodes[node].body, Body::Folder(_)), "it is a hard link to a folder");
        let (parent, name) = self.parent_of(path)?;
        self.name(parent, name, node)
    }

    /// What `path` leads to.
    pub fn find(&mut self, path: &str) -> Option<&mut Node> {
        let index = self.walk(ROOT, path, &mut { MAX_LINKS_FOLLOWED }, Missing::Fails).ok()?;
        self.nodes.get_mut(index)
    }

    /// The entries of the folder at `path`, if no link is on the way to it.
    pub fn entries(&mut self, path: &str) -> Option<&mut BTreeMap<String, usize>> {
        self.walk(ROOT, path, &mut 0, Missing::Fails).and_then(|folder| self.children(folder)).ok()
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, path: &str) -> bool {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        let Some(Node { body: Body::Folder(children), .. }) = self.find(folder) else { return false };
        children.remove(name).is_some()
    }

    /// For each node, whether it still has a path.
    pub fn reachable(&self) -> Vec<bool> {
        let mut reached = vec![false; self.nodes.len()];
        let mut queue = vec![ROOT];
        while let Some(index) = queue.pop() {
            reached[index] = true;
            if let Body::Folder(children) = &self.nodes[index].body {
                queue.extend(children.values());
            }
        }
        reached
    }

    fn adopt(&mut self, name: &str, node: Node) -> Result<usize> {
        let index = self.nodes.len();
        ensure!(index < MAX_NODES, "the image is over the limit of {MAX_NODES} files");
        self.name(node.parent, name, index)?;
        self.nodes.push(node);
        Ok(index)
    }

    fn name(&mut self, folder: usize, name: &str, node: usize) -> Result<()> {
        let is_valid = name.len() <= MAX_NAME && !name.contains('\0') && !matches!(name, "" | "." | "..");
        ensure!(is_valid, "no file can have that name");
        self.children(folder)?.insert(name.into(), node);
        Ok(())
    }

    fn children(&mut self, folder: usize) -> Result<&mut BTreeMap<String, usize>> {
        match &mut self.nodes[folder].body {
            Body::Folder(children) => Ok(children),
            _ => bail!("a file is in the way of a folder"),
        }
    }

    fn parent_of<'a>(&mut self, path: &'a str) -> Result<(usize, &'a str)> {
        let (folder, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.walk(ROOT, folder, &mut { MAX_LINKS_FOLLOWED }, Missing::IsMade)?, name))
    }

    fn walk(&mut self, from: usize, path: &str, links_left: &mut u32, missing: Missing) -> Result<usize> {
        let mut at = if path.starts_with('/') { ROOT } else { from };
        for name in path.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let next = match (self.children(at)?.get(name).copied(), missing) {
                _ if name == ".." => self.nodes[at].parent,
                (Some(child), _) => child,
                (None, Missing::IsMade) => self.adopt(name, Self::plain_folder(at))?,
                (None, Missing::Fails) => bail!("it does not exist"),
            };
            at = match &self.nodes[next].body {
                Body::Symlink(target) => {
                    *links_left = links_left.checked_sub(1).context("a loop of links")?;
                    self.walk(at, &target.clone(), links_left, missing)?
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
        assert!(tree.entries("usr/lib").unwrap().contains_key("libc.so"));
    }
}
