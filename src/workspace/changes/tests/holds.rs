//! What a trigger leads to is held, and so is a commit that carries it.

use super::*;

const TRIGGER: &str = ".tool-versions";

/// With a trigger that is committed, and another version of it on `side`.
fn project() -> Project {
    let mut project = Project::new();
    project.write(TRIGGER, POEM);
    project.git(&["add -A", "commit -qm trigger", "checkout -qb side"]);
    project.write(TRIGGER, "side\n");
    project.write(".vscode/tasks.json", "{}\n");
    project.git(&["add -A", "commit -qm side", "checkout -q main"]);
    project.restart();
    project
}

fn commit_trigger(project: &mut Project) {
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
fn neither_a_reflog_nor_orig_head_leads_the_user_to_a_commit_that_was_held() {
    let mut project = project();
    commit_trigger(&mut project);
    let commit = project.agent.git("rev-parse HEAD").unwrap();
    let is_named = |project: &Project| {
        let names_it =
            |name: &&str| fs::read_to_string(project.path(name)).is_ok_and(|text| text.contains(commit.trim()));
        [".git/logs/HEAD", ".git/logs/refs/heads/main", ".git/ORIG_HEAD"].into_iter().find(names_it)
    };
    assert_eq!(is_named(&project), None);
    project.agent_git(&["reset -q --hard HEAD~"]);
    assert_eq!((is_named(&project), project.held()), (None, vec![]));
    project.agent_git(&["reset -q --hard ORIG_HEAD"]);
    project.apply(false);
    assert!(project.git(&["reflog -1 --format=%H"]).contains(&commit));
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
fn a_tag_or_a_remote_branch_waits_with_its_commit() {
    let mut project = project();
    project.git(&["update-ref refs/remotes/origin/main HEAD", "tag -am old old", "pack-refs --all"]);
    commit_trigger(&mut project);
    project.agent_git(&["tag -am before before HEAD~", "tag light", "tag -am full full", "tag -fam moved old"]);
    project.agent_git(&["update-ref refs/remotes/origin/main HEAD", "gc -q --prune=now", "fsck"]);
    let subjects = |git: &mut dyn FnMut(&str) -> String| {
        ["before", "light", "full", "old", "origin/main"].map(|name| git(&format!("log -1 --format=%s {name} --")))
    };
    let on_host =
        |project: &Project| subjects(&mut |line| test_agent::git(&project.path(""), line).unwrap_or_default());
    assert_eq!(on_host(&project), ["trigger\n", "", "", "trigger\n", "trigger\n"]);
    let in_guest = subjects(&mut |line| project.agent.git(line).unwrap());
    assert_eq!(project.git(&["fsck --no-dangling"]), "");
    assert_eq!(project.held(), [TRIGGER, ".git/refs/heads/main"]);
    project.apply(false);
    assert_eq!(on_host(&project), in_guest);
}

#[test]
fn no_name_that_the_user_might_type_leads_to_a_commit_made_by_hand() {
    let mut project = project();
    project.agent.write("text", b"agent\n");
    let blob = project.agent.git("hash-object -w text").unwrap();
    project.agent_git(&[&format!("update-index --cacheinfo 100644,{},{TRIGGER}", blob.trim())]);
    let tree = project.agent.git("write-tree").unwrap();
    let commit = project.agent.git(&format!("commit-tree -p HEAD -m by-hand {}", tree.trim())).unwrap();
    project.agent_git(&["read-tree HEAD"]);
    project.agent.make_folder(".git/rebase-merge");
    let names = ["refs/tags/main", "refs/main", "main", "ORIG_HEAD", "rebase-merge/orig-head"];
    for name in names.map(|name| format!(".git/{name}")) {
        for (value, lands) in [(commit.clone(), false), ("ref: refs/sbx/held/x\n".into(), false)]
            .into_iter()
            .chain([(project.git(&["rev-parse side"]), true)])
        {
            project.agent.write(&name, value.as_bytes());
            assert_eq!(project.path(&name).exists(), lands, "{name} {value}");
        }
    }
    project.agent.write("packed", format!("{} refs/tags/packed\n", commit.trim()).as_bytes());
    assert_eq!(project.agent.guest.rename("0/packed", "0/.git/packed-refs"), Err(rustix::io::Errno::ROFS));
}

#[test]
fn a_fetched_commit_with_a_new_trigger_waits_for_the_users_own_fetch() {
    let mut project = project();
    let remote = project.root.path().join("remote");
    project.git(&[&format!("clone -q . {}", remote.display()), &format!("remote add origin {}", remote.display())]);
    let publish = |name: &str| {
        fs::write(remote.join(name), "upstream\n").unwrap();
        test_agent::git(&remote, &format!("commit -qam {name}")).unwrap();
    };
    let newest = "log -1 --format=%s origin/main";
    for (name, on_host) in [("a", "a"), (TRIGGER, "a")] {
        publish(name);
        project.agent_git(&["fetch -q"]);
        assert_eq!([project.agent.git(newest).unwrap().trim(), project.git(&[newest]).trim()], [name, on_host]);
        assert_eq!(project.held(), [""; 0]);
    }
    assert_eq!(project.git(&["reflog --format=%s origin/main"]), "a\n");

    for line in ["reset -q --soft HEAD~2", "commit -qm rewritten"] {
        test_agent::git(&remote, line).unwrap();
    }
    project.agent_git(&["fetch -q", "reflog expire --expire=all --all", "gc -q --prune=now"]);
    assert_eq!(project.git(&[newest, "fsck --no-dangling"]), "a\n");

    test_agent::git(&remote, "commit -qm last --allow-empty").unwrap();
    project.git(&["fetch -q"]);
    assert_eq!(project.agent.git(newest).unwrap(), "last\n");
    project.agent_git(&["branch -qrd origin/main", "fetch -q"]);
    assert_eq!(project.git(&[newest, "for-each-ref refs/sbx"]), "last\n");
}

#[test]
fn what_the_users_git_takes_for_uncommitted_and_discards_stays_in_the_agents_commits() {
    for discard in ["reset -q --hard", "checkout -q .", "stash -q"] {
        let mut project = project();
        project.write("gone", POEM);
        project.git(&["add gone", "commit -qm gone"]);
        project.agent.append("a", b"agent\n");
        project.agent.remove("gone");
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
fn a_stash_on_top_of_a_held_commit_waits_with_it() {
    let mut project = project();
    commit_trigger(&mut project);
    project.agent.append("a", b"6\n");
    project.agent_git(&["stash push -qm later"]);
    assert_eq!(project.git(&["stash list"]), "");
    project.apply(false);
    assert_eq!((project.git(&["stash list --format=%s"]), project.held()), ("On main: later\n".into(), vec![]));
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
