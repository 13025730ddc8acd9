//! The file server on a host's less usual file systems: overlayfs, one that is nearly full, and no `/proc`.

use super::test_client::TestClient;
use crate::fuse::{FallocateIn, Transfer, opcode, open_flag};
use rustix::io::Errno;
use sbx_base::disk_reserve::Space;
use sbx_testing::with_mounts;
use std::fs::{self, File};
use std::path::Path;
use zerocopy::IntoBytes;

/// As a project that is part of a container's image. The pause makes a later birth time another.
const OVERLAY: &str = r#"mount -t tmpfs none .; cd "$PWD"; mkdir -p lower/work/src upper scratch merged
    echo old > lower/work/src/file; echo old > lower/work/first; ln lower/work/first lower/work/second; sleep 0.1
    mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=scratch,userxattr none merged"#;
/// Its reserve is 5 MiB.
const SMALL_DISK: &str = r#"mount -t tmpfs -o size=100m none .; cd "$PWD"; mkdir work; echo whole > work/mine"#;

#[test]
fn on_overlayfs_the_first_write_leaves_the_file_and_its_folders_as_the_guest_knows_them() {
    with_mounts("on_overlayfs_the_first_write", OVERLAY, |root| {
        let mut guest = TestClient::start(root, "changes", &["merged/work"]);
        let paths = ["0", "0/src", "0/src/file"];
        let nodes = paths.map(|path| guest.look_up(path).node);
        guest.write("0/src/file", b"new").unwrap();
        assert_eq!(nodes.map(|node| guest.ask(opcode::GETATTR, node, &[]).map(drop)), [Ok(()); 3]);
        assert_eq!(paths.map(|path| guest.look_up(path).node), nodes);
        assert_eq!(fs::read(root.join("merged/work/src/file")).unwrap(), b"new");
    });
}

#[test]
fn on_overlayfs_one_of_two_hard_links_can_be_written() {
    with_mounts("on_overlayfs_one_of_two_hard_links", OVERLAY, |root| {
        let mut guest = TestClient::start(root, "changes", &["merged/work"]);
        let file = guest.open("0/first", open_flag::WRONLY).unwrap();
        guest.write_to(file, b"new").unwrap();
        guest.release(file);
        let read = |name: &str| fs::read_to_string(root.join("merged/work").join(name)).unwrap();
        assert_eq!(["first", "second"].map(read), ["new\n", "old\n"]);
    });
}

#[test]
fn only_the_portable_path_works_without_the_descriptors_in_proc() {
    // The shell's process becomes the test's.
    let setup = "mkdir work; echo old > work/file; mount -t tmpfs none /proc/$$/fd";
    with_mounts("only_the_portable_path_works_without", setup, |root| {
        let mut guest = TestClient::start(root, "changes", &["work"]);
        let mut work = || {
            guest.write("0/file", b"new")?;
            guest.make_folder("0/sub")?;
            guest.link("0/file", "0/sub/link")?;
            guest.rename("0/sub", "0/moved")?;
            guest.unlink("0/file")
        };
        assert_eq!(work().is_ok(), sbx_host::is_portable());
        assert_eq!(fs::read(root.join("work/moved/link")).ok(), sbx_host::is_portable().then(|| b"new".into()));
    });
}

/// Appends to `0/large` until that is refused.
fn fill(guest: &mut TestClient) -> Errno {
    let file = guest.open("0/large", open_flag::WRONLY).unwrap();
    let chunk = vec![7; 64 << 10];
    let append = Transfer { size: chunk.len() as u32, open_flags: open_flag::APPEND, ..Default::default() };
    loop {
        if let Err(error) = guest.ask(opcode::WRITE, file.node, &[append.as_bytes(), &chunk]) {
            guest.release(file);
            return error;
        }
    }
}

fn space(root: &Path) -> Space {
    Space::of(File::open(root).unwrap())
}

#[test]
fn writes_to_a_share_end_at_the_reserve() {
    with_mounts("writes_to_a_share_end_at_the_reserve", SMALL_DISK, |root| {
        let mut guest = TestClient::start(root, "changes", &["work"]);
        assert_eq!(fill(&mut guest), Errno::NOSPC);
        // The record of the changes has grown since.
        assert!((4900 << 10..=6 << 20).contains(&space(root).free), "{:?}", space(root));
    });
}

#[test]
fn at_the_reserve_a_file_is_neither_emptied_nor_made_until_there_is_room() {
    with_mounts("at_the_reserve_a_file_is_neither", SMALL_DISK, |root| {
        let mut guest = TestClient::start(root, "changes", &["work"]);
        fill(&mut guest);
        let attempts = |guest: &mut TestClient| {
            [guest.write("0/mine", b"new"), guest.write("0/new", b"new"), guest.make_folder("0/folder")]
        };
        assert_eq!(attempts(&mut guest), [Err(Errno::NOSPC); 3]);
        assert_eq!(fs::read(root.join("work/mine")).unwrap(), b"whole\n");
        let large = guest.look_up("0/large").node;
        guest.unlink("0/large").unwrap();
        assert_eq!(guest.ask(opcode::FORGET, large, &[u64::MAX.as_bytes()]), Err(Errno::INPROGRESS));
        assert_eq!(attempts(&mut guest), [Ok(()); 3]);
    });
}

#[test]
fn fallocate_cannot_take_the_reserve() {
    with_mounts("fallocate_cannot_take_the_reserve", SMALL_DISK, |root| {
        let mut guest = TestClient::start(root, "changes", &["work"]);
        let file = guest.open("0/large", open_flag::WRONLY).unwrap();
        let mut allocate = |mib: u64| {
            let request = FallocateIn { length: mib << 20, ..FallocateIn::default() };
            guest.ask(opcode::FALLOCATE, file.node, &[request.as_bytes()]).map(drop)
        };
        assert_eq!([allocate(97), allocate(90)], [Err(Errno::NOSPC), Ok(())]);
    });
}
