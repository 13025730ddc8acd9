//! Nothing that the user's git takes a commit from names one that has an unapproved trigger.

use super::holds::{TRIGGER, commit_trigger, project};
use super::*;

/// No ref names it, and nothing is held.
fn commit_by_hand(project: &mut Project) -> String {
    project.agent.write("text", b"agent\n");
    let blob = project.agent.git("hash-object -w text").unwrap();
    project.agent_git(&[&format!("update-index --cacheinfo 100644,{},{TRIGGER}", blob.trim())]);
    let tree = project.agent.git("write-tree").unwrap();
    let commit = project.agent.git(&format!("commit-tree -p HEAD -m by-hand {}", tree.trim())).unwrap();
    project.agent_git(&["read-tree HEAD"]);
    commit.trim().into()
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
    let commit = commit_by_hand(&mut project) + "\n";
    project.agent.make_folder(".git/rebase-merge");
    let names = [
        "refs/tags/main",
        "refs/main",
        "main",
        "ORIG_HEAD",
        "MERGE_HEAD",
        "FETCH_HEAD",
        "fetch_head",
        "rebase-merge/orig-head",
    ];
    for name in names.map(|name| format!(".git/{name}")) {
        let side = project.git(&["rev-parse side"]);
        let missing = format!("{}\n", "1".repeat(40));
        let refused =
            [&commit, &format!("{side}{commit}"), &missing, "ref: refs/sbx/held/x\n", "ref:refs/sbx/held/x\n"];
        let unmerged = format!("{side}{}\tnot-for-merge\t\n", commit.trim());
        if name.ends_with("MERGE_HEAD") {
            project.agent.write(&name, unmerged.as_bytes());
            assert!(!project.path(&name).exists());
        }
        for (value, lands) in refused.map(|value| (value, false)).into_iter().chain([(&*side, true)]) {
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
fn a_reflog_takes_no_line_that_leads_to_a_commit_made_by_hand() {
    let mut project = project();
    let commit = commit_by_hand(&mut project);
    let missing = "1".repeat(40);
    let [main, side] = ["main", "side"].map(|name| project.git(&[&format!("rev-parse {name}")]).trim().to_owned());
    let line = |old: &str, new: &str, why: &str| format!("{old} {new} T <t@t.invalid> 1900000000 +0000\t{why}\n");
    let from = |name: &str| line(&main, &main, &format!("checkout: moving from {name} to main"));
    let forged = [
        line(&main, &commit, "a") + &line(&commit, &main, "b"),
        line(&missing, &main, "c"),
        from(&commit),
        from(&commit[..8]),
        from("side~0"),
        main.clone(),
    ];
    for lines in forged {
        let log = project.read(".git/logs/HEAD");
        project.agent.append(".git/logs/HEAD", lines.as_bytes());
        project.agent.replace(".git/logs/HEAD", (log.clone() + &lines).as_bytes(), 0o644);
        project.agent.write("other", lines.as_bytes());
        project.agent.rename("other", ".git/logs/HEAD");
        let log = project.read(".git/logs/HEAD");
        assert!(log.ends_with('\n') && ![&commit[..8], &missing, "~"].iter().any(|name| log.contains(name)), "{log}");
    }
    let mut log = project.read(".git/logs/HEAD");
    for lines in [from("side"), from("side"), from(&side), line(&side, &main, "d")] {
        project.agent.append(".git/logs/HEAD", lines.as_bytes());
        log += &lines;
        assert_eq!((project.read(".git/logs/HEAD"), project.held()), (log.clone(), vec![]));
    }
}

#[test]
fn the_agents_everyday_git_leaves_both_sides_the_same_reflogs() {
    let mut project = project();
    project.write(TRIGGER, "dropped\n");
    project.git(&["commit -qam dropped", "reset -q --hard HEAD~"]);
    project.agent.append("a", b"6\n");
    let lines =
        ["commit -qam one", "checkout -q side", "checkout -q -", "checkout -q -", "checkout -q -", "rebase -q side"];
    for line in lines.into_iter().chain([
        "tag --create-reflog mark",
        "reflog delete HEAD@{2}",
        "reflog expire --expire=all side",
    ]) {
        project.agent_git(&[line]);
        let all = "log -g --all --format=%gd%h%gs";
        assert_eq!(project.git(&[all]), project.agent.git(all).unwrap(), "{line}");
    }
    assert_eq!(project.git(&["reflog side", "reflog -2 --format=%s main"]), "one\none\n");
    let log = project.read(".git/logs/refs/heads/main");
    project.agent.rename(".git/logs/refs/heads/main", ".git/logs/refs/.tmp-renamed-log");
    project.agent.rename(".git/logs/refs/.tmp-renamed-log", ".git/logs/refs/heads/new");
    assert_eq!((project.read(".git/logs/refs/heads/new"), project.held()), (log, vec![]));
}

#[test]
fn a_reftable_takes_no_reflog_that_leads_to_a_commit_made_by_hand() {
    let mut project = project();
    project.use_reftable();
    // Enough for several blocks of each kind, and their indexes.
    let name = |number: u32| format!("many/{number}{}", "x".repeat(200));
    let many = String::from_iter((0..100).map(|number| format!("create refs/heads/{} HEAD\n", name(number))));
    fs::write(project.root.path().join("many"), many).unwrap();
    project.restart();
    project.agent.append("a", b"6\n");
    project.agent_git(&["commit -qam one", "checkout -q side", "checkout -q -", "branch -m new"]);
    project.agent_git(&["revert --no-edit HEAD", "reset -q --hard HEAD~"]);
    project.agent_git(&[
        &format!("-c alias.m=!git\tupdate-ref\t--stdin<{}/many m", project.root.path().display()),
        "pack-refs",
    ]);
    assert_eq!(project.git(&[&format!("reflog --format=%s {}", name(99)), "log -1 --format=%s @{-1}"]), "one\nside\n");

    let commit = commit_by_hand(&mut project);
    let tree = project.git(&[&format!("rev-parse {commit}^{{tree}}")]);
    let through_head =
        |name: &str| vec![format!("update-ref refs/heads/new {name}"), "update-ref refs/heads/new HEAD@{1}".into()];
    let through_tag =
        [("--create-reflog refs/tags/mark", tree.trim()), ("refs/tags/mark", "new"), ("AUTO_MERGE", tree.trim())]
            .map(|(name, value)| format!("update-ref {name} {value}"))
            .to_vec();
    for (name, lines, lands) in
        [("commit", through_head(&commit), false), ("tree", through_tag, false), ("side", through_head("side"), true)]
    {
        let copy = project.root.path().join(name);
        test_agent::write_tree(&copy, &project.tree());
        for line in lines.iter().map(String::as_str).chain(["pack-refs"]) {
            test_agent::git(&copy, line).unwrap();
        }
        let list = fs::read_to_string(copy.join(".git/reftable/tables.list")).unwrap();
        let table = format!(".git/reftable/{}", list.trim());
        project.agent.write(&table, &fs::read(copy.join(&table)).unwrap());
        project.agent.write("list", list.as_bytes());
        assert_eq!(project.agent.guest.rename("0/list", "0/.git/reftable/tables.list").is_ok(), lands);
    }
    assert_eq!(project.git(&["log -1 --format=%s HEAD@{1}"]), "side\n");
}

#[test]
fn an_operation_that_the_agent_has_paused_goes_on_only_with_what_may_land() {
    let mut project = project();
    let commit = commit_by_hand(&mut project);
    let side = project.git(&["rev-parse side"]);
    for list in [".git/rebase-merge/git-rebase-todo", ".git/sequencer/todo"] {
        project.agent.make_folder(list.rsplit_once('/').unwrap().0);
        for (picked, lands) in [(&*commit, false), (&commit[..8], false), (side.trim(), true)] {
            project.agent.write(list, format!("pick {picked} subject\n").as_bytes());
            assert_eq!(project.path(list).exists(), lands, "{list} {picked}");
        }
    }
    project.agent.make_folder(".git/rebase-apply");
    project.agent.write(".git/rebase-apply/0002", b"patch\n");
    assert_eq!(project.held(), [".git/rebase-apply/0002"]);
    project.agent.remove(".git/rebase-apply/0002");
    assert_eq!(project.held(), [""; 0]);
}

#[test]
fn the_guest_keeps_the_reflog_lines_that_the_host_does_not_get() {
    let mut project = project();
    let subjects = "reflog -3 --format=%s";
    commit_trigger(&mut project);
    project.agent_git(&["reset -q --hard HEAD~"]);
    assert_eq!(
        [project.agent.git(subjects).unwrap(), project.git(&[subjects])],
        ["trigger\nagent\ntrigger\n", "trigger\ntrigger\nside\n"]
    );
    project.git(&["commit -qm user --allow-empty"]);
    project.agent_git(&["commit -qm more --allow-empty"]);
    assert_eq!(project.agent.git("reflog -4 --format=%s").unwrap(), "more\nuser\ntrigger\nagent\n");
    assert_eq!((project.git(&[subjects]), project.held()), ("more\nuser\ntrigger\n".into(), vec![]));
    project.git(&["gc -q --prune=now"]);
    project.agent_git(&["fsck"]);
}

#[test]
fn the_entry_before_a_merge_of_sbxs_has_the_users_commit() {
    for commits_on_the_merge in [false, true] {
        let mut project = project();
        commit_trigger(&mut project);
        project.git(&["commit -qm user --allow-empty"]);
        if commits_on_the_merge {
            project.agent_git(&["commit -qm more --allow-empty"]);
            assert!(project.agent.git("log --format=%s main@{1}").unwrap().contains("user"));
        }
        project.apply(false);
        assert_eq!(project.git(&["log -1 --format=%s main@{1}", "log -1 --format=%s HEAD@{1}"]), "user\nuser\n");
    }
}

#[test]
fn the_user_can_continue_the_agents_cherry_pick_and_nothing_outlasts_their_abort() {
    for (command, end) in
        [("cherry-pick main..c", "cherry-pick --continue"), ("rebase --apply main c", "rebase --abort")]
    {
        let mut project = project();
        project.git(&["checkout -qb c"]);
        for (name, subject) in [("a", "c1"), ("b", "c2"), ("d", "c3")] {
            project.write(name, subject);
            project.git(&["add -A", &format!("commit -qm {subject}")]);
        }
        project.git(&["checkout -q main"]);
        project.write("a", "main\n");
        project.git(&["commit -qam main"]);
        project.agent.git(command).unwrap_err();
        assert_eq!(project.held().is_empty(), command.starts_with("cherry-pick"));
        project.git(&["add a", end]);
        assert_eq!((project.git(&["log -1 --format=%s"]).trim(), project.held()), ("c3", vec![]));
        project.agent.make_folder(".git/rebase-apply");
        assert_eq!(project.agent.read(".git/rebase-apply/0002"), None);
    }
}

#[test]
fn a_held_stash_lands_whole_after_the_users_gc() {
    let mut project = project();
    for name in ["a", TRIGGER] {
        project.agent.append(name, b"agent\n");
        project.agent_git(&[&format!("stash push -qm {name}")]);
    }
    project.git(&["gc -q"]);
    project.apply(false);
    assert_eq!((project.git(&["log -1 --format=%s stash"]), project.held()), (format!("On main: {TRIGGER}\n"), vec![]));
}

#[test]
fn a_line_goes_to_the_end_of_a_long_reflog() {
    let mut project = project();
    let id = project.git(&["rev-parse HEAD"]);
    let line = |why: &str| format!("{0} {0} T <t@t.invalid> 1900000000 +0000\t{why}\n", id.trim());
    project.write(".git/logs/HEAD", line(&"long ".repeat(1 << 20)));
    project.agent.append(".git/logs/HEAD", line("agent").as_bytes());
    assert!(project.read(".git/logs/HEAD").ends_with(&format!("long \n{}", line("agent"))));
}
