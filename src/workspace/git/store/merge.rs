//! Merges a guest's commits with those that the user has made meanwhile.

use super::{Difference, Entry, Store};
use crate::git::text_merge;
use crate::rooted_dirs::RootedDirs;
use gix::ObjectId;
use gix::bstr::{BStr, BString, ByteSlice};
use gix::objs::Kind;
use gix::objs::tree::EntryKind;
use std::collections::BTreeMap;

const MESSAGE: &str = "Merge the commits that sbx held";

impl Store {
    fn merge_file(&self, folders: &RootedDirs, [base, users, guests]: [Option<Entry>; 3]) -> Option<Entry> {
        let text = |entry: Option<Entry>| {
            self.blob(entry.filter(|entry| matches!(entry.kind, EntryKind::Blob | EntryKind::BlobExecutable))?.id)
        };
        let merged = text_merge::text(&text(base)?, &text(users)?, &text(guests)?)?;
        let kind = if users?.kind == base?.kind { guests?.kind } else { users?.kind };
        Some(Entry { kind, id: self.write(folders, Kind::Blob, &merged)? })
    }

    /// It has the name and the date of the user's commit, so the same merge always has the same id.
    fn write_merge(&self, folders: &RootedDirs, tree: ObjectId, parents: [ObjectId; 2]) -> Option<ObjectId> {
        let [users, guests] = parents;
        let bytes = self.read(users, Kind::Commit)?;
        let committer = bytes.lines().find_map(|line| line.strip_prefix(b"committer "))?;
        let person = committer[..=committer.rfind_byte(b'>')?].to_str_lossy();
        let time = self.commit(users)?.time.max(self.commit(guests)?.time);
        let signature = format!("{person} {time} +0000");
        let text = format!(
            "tree {tree}\nparent {users}\nparent {guests}\nauthor {signature}\ncommitter {signature}\n\n{MESSAGE}\n"
        );
        self.write(folders, Kind::Commit, text.as_bytes())
    }

    /// The commit that has both `users` and `guests`, which began at `base`. Where a file does not merge, the user's
    /// version stays if `users_wins` says so. The error is why there is no such commit.
    pub fn merge(
        &self,
        folders: &RootedDirs,
        base: Option<ObjectId>,
        [users, guests]: [ObjectId; 2],
        users_wins: impl Fn(&BStr) -> bool,
    ) -> Result<ObjectId, String> {
        if base == Some(users) || self.is_ancestor(users, guests) {
            return Ok(guests);
        }
        if self.is_ancestor(guests, users) {
            return Ok(users);
        }
        if base.is_none_or(|base| !self.is_ancestor(base, users)) {
            return Err("you have rewritten that branch meanwhile".into());
        }
        let unreadable = || String::from("its objects cannot be read or written");
        let [base, our_tree, their_tree] = [base, Some(users), Some(guests)].map(|commit| self.tree_of(commit));
        let diff = |tree: Option<ObjectId>| {
            base.zip(tree).and_then(|(base, tree)| self.diff(base, tree)).ok_or_else(unreadable)
        };
        let ours =
            BTreeMap::<BString, _>::from_iter(diff(our_tree)?.into_iter().map(|change| (change.path, change.new)));
        let mut changes = Vec::new();
        for change in diff(their_tree)? {
            let as_folder = BString::from([&change.path[..], b"/"].concat());
            let mut inside = ours.range(as_folder.clone()..).take_while(|(path, _)| path.starts_with(&as_folder));
            let mut above = change.path.find_iter("/").filter_map(|at| ours.get(change.path[..at].as_bstr()));
            let clashes = change.new.is_some() && (inside.any(|(_, it)| it.is_some()) || above.any(Option::is_some));
            let merged = match ours.get(&change.path) {
                _ if clashes => None,
                None => Some(change.new),
                Some(ours) if *ours == change.new => continue,
                Some(ours) => self.merge_file(folders, [change.old, *ours, change.new]).map(Some),
            };
            match merged {
                Some(new) => changes.push(Difference { new, ..change }),
                None if users_wins(change.path.as_bstr()) => {}
                None => return Err(format!("you have changed {:?} too, in a way that does not merge", change.path)),
            }
        }
        let tree = our_tree.and_then(|tree| self.edit(folders, tree, &changes));
        tree.and_then(|tree| self.write_merge(folders, tree, [users, guests])).ok_or_else(unreadable)
    }
}
