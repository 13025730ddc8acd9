//! What only the guest sees: the owners that it gives to files, and the stubs that it asks for.

use super::test_agent::git;
use super::test_client::TestClient;
use crate::changes::Event;
use crate::fuse::{InHeader, SetAttr, opcode, set};
use rustix::io::{Errno, Result};
use sbx_protocol::{AGENT_ID, STUB_MODE};
use std::fs;
use std::path::PathBuf;
use zerocopy::IntoBytes;

const DATABASE: u32 = 999;

struct Project {
    root: tempfile::TempDir,
    guest: TestClient,
}

impl Project {
    /// `src/main.rs` is tracked, and `data` is empty.
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let top = root.path().join("p");
        for folder in ["src", "data"] {
            fs::create_dir_all(top.join(folder)).unwrap();
        }
        fs::write(top.join("src/main.rs"), "").unwrap();
        for line in ["init -q --template=", "add src"] {
            git(&top, line).unwrap();
        }
        Self { guest: TestClient::start(root.path(), "changes", &["p"]), root }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join("p").join(name)
    }

    fn chown(&mut self, path: &str, id: u32) {
        let node = self.guest.look_up(path).node;
        let wanted = SetAttr { valid: set::UID | set::GID, uid: id, gid: id, ..SetAttr::default() };
        self.guest.ask(opcode::SETATTR, node, &[wanted.as_bytes()]).unwrap();
    }

    fn owner(&mut self, path: &str) -> u32 {
        self.guest.look_up(path).attr.uid
    }

    fn make_folder(&mut self, path: &str, mode: u32, uid: u32) -> Result<()> {
        let (node, name) = self.guest.place(path);
        let header = InHeader { opcode: opcode::MKDIR, node, uid, gid: uid, ..InHeader::default() };
        self.guest.send(header, &[[mode, 0].as_bytes(), &name]).map(drop)
    }

    fn remove_folder(&mut self, path: &str) {
        let (folder, name) = self.guest.place(path);
        self.guest.ask(opcode::RMDIR, folder, &[&name]).unwrap();
    }
}

#[test]
fn a_folders_owner_has_all_that_is_in_it_across_a_rename_and_a_restart() {
    let mut project = Project::new();
    project.chown("0/data", DATABASE);
    project.guest.write("0/data/table", b"rows").unwrap();
    project.guest.rename("0/data", "0/moved").unwrap();
    project.guest = TestClient::start(project.root.path(), "changes", &["p"]);
    assert_eq!(["0/moved", "0/moved/table", "0/src"].map(|path| project.owner(path)), [DATABASE, DATABASE, AGENT_ID]);
}

#[test]
fn the_projects_source_stays_the_agents() {
    let mut project = Project::new();
    for path in ["0/src/main.rs", "0/src", "0/.git", "0"] {
        project.chown(path, DATABASE);
        assert_eq!(project.owner(path), AGENT_ID, "{path}");
    }
}

#[test]
fn what_another_user_makes_is_theirs_and_what_root_has_is_the_agents() {
    let mut project = Project::new();
    project.make_folder("0/data/own", 0o700, DATABASE).unwrap();
    project.make_folder("0/data/roots", 0o700, 0).unwrap();
    assert_eq!(["0/data/own", "0/data/roots"].map(|path| project.owner(path)), [DATABASE, AGENT_ID]);
    project.chown("0/data/own", 0);
    assert_eq!(project.owner("0/data/own"), AGENT_ID);
}

#[test]
fn an_owner_goes_with_its_folder() {
    let mut project = Project::new();
    project.chown("0/data", DATABASE);
    project.remove_folder("0/data");
    fs::create_dir(project.path("data")).unwrap();
    assert_eq!(project.owner("0/data"), AGENT_ID);
}

#[test]
fn a_requested_stub_never_touches_the_hosts_folder() {
    let mut project = Project::new();
    assert_eq!(project.make_folder("0/src", STUB_MODE, 0), Err(Errno::EXIST));
    project.make_folder("0/old", STUB_MODE, 0).unwrap();
    assert!(!project.path("old").exists());
    fs::write(project.path("old"), "the user's").unwrap();
    project.remove_folder("0/old");
    assert_eq!(fs::read(project.path("old")).unwrap(), b"the user's");
}

#[test]
fn no_stub_is_made_in_a_git_folder_or_where_the_user_shares() {
    let mut project = Project::new();
    let recorder = &mut project.guest.server.overlay.recorder;
    let mut scan = recorder.rules.scan.clone();
    scan.settings.share = vec![".venv".into()];
    recorder.record(&Event::Survey(scan.into())).unwrap();
    for path in ["0/.venv", "0/.git/hooks"] {
        assert_eq!(project.make_folder(path, STUB_MODE, 0), Err(Errno::PERM), "{path}");
    }
}

#[test]
fn the_users_later_environment_is_hidden_after_the_guest_has_moved_its_own_away() {
    let mut project = Project::new();
    project.guest.make_folder("0/.venv").unwrap();
    project.guest.rename("0/.venv", "0/aside").unwrap();
    project.remove_folder("0/aside");
    fs::create_dir(project.path(".venv")).and_then(|()| fs::write(project.path(".venv/.gitignore"), "*")).unwrap();
    assert_eq!(project.guest.look_up("0/.venv").node, 0);
}
