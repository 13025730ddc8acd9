//! The server against a model of the guest's cache, which keeps all that it may and acts on each hint.

use super::LONG;
use crate::fuse::{Attr, AttrOut, Dirent, EntryOut, InHeader, ROOT, Transfer, opcode};
use crate::server::nodes::NodeId;
use crate::server::test_client::TestClient;
use proptest::prelude::*;
use rustix::io::Result;
use sbx_host::is_portable;
use sbx_protocol::shares::{CacheHint, Call, REFRESH_GROUP};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::Duration;
use vm_memory::{Bytes, FileOffset, MmapRegion, VolatileMemory};
use zerocopy::{FromBytes, IntoBytes};

/// A folder's names, or a file's content, under each path.
type View = BTreeMap<String, Vec<u8>>;

/// The modification time and the size.
type Version = (i64, u32, u64);

struct Guest {
    root: tempfile::TempDir,
    client: TestClient,
    names: HashMap<(NodeId, String), NodeId>,
    attributes: HashMap<NodeId, Attr>,
    pages: HashMap<NodeId, (Version, Vec<u8>)>,
    requests: usize,
}

/// Long enough that a further write would show in a file's times.
fn let_times_settle() {
    std::thread::sleep(Duration::from_millis(25));
}

impl Guest {
    fn unwatched() -> Self {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("work/sub")).unwrap();
        for name in ["a", "b", "sub/a"] {
            fs::write(root.path().join("work").join(name), "first").unwrap();
        }
        let client = TestClient::start(root.path(), "changes", &["work"]);
        let_times_settle();
        Self { root, client, names: HashMap::new(), attributes: HashMap::new(), pages: HashMap::new(), requests: 0 }
    }

    /// The server has the events that it would have on this host, with room for so many watches.
    #[cfg_attr(not(target_os = "linux"), allow(unused_mut, unused_variables))]
    fn new(watch_limit: usize) -> Self {
        let mut guest = Self::unwatched();
        #[cfg(target_os = "linux")]
        if let Some(queues) = sbx_host::fs::EventQueues::open() {
            guest.client.server.watch_with(std::sync::Arc::new(queues.limited_to(watch_limit)));
        }
        guest
    }

    /// One that has seen everything, and has been told that it may keep that.
    fn warm() -> Self {
        let mut guest = Self::new(100);
        for _ in 0..2 {
            guest.view();
        }
        guest
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("work").join(name)
    }

    fn ask(&mut self, opcode: u32, node: NodeId, body: &[&[u8]]) -> Result<Vec<u8>> {
        self.requests += 1;
        self.client.ask(opcode, node, body)
    }

    fn note(&mut self, node: NodeId, attr: Attr, seconds: u64) -> Attr {
        self.attributes.remove(&node);
        self.attributes.extend((seconds == LONG.as_secs()).then_some((node, attr)));
        let version = (attr.seconds[1], attr.nanoseconds[1], attr.size);
        self.pages.retain(|other, (old, _)| *other != node || *old == version);
        attr
    }

    fn enter(&mut self, folder: NodeId, name: &str, entry: EntryOut) -> NodeId {
        self.names.remove(&(folder, name.into()));
        self.names.extend((entry.valid_seconds[0] == LONG.as_secs()).then(|| ((folder, name.into()), entry.node)));
        self.note(entry.node, entry.attr, entry.valid_seconds[1]);
        entry.node
    }

    fn look_up(&mut self, folder: NodeId, name: &str) -> NodeId {
        self.names.get(&(folder, name.into())).copied().unwrap_or_else(|| {
            let reply = self.ask(opcode::LOOKUP, folder, &[name.as_bytes(), b"\0"]).unwrap();
            self.enter(folder, name, EntryOut::read_from_bytes(&reply).unwrap())
        })
    }

    fn stat(&mut self, node: NodeId) -> Attr {
        self.attributes.get(&node).copied().unwrap_or_else(|| {
            let reply = AttrOut::read_from_bytes(&self.ask(opcode::GETATTR, node, &[]).unwrap()).unwrap();
            self.note(node, reply.attr, reply.valid_seconds)
        })
    }

    fn list(&mut self, node: NodeId) -> Vec<u8> {
        let mut names = BTreeSet::new();
        let mut request = Transfer { size: 4096, ..Transfer::default() };
        loop {
            let reply = self.ask(opcode::READDIRPLUS, node, &[request.as_bytes()]).unwrap();
            let mut rest = &reply[..];
            while let Ok((entry, after)) = EntryOut::read_from_prefix(rest) {
                let (dirent, after) = Dirent::read_from_prefix(after).unwrap();
                let name = str::from_utf8(&after[..dirent.name_length as usize]).unwrap();
                if entry.node != 0 {
                    self.enter(node, name, entry);
                    names.insert(format!("{name} "));
                }
                request.offset = dirent.next_offset;
                rest = &after[name.len().next_multiple_of(8)..];
            }
            if reply.is_empty() {
                return String::from_iter(names).into();
            }
        }
    }

    fn content(&mut self, node: NodeId) -> Vec<u8> {
        let attr = self.stat(node);
        if !self.pages.contains_key(&node) {
            let content = if attr.mode & 0o40000 != 0 {
                self.list(node)
            } else {
                self.ask(opcode::READ, node, &[Transfer { size: 4096, ..Transfer::default() }.as_bytes()]).unwrap()
            };
            self.pages.insert(node, ((attr.seconds[1], attr.nanoseconds[1], attr.size), content));
        }
        self.pages[&node].1.clone()
    }

    fn view(&mut self) -> View {
        let top = self.look_up(ROOT, "0");
        let mut view = View::from([(String::new(), self.content(top))]);
        for path in PATHS.iter().chain(&FOLDERS) {
            let node =
                path.split('/').fold(top, |folder, name| if folder == 0 { 0 } else { self.look_up(folder, name) });
            view.extend((node != 0).then(|| (path.to_string(), self.content(node))));
        }
        view
    }

    fn hosts_view(&self) -> View {
        let names = |path: &str| {
            let names = fs::read_dir(self.path(path)).ok()?.map(|it| format!("{} ", it.unwrap().file_name().display()));
            Some(String::from_iter(BTreeSet::from_iter(names)).into_bytes())
        };
        let all = PATHS.iter().chain(&FOLDERS).chain(&[""]);
        all.filter_map(|path| Some((path.to_string(), fs::read(self.path(path)).ok().or_else(|| names(path))?)))
            .collect()
    }

    /// What happens within a second.
    fn catch_up(&mut self) {
        self.client.server.follow_host(None);
        self.client.server.tick();
        self.act_on_hints();
    }

    fn act_on_hints(&mut self) {
        while let hints @ [_, ..] = &self.client.server.answer(Call::Sync).unwrap().hints[..] {
            for hint in hints {
                match hint {
                    CacheHint::Name(folder, name) => {
                        self.names.remove(&(*folder, String::from_utf8_lossy(name).into()));
                    }
                    CacheHint::Node(node) => {
                        self.names.retain(|_, other| other != node);
                        let header =
                            InHeader { opcode: opcode::GETATTR, node: *node, gid: REFRESH_GROUP, ..Default::default() };
                        if let Ok(reply) = self.client.send(header, &[]) {
                            self.note(*node, AttrOut::read_from_bytes(&reply).unwrap().attr, 0);
                        }
                    }
                    CacheHint::Prefetch(_) => {}
                }
            }
        }
    }

    fn assert_fresh(&mut self) {
        self.catch_up();
        assert_eq!(self.view(), self.hosts_view());
    }

    fn map(&self, name: &str) -> Option<MmapRegion> {
        let file = File::options().read(true).write(true).open(self.path(name)).ok()?;
        MmapRegion::from_file(FileOffset::new(file, 0), 5).ok()
    }
}

const PATHS: [&str; 7] = ["a", "b", "c", "sub/a", "sub/b", "other/a", "other/b"];
const FOLDERS: [&str; 2] = ["sub", "other"];

#[test]
fn a_second_look_at_a_folder_that_has_not_changed_takes_requests_only_on_the_portable_path() {
    let mut guest = Guest::warm();
    guest.catch_up();
    guest.requests = 0;
    assert_eq!((guest.view(), guest.requests > 0), (guest.hosts_view(), is_portable()));
}

#[test]
fn the_guests_own_new_file_causes_no_hint() {
    let mut guest = Guest::warm();
    let known = guest.client.server.tree.nodes.ids();
    guest.client.write("0/new", b"text").unwrap();
    guest.client.rename("0/new", "0/sub/moved").unwrap();
    guest.client.unlink("0/sub/moved").unwrap();
    guest.client.server.tick();
    let hints = guest.client.server.answer(Call::Sync).unwrap().hints;
    // The portable path cannot tell that nobody has the host's new files mapped.
    let is_other = |hint: &CacheHint| match hint {
        CacheHint::Node(node) => is_portable() && known.contains(node),
        CacheHint::Name(..) => false,
        CacheHint::Prefetch(_) => true,
    };
    assert!(hints.iter().all(is_other), "{hints:?}");
}

#[test]
fn init_lists_a_folder_of_many_lookups_unless_a_program_has_listed_it() {
    for is_listed in [false, true] {
        let mut guest = Guest::new(100);
        let top = guest.look_up(ROOT, "0");
        is_listed.then(|| guest.list(top));
        guest.client.write("0/new", b"text").unwrap();
        for _ in 0..8 {
            guest.client.look_up("0/a");
        }
        let hints = guest.client.server.answer(Call::Sync).unwrap().hints;
        assert_eq!(hints.contains(&CacheHint::Prefetch(top)), !is_listed && !is_portable());
    }
}

#[test]
fn each_write_through_a_mapping_shows_though_the_times_stand_still() {
    for is_mapped_first in [true, false] {
        let mut guest = if is_mapped_first { Guest::new(100) } else { Guest::warm() };
        let mapping = guest.map("a").unwrap();
        for text in [b"one..", b"two..", b"three"] {
            mapping.as_volatile_slice().write_slice(text, 0).unwrap();
            let_times_settle();
            guest.assert_fresh();
        }
    }
}

#[test]
fn a_write_through_a_later_hard_link_outside_the_share_shows() {
    let mut guest = Guest::warm();
    let outside = guest.root.path().join("outside");
    fs::hard_link(guest.path("a"), &outside).unwrap();
    for text in ["other", "again"] {
        fs::write(&outside, text).unwrap();
        guest.assert_fresh();
    }
}

#[test]
fn a_later_hard_link_is_found_by_its_event_or_its_file_is_not_kept() {
    // With two watches, both folders have one, and the third file has none.
    for watch_limit in [100, 2] {
        let mut guest = Guest::new(watch_limit);
        for _ in 0..2 {
            guest.view();
        }
        let outside = guest.root.path().join("outside");
        for name in ["a", "b", "sub/a"] {
            fs::hard_link(guest.path(name), &outside).and_then(|()| fs::write(&outside, "changed")).unwrap();
            fs::remove_file(&outside).unwrap();
        }
        guest.act_on_hints();
        assert_eq!(guest.view(), guest.hosts_view());
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_file_that_the_guest_forgets_is_watched_no_more() {
    let Some(queues) = sbx_host::fs::EventQueues::open().map(std::sync::Arc::new) else {
        return assert!(is_portable());
    };
    let mut guest = Guest::unwatched();
    guest.client.server.watch_with(queues.clone());
    guest.view();
    assert_eq!(queues.count_link_watches().unwrap(), 3);
    guest.ask(opcode::DESTROY, ROOT, &[]).unwrap();
    assert_eq!(queues.count_link_watches().unwrap(), 0);
}

#[cfg(target_os = "linux")]
#[test]
fn an_edit_shows_though_its_event_is_lost() {
    let mut guest = Guest::warm();
    let queue_size: usize =
        fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap().trim().parse().unwrap();
    for number in 0..=queue_size {
        File::open(guest.path(["a", "b"][number % 2])).unwrap();
    }
    fs::write(guest.path("c"), "new").and_then(|()| fs::remove_dir_all(guest.path("sub"))).unwrap();
    guest.assert_fresh();
}

#[test]
fn a_new_mask_takes_a_cached_file_away_and_its_end_brings_it_back() {
    let mut guest = Guest::warm();
    for (masks, listing) in [(vec!["b".into()], "a sub "), (vec![], "a b sub ")] {
        let recorder = &mut guest.client.server.overlay.recorder;
        let mut scan = recorder.rules.scan.clone();
        scan.settings.mask = masks;
        recorder.record(&crate::changes::Event::Survey(scan.into())).unwrap();
        guest.catch_up();
        let view = guest.view();
        assert_eq!((&view[""][..], view.contains_key("b")), (listing.as_bytes(), listing.contains(" b ")));
    }
}

#[test]
fn a_file_that_the_host_replaces_stays_readable_but_takes_no_first_write() {
    let mut guest = Guest::warm();
    let file = guest.client.open("0/a", 1).unwrap();
    fs::rename(guest.path("b"), guest.path("a")).and_then(|()| fs::write(guest.path("a"), "other")).unwrap();
    guest.pages.clear();
    assert_eq!(guest.content(file.node), b"first");
    assert_eq!(guest.client.write_to(file, b"lost"), Err(rustix::io::Errno::STALE));
}

#[test]
fn a_file_that_the_guest_deletes_stays_usable_however_few_can_be_pinned() {
    let mut guest = Guest::new(100);
    guest.client.server.open_files.max_pins = 10;
    let file = guest.client.open("0/a", 1).unwrap();
    let look_at_many = |guest: &mut Guest, prefix: &str| {
        for number in 0..30 {
            fs::write(guest.path(&format!("{prefix}{number}")), "").unwrap();
            guest.client.look_up(&format!("0/{prefix}{number}"));
        }
    };
    look_at_many(&mut guest, "before");
    guest.client.unlink("0/a").unwrap();
    look_at_many(&mut guest, "after");
    guest.client.write_to(file, b"F").unwrap();
    assert_eq!(guest.content(file.node), b"First");
}

#[test]
fn a_rename_of_a_file_that_the_host_has_just_replaced_has_the_guest_look_again() {
    let mut guest = Guest::warm();
    let top = guest.look_up(ROOT, "0");
    fs::write(guest.path("new"), "other").and_then(|()| fs::rename(guest.path("new"), guest.path("a"))).unwrap();
    guest.ask(opcode::RENAME, top, &[top.as_bytes(), b"a\0c\0"]).unwrap();
    let hints = guest.client.server.answer(Call::Sync).unwrap().hints;
    assert!(hints.contains(&CacheHint::Name(top, b"c"[..].into())) || !guest.names.contains_key(&(top, "a".into())));
}

#[test]
fn a_lock_folder_that_the_host_has_freed_is_taken_until_the_guest_has_seen_the_hosts_edit() {
    let mut guest = Guest::warm();
    let lock = guest.path("lock");
    fs::create_dir(&lock)
        .and_then(|()| fs::write(guest.path("a"), "other"))
        .and_then(|()| fs::remove_dir(lock))
        .unwrap();
    // On the portable path the guest asks about a file whenever it opens it.
    if !is_portable() {
        assert_eq!(guest.client.make_folder("0/lock"), Err(rustix::io::Errno::EXIST));
    }
    guest.assert_fresh();
    assert_eq!(guest.client.make_folder("0/lock"), Ok(()));
}

#[test]
fn with_no_events_a_new_command_still_sees_what_the_host_has_just_done() {
    let mut guest = Guest::unwatched();
    let [top, edited, _, _, _] = ["0", "0/a", "0/b", "0/sub", "0/c"].map(|path| guest.client.look_up(path).node);
    guest.client.look_up("0/still-absent");
    fs::write(guest.path("a"), "other").and_then(|()| fs::rename(guest.path("sub"), guest.path("c"))).unwrap();
    let name = |name: &str| CacheHint::Name(top, name.as_bytes().into());
    let hints = BTreeSet::from_iter(guest.client.server.answer(Call::Sync).unwrap().hints);
    assert_eq!(hints, BTreeSet::from([CacheHint::Node(top), CacheHint::Node(edited), name("sub"), name("c")]));
}

#[test]
fn a_file_that_the_host_deletes_while_the_guest_is_writing_it_takes_more_writes() {
    let mut guest = Guest::warm();
    let file = guest.client.open("0/a", 1).unwrap();
    guest.client.write_to(file, b"12").unwrap();
    guest.client.server.tick();
    fs::remove_file(guest.path("a")).unwrap();
    guest.client.write_to(file, b"F").unwrap();
    guest.pages.clear();
    assert_eq!(guest.content(file.node), b"F2rst");
}

#[test]
fn a_name_that_the_guest_has_freed_is_free_whatever_the_host_does() {
    let mut guest = Guest::warm();
    guest.client.unlink("0/b").unwrap();
    fs::write(guest.path("a"), "other").unwrap();
    assert_eq!(guest.client.make_folder("0/b"), Ok(()));
}

#[test]
fn the_guest_never_remembers_a_ref_or_that_a_journal_is_missing() {
    let mut guest = Guest::warm();
    crate::server::test_agent::git(&guest.path(""), "init -q --template=").unwrap();
    let paths = ["0/.git/HEAD", "0/.git/packed-refs", "0/db-journal", "0/db"];
    let is_remembered = |entry: EntryOut| entry.valid_seconds[0] > 0 || entry.valid_nanoseconds[0] > 0;
    assert_eq!(paths.map(|path| is_remembered(guest.client.look_up(path))), [false, false, false, true]);
}

proptest! {
    #![proptest_config(sbx_testing::seeded(60))]
    #[test]
    fn the_guest_sees_whatever_the_host_does(
        watch_limit in prop::sample::select(vec![0, 1, 100, 100]),
        steps in prop::collection::vec((0..13, 0..PATHS.len(), 0..PATHS.len()), 1..30),
    ) {
        let mut guest = Guest::new(watch_limit);
        let mut mappings = Vec::new();
        for (number, (action, first, second)) in steps.into_iter().enumerate() {
            let [path, other] = [first, second].map(|index| guest.path(PATHS[index]));
            let [folder, other_folder] = [first, first + 1].map(|index| guest.path(FOLDERS[index % 2]));
            let text = format!("{number:5}");
            // Many of these fail, since their file or folder is not there.
            let _ = match action {
                0 => fs::write(path, text),
                1 => path.metadata().and_then(|old| {
                    fs::write(&path, text)?;
                    File::open(&path)?.set_modified(old.modified()?)
                }),
                2 => fs::rename(path, other),
                3 => fs::remove_file(path),
                4 => fs::hard_link(path, other),
                5 => fs::create_dir(folder),
                6 => fs::remove_dir_all(folder),
                7 => fs::rename(folder, other_folder),
                _ => Ok(()),
            };
            match action {
                8 => mappings.extend(guest.map(PATHS[first])),
                9 => mappings.iter().for_each(|it| it.as_volatile_slice().write_slice(&[b'a' + number as u8], 0).unwrap()),
                10 => drop(mappings.pop()),
                11 => let_times_settle(),
                _ => {}
            }
            if action > 10 || second % 2 == 0 {
                guest.catch_up();
                prop_assert_eq!(guest.view(), guest.hosts_view());
            }
        }
    }
}
