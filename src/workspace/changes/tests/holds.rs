//! What a trigger leads to is held, and so is a commit that carries it.

use super::*;
use crate::fuse::{file_type, open_flag};

pub const TRIGGER: &str = ".tool-versions";

/// With a trigger that is committed, and another version of it on `side`.
pub fn project() -> Project {
    let mut project = Project::new();
    project.write(TRIGGER, POEM);
    project.git(&["add -A", "commit -qm trigger", "checkout -qb side"]);
    project.write(TRIGGER, "side\n");
    project.write(".vscode/tasks.json", "{}\n");
    project.git(&["add -A", "commit -qm side", "checkout -q main"]);
    project.restart();
    project
}

pub fn commit_trigger(project: &mut Project) {
    project.agent.append(TRIGGER, b"agent\n");
    project.agent_git(&["commit -qam agent"]);
}

#[test]
fn a_script_that_a_trigger_runs_is_held_and_the_projects_source_is_not() {
    let mut project = Project::new();
    for (name, text) in [
        (".git/hooks/pre-commit", "#!/bin/sh\n\"$(git rev-parse --show-toplevel)/scripts/lint.sh\" && npm test\n"),
        ("scripts/lint.sh", ". \"$(dirname \"$0\")/common.sh\"\npython3 tools/check.py src/app.py\n"),
        (".mcp.json", r#"{"mcpServers":{"a":{"command":"node","args":["tools/server.js"]}}}"#),
        ("tools/check.py", "import app\nsubprocess.run(['tools/deep.sh'])\n"),
        ("src/app.py", ""),
    ] {
        project.write(name, text);
    }
    project.restart();
    for name in [
        "scripts/lint.sh",
        "scripts/common.sh",
        "tools/check.py",
        "tools/deep.sh",
        "tools/server.js",
        "src/app.py",
        "a",
    ] {
        project.agent.write(name, b"agent\n");
    }
    assert_eq!(
        project.held(),
        ["scripts/common.sh", "scripts/lint.sh", "tools/check.py", "tools/deep.sh", "tools/server.js"]
    );
}

#[test]
fn what_an_applied_trigger_runs_is_held_from_then_on() {
    let mut project = Project::new();
    project.agent.write(".envrc", b"source ./setup.sh\n");
    project.apply(false);
    project.agent.write("setup.sh", b"agent\n");
    assert_eq!(project.held(), ["setup.sh"]);
}

#[test]
fn checking_out_the_users_commits_holds_nothing_and_leaves_both_sides_clean() {
    let mut project = project();
    for branch in ["side", "main", "side"] {
        project.agent_git(&[&format!("checkout -q {branch}")]);
        assert_eq!((project.held(), project.git(&["status --short --branch"])), (vec![], format!("## {branch}\n")));
        assert_eq!(project.agent.git("status --short").unwrap(), "");
    }
}

#[test]
fn a_commit_waits_with_its_held_file_and_lands_with_it() {
    let mut project = project();
    let before = project.git(&["rev-parse HEAD"]);
    commit_trigger(&mut project);
    assert_eq!(project.agent.git("status --short").unwrap(), "");
    project.git(&["reset -q --hard", "checkout -q .", "gc -q --prune=now"]);
    assert_eq!((project.git(&["rev-parse HEAD"]), project.read(TRIGGER)), (before, POEM.into()));
    project.apply(false);
    assert_eq!(project.git(&["log -1 --format=%s", "status --short", "for-each-ref refs/sbx"]), "agent\n");
    assert_eq!(project.read(TRIGGER), format!("{POEM}agent\n"));
}

#[test]
fn a_held_commit_is_merged_with_what_the_user_has_committed_since() {
    let mut project = project();
    commit_trigger(&mut project);
    project.write(TRIGGER, format!("user\n{POEM}"));
    project.git(&["commit -qam user"]);
    project.apply(false);
    assert_eq!(project.git(&[&format!("show HEAD:{TRIGGER}"), "status --short"]), format!("user\n{POEM}agent\n"));
}

#[test]
fn a_trigger_that_a_later_commit_takes_back_still_holds_the_branch() {
    let mut project = project();
    commit_trigger(&mut project);
    project.agent.write(TRIGGER, POEM.as_bytes());
    project.agent_git(&["commit -qam back"]);
    assert_eq!(project.held(), [".git/refs/heads/main"]);
    project.apply(false);
    assert_eq!(project.git(&["log -2 --format=%s"]), "back\nagent\n");
}

#[test]
fn no_other_ref_makes_a_held_commit_pass_for_the_users() {
    let mut project = project();
    commit_trigger(&mut project);
    let commit = project.agent.git("rev-parse HEAD").unwrap();
    project.agent.write(".git/refs/heads/left.lock", commit.as_bytes());
    project.agent_git(&["branch copy", "tag mark", "update-ref refs/remotes/origin/main HEAD"]);
    project.restart();
    project.agent.write(TRIGGER, format!("{POEM}agent\n").as_bytes());
    assert_eq!(project.read(TRIGGER), POEM);
    assert!(!project.git(&["log --branches --format=%s"]).contains("agent"));
}

#[test]
fn the_guests_gc_works_while_its_commit_is_held() {
    let mut project = project();
    project.git(&["pack-refs --all"]);
    commit_trigger(&mut project);
    project.agent_git(&["gc -q --prune=now", "fsck"]);
    assert_eq!(project.agent.git("log -1 --format=%s").unwrap(), "agent\n");
    assert_eq!(project.git(&["log -1 --format=%s", "fsck --no-dangling"]), "trigger\n");
}

#[test]
fn the_guest_sees_the_users_newer_version_of_a_held_file() {
    let mut project = project();
    project.agent.write(TRIGGER, b"agent\n");
    project.git(&["checkout -q side"]);
    assert_eq!(project.agent.read(TRIGGER).unwrap(), b"side\n");
    assert_eq!((project.agent.git("status --short").unwrap(), project.held()), (String::new(), vec![TRIGGER.into()]));
}

#[test]
fn undo_takes_back_an_applied_commit_and_the_approval_with_it() {
    for restarts in [false, true] {
        let mut project = project();
        project.agent.append("a", b"6\n");
        commit_trigger(&mut project);
        project.write("mine", "user\n");
        project.git(&["add mine", "commit -qm user mine"]);
        project.agent.append("a", b"7\n");
        project.agent_git(&["commit -qam more"]);
        if restarts {
            project.restart();
        }
        project.apply(false);
        assert_eq!(project.undo(), []);
        assert_eq!((project.git(&["log -1 --format=%s"]), project.read(TRIGGER)), ("user\n".into(), POEM.into()));
        project.agent.append(TRIGGER, b"agent\n");
        assert_eq!(project.read(TRIGGER), POEM);
    }
}

#[test]
fn a_file_that_a_git_config_names_is_not_taken_for_a_script() {
    let mut project = Project::new();
    project.write("ignored", "TODO.md\ntmp/*\n");
    project.git(&["config core.excludesFile ignored"]);
    project.restart();
    project.agent.write("TODO.md", b"agent\n");
    assert_eq!(project.held(), [""; 0]);
}

#[test]
fn undo_takes_the_agents_edit_out_of_a_file_that_stays_checked_out() {
    let mut project = project();
    project.agent_git(&["checkout -q side"]);
    project.git(&["commit -qm user --allow-empty"]);
    project.agent.append(TRIGGER, b"agent\n");
    project.apply(false);
    project.undo();
    assert_eq!((project.read(TRIGGER), project.git(&["status --short"])), ("side\n".into(), String::new()));
}

#[test]
fn what_the_users_git_takes_for_uncommitted_and_discards_stays_in_the_agents_commits() {
    for discard in ["reset -q --hard", "checkout -q .", "stash -q"] {
        let mut project = project();
        project.write("gone", POEM);
        project.git(&["add gone", "commit -qm gone"]);
        project.agent.append("a", b"agent\n");
        project.agent.remove("gone");
        // `checkout .` brings back only what the index has.
        if !discard.starts_with("checkout") {
            project.agent_git(&["add gone"]);
        }
        commit_trigger(&mut project);
        project.git(&[discard]);
        project.write("a", format!("user\n{POEM}"));
        project.agent_git(&["add -A", "commit -qm more"]);
        assert_eq!((project.read("a"), project.read("gone")), (format!("user\n{POEM}"), POEM.into()), "{discard}");
        project.apply(false);
        let whole = format!("user\n{POEM}agent\n");
        assert_eq!(project.git(&["show HEAD:a", "status --short", "ls-files gone"]), whole, "{discard}");
    }
}

#[test]
fn the_guests_git_works_on_after_the_user_has_pruned_what_only_it_had() {
    let mut project = project();
    commit_trigger(&mut project);
    project.agent.append(TRIGGER, b"more\n");
    project.agent_git(&["commit -qam amended --amend"]);
    project.agent.append("a", b"staged\n");
    project.agent_git(&["add a"]);
    project.git(&["gc -q --prune=now"]);
    project.agent_git(&["fsck", "commit -qam last"]);
    project.apply(false);
    assert_eq!(project.git(&["show HEAD:a", "fsck --no-dangling"]), format!("{POEM}staged\n"));
}

#[test]
fn a_held_commit_that_conflicts_with_the_users_edit_is_reverted_by_neither_side() {
    let mut project = project();
    commit_trigger(&mut project);
    project.write(TRIGGER, format!("{POEM}user\n"));
    assert!(project.apply(false).iter().all(|applied| matches!(applied, Applied::Refused(_))));
    assert_eq!(project.agent.git("diff --numstat").unwrap(), format!("1\t0\t{TRIGGER}\n"));
    assert_eq!(project.git(&["diff --numstat"]), format!("1\t0\t{TRIGGER}\n"));
    project.apply(true);
    assert_eq!(project.git(&["log -1 --format=%s", "status --short"]), "agent\n");
}

#[test]
fn a_repository_that_the_guest_moves_keeps_all_its_refs() {
    let mut project = project();
    project.git(&["clone -q . inner", "-C inner tag -am fetched fetched origin/side"]);
    project.git(&["-C inner update-ref refs/remotes/origin/loose origin/side"]);
    project.restart();
    let refs = project.git(&["-C inner for-each-ref"]);
    project.agent.rename("inner", "moved");
    assert_eq!(project.git(&["-C moved for-each-ref", "-C moved fsck"]), refs);
}

#[test]
fn a_checkout_holds_nothing_though_a_script_stops_being_a_trigger_meanwhile() {
    let mut project = Project::new();
    project.git(&["branch old"]);
    project.write(".envrc", "sh ./setup.sh\n");
    project.write("setup.sh", POEM);
    project.git(&["add setup.sh", "commit -qm setup"]);
    project.restart();
    project.agent.remove("setup.sh");
    assert_eq!(project.held(), ["setup.sh"]);
    fs::remove_file(project.path(".envrc")).unwrap();
    project.restart();
    project.agent_git(&["checkout -qf old"]);
    assert_eq!((project.held(), project.git(&["status --short --branch"])), (vec![], "## old\n".into()));
}

#[test]
fn a_file_that_a_held_commit_adds_outlasts_the_users_clean() {
    let mut project = project();
    project.agent.make_folder("new");
    project.agent.write("new/file", b"agent\n");
    project.agent_git(&["add new"]);
    commit_trigger(&mut project);
    project.git(&["reset -q", "clean -qfd"]);
    project.agent.append("a", b"6\n");
    project.agent_git(&["commit -qam more"]);
    project.apply(false);
    assert_eq!(project.git(&["show HEAD:new/file", "status --short"]), "agent\n");
}

#[test]
fn whatever_the_user_does_after_discarding_it_the_agents_next_commit_reverts_nothing() {
    let edits = [format!("user\n{POEM}"), format!("{POEM}user\n")];
    for (name, edit) in ["a", TRIGGER].into_iter().flat_map(|name| edits.iter().map(move |edit| (name, edit))) {
        for (users, agents) in [("status", "-qam"), ("add -u", "-qam"), ("add -u", "-qm"), ("commit -qam user", "-qam")]
        {
            let mut project = project();
            project.agent.append("a", b"agent\n");
            commit_trigger(&mut project);
            project.git(&["reset -q --hard"]);
            project.write(name, edit);
            project.git(&[users]);
            project.agent_git(&[&format!("commit --allow-empty {agents} more")]);
            let shown = project.agent.git("show -U0").unwrap();
            let case = format!("{name} {edit:?} {users} {agents}");
            // Once it is staged, it is the user's own version, as if they had taken the line out by hand.
            let is_users_choice = name == "a" && users == "add -u";
            assert_eq!(shown.contains("\n-agent"), is_users_choice, "{case}: {shown}");
            assert_eq!(&project.read(name), edit, "{case}");
        }
    }
}

#[test]
fn a_link_that_a_held_commit_adds_or_changes_outlasts_the_users_stash() {
    let mut project = project();
    std::os::unix::fs::symlink("a", project.path("old")).unwrap();
    project.git(&["add old", "commit -qm link"]);
    project.agent.write("target", b"elsewhere");
    project.agent.guest.unlink("0/old").unwrap();
    for name in ["old", "new"] {
        project.agent.link(name, "elsewhere");
    }
    commit_trigger(&mut project);
    // The test agent's git is shown no links.
    let blob = project.agent.git("hash-object -w target").unwrap();
    for name in ["old", "new"] {
        project.agent_git(&[&format!("update-index --add --cacheinfo 120000,{},{name}", blob.trim())]);
    }
    project.agent_git(&["commit -qm links"]);
    project.git(&["stash -qu"]);
    project.agent_git(&["commit -qm more --allow-empty"]);
    let on_host = |project: &Project| ["old", "new"].map(|name| fs::read_link(project.path(name)).ok());
    let seen = ["0/old", "0/new"].map(|name| project.agent.guest.look_up(name).attr);
    assert_eq!(seen.map(|it| (it.mode & file_type::MASK, it.size)), [(file_type::SYMLINK, 9); 2]);
    assert_eq!(on_host(&project), [Some("a".into()), None]);
    project.git(&["stash pop -q"]);
    assert_eq!(project.agent.git("log -1 --format=%s").unwrap(), "more\n");
    project.git(&["stash -qu"]);
    project.apply(false);
    assert_eq!(on_host(&project), [Some("elsewhere".into()), Some("elsewhere".into())]);
    assert_eq!(project.held(), [""; 0]);
}

#[test]
fn what_the_agent_itself_takes_back_after_a_held_commit_stays_so() {
    let mut project = project();
    project.agent.append("a", b"agent\n");
    commit_trigger(&mut project);
    project.agent.write("a", POEM.as_bytes());
    project.git(&["update-index --refresh"]);
    assert_eq!(project.agent.git("status --short").unwrap(), " M a\n");
}

#[test]
fn the_guest_cannot_delete_the_branch_that_the_user_is_still_on() {
    let mut project = project();
    commit_trigger(&mut project);
    project.git(&["pack-refs --all"]);
    let packed = project.read(".git/packed-refs");
    for (branch, may_go) in [("main", false), ("side", true)] {
        let rest = packed.split_inclusive('\n').filter(|line| !line.ends_with(&format!("/{branch}\n")));
        project.agent.write("packed", String::from_iter(rest).as_bytes());
        assert_eq!(project.agent.guest.rename("0/packed", "0/.git/packed-refs").is_ok(), may_go);
    }
    assert_eq!(project.git(&["branch"]), "* main\n");
}

#[test]
fn a_trigger_that_git_writes_keeps_its_time_as_it_lands() {
    let mut project = project();
    for text in [POEM, "side\n"] {
        let old = std::time::UNIX_EPOCH + Duration::from_secs(1_000_000_000);
        fs::File::open(project.path(TRIGGER)).unwrap().set_modified(old).unwrap();
        let file = project.agent.guest.open(&format!("0/{TRIGGER}"), open_flag::WRONLY | open_flag::TRUNC).unwrap();
        project.agent.guest.write_to(file, text.as_bytes()).unwrap();
        let time = |project: &mut Project| project.agent.guest.look_up(&format!("0/{TRIGGER}")).attr.seconds[1];
        let written = time(&mut project);
        project.agent.guest.release(file);
        assert_eq!((time(&mut project), project.read(TRIGGER), project.held()), (written, text.into(), vec![]));
    }
}

#[test]
fn the_users_git_writes_through_no_link_of_the_guests() {
    let mut project = project();
    let outside = tempfile::NamedTempFile::new().unwrap();
    for name in [".git/COMMIT_EDITMSG", ".git/MERGE_MSG", ".git/gc.log", "link"] {
        // Not each of them is there yet.
        let _ = project.agent.guest.unlink(&format!("0/{name}"));
        project.agent.link(name, outside.path().to_str().unwrap());
        assert_eq!(project.path(name).is_symlink(), name == "link", "{name}");
    }
    project.agent.rename("link", ".git/SQUASH_MSG");
    assert!(!project.path(".git/SQUASH_MSG").is_symlink());
    project.git(&["commit -qm mine --allow-empty"]);
    assert_eq!(fs::read(outside.path()).unwrap(), b"");
}
