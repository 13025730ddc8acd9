//! Merges in a real repository. The guest's work is the branch `task`, which is deleted once its commit is known.

use super::tests::Host;
use super::{MergeOutcome, MergePlan, MergeStyle, Proof};
use gix::ObjectId;

impl Host {
    fn sh(&self, script: &str) -> String {
        let mut bash = std::process::Command::new("bash");
        bash.envs([("GIT_CONFIG_GLOBAL", "/dev/null"), ("GIT_CONFIG_NOSYSTEM", "1")]).current_dir(self.0.path());
        let save = "save() { git add -Af; git commit -qm \"$1\"; }";
        let output = bash.args(["-euc", &format!("{save}; {script}")]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    /// Runs each script in turn: on `main`, on the guest's branch, and on `main` again. Returns the guest's commit.
    fn diverged([before, guests, users]: [&str; 3]) -> (Self, ObjectId) {
        let host = Self::new();
        host.sh("git config user.name Test; git config user.email test@example.com; git config commit.gpgSign false");
        host.sh(&format!("seq 9 > file; {before}; save base; git checkout -qb task; {guests}"));
        let tip = host.git("rev-parse HEAD").parse().unwrap();
        host.sh(&format!("git checkout -q main; git branch -qD task; {users}"));
        (host, tip)
    }

    fn plan(&self, tip: ObjectId, style: MergeStyle) -> MergePlan {
        self.open().plan_merge(tip, style, &Default::default()).unwrap()
    }

    fn merge(&self, tip: ObjectId, style: MergeStyle) -> anyhow::Result<MergeOutcome> {
        self.open().merge(&self.plan(tip, style), "the task")
    }

    fn triggers(&self, tip: ObjectId, style: MergeStyle) -> Vec<String> {
        let found = self.open().triggers_of(&self.plan(tip, style), Default::default(), Default::default());
        found.unwrap().into_iter().map(|trigger| trigger.path).collect()
    }

    fn is_merged(&self, tip: ObjectId) -> bool {
        self.open().unmerged([tip].into_iter(), Proof::AncestryOrSquash).unwrap().is_empty()
    }
}

const EDIT_TOP: &str = "sed -i 1s/.*/guest/ file; save guest";
const EDIT_END: &str = "sed -i 9s/.*/user/ file; save user";
const STYLES: [MergeStyle; 2] = [MergeStyle::Merge, MergeStyle::Squash];

#[test]
fn a_merge_has_both_sides_and_keeps_the_users_other_edits() {
    for style in STYLES {
        let (host, tip) = Host::diverged(["echo a > other", EDIT_TOP, &format!("{EDIT_END}; echo b > other")]);
        assert!(!host.is_merged(tip));
        assert!(matches!(host.merge(tip, style).unwrap(), MergeOutcome::Merged(_)));
        assert_eq!(host.sh("git show HEAD:file | grep [a-z]; git status --short"), "guest\nuser\n M other");
        assert!(host.is_merged(tip) && host.plan(tip, style).is_empty());
    }
}

#[test]
fn a_merge_after_a_squash_brings_what_the_agent_has_changed_or_taken_back_since() {
    for (style, is_reworded) in STYLES.into_iter().flat_map(|style| [(style, false), (style, true)]) {
        let first_try = "echo debug > debug; echo one > notes; sed -i 1s/.*/bad/ file; save first";
        let (host, first) = Host::diverged([":", first_try, EDIT_END]);
        host.merge(first, MergeStyle::Squash).unwrap();
        if is_reworded {
            host.sh("git commit -q --amend -m reworded");
        }
        let second_try = "git rm -q debug; echo two >> notes; sed -i 1s/.*/1/ file; save second";
        let tip = host.sh(&format!("git checkout -q {first}; {second_try}; git rev-parse HEAD; git checkout -q main"));
        let plan = host.open().plan_merge(tip.parse().unwrap(), style, &[first].into()).unwrap();
        assert_eq!(Vec::from_iter(plan.paths()).len(), 3);
        assert!(matches!(host.open().merge(&plan, "the task").unwrap(), MergeOutcome::Merged(_)));
        assert_eq!(host.sh("git status --short; test ! -e debug; cat notes; grep [a-z] file"), "one\ntwo\nuser");
        let (subject, parents) = (host.git("log -1 --format=%s"), host.git("log -1 --format=%p").split(' ').count());
        assert_eq!(
            (&*subject, parents),
            if style == MergeStyle::Squash { ("second", 1) } else { ("Merge the task", 2) }
        );
        assert!(host.is_merged(plan.tip));
    }
}

#[test]
fn a_squash_that_the_user_has_reset_is_merged_anew() {
    let (host, tip) = Host::diverged(["echo a > other", EDIT_TOP, EDIT_END]);
    host.merge(tip, MergeStyle::Squash).unwrap();
    host.git("reset -q --hard HEAD~");
    assert!(!host.open().plan_merge(tip, MergeStyle::Squash, &[tip].into()).unwrap().is_empty());
}

#[test]
fn a_conflict_is_left_as_git_leaves_it() {
    for (style, abort) in STYLES.into_iter().zip(["merge --abort", "reset --merge"]) {
        let (host, tip) = Host::diverged([":", EDIT_TOP, "sed -i 1s/.*/user/ file; save user"]);
        let outcome = host.merge(tip, style).unwrap();
        assert!(matches!(outcome, MergeOutcome::Unfinished { conflicts, .. } if conflicts == ["file"]));
        assert!(host.open().plan_merge(tip, style, &Default::default()).is_err() && !host.is_merged(tip));
        host.git(abort);
        assert_eq!(host.git("status --short"), "");
        host.merge(tip, style).unwrap();
        host.sh("echo both > file; git commit -qa --no-edit");
        assert!(host.is_merged(tip));
    }
}

#[test]
fn nothing_of_the_users_is_overwritten_or_committed() {
    let cases = [
        [EDIT_TOP, "echo mine >> file"],
        ["echo theirs > local; save guest", "echo mine > local"],
        ["mkdir local; echo theirs > local/in; save guest", "echo mine > local"],
        ["echo theirs > local; save guest", "mkdir local; echo mine > local/in"],
    ];
    for style in STYLES {
        for [guests, users] in cases {
            let (host, tip) = Host::diverged(["echo local > .gitignore", guests, &format!("{EDIT_END}; {users}")]);
            let state = "git rev-parse HEAD; git status --short; grep -r mine file local* || true";
            let before = host.sh(state);
            assert!(host.merge(tip, style).is_err(), "{users}");
            assert_eq!(host.sh(state), before);
        }
    }
    let (host, tip) = Host::diverged([":", EDIT_TOP, "echo mine > staged; git add staged"]);
    assert!(host.merge(tip, MergeStyle::Squash).is_err());
}

#[test]
fn no_hook_runs() {
    let hooks = "for name in post-merge pre-merge-commit pre-commit post-commit reference-transaction; do \
        printf '#!/bin/sh\\ntouch ran\\n' > .git/hooks/$name; chmod +x .git/hooks/$name; done";
    for style in STYLES {
        let (host, tip) = Host::diverged([":", EDIT_TOP, &format!("{EDIT_END}; mkdir -p .git/hooks; {hooks}")]);
        host.merge(tip, style).unwrap();
        assert_eq!(host.sh("ls; git commit -q --allow-empty -m own; ls"), "file\nfile\nran");
    }
}

#[test]
fn a_branch_that_moves_after_the_review_is_not_merged_into() {
    let (host, tip) = Host::diverged([":", EDIT_TOP, ":"]);
    let plan = host.plan(tip, MergeStyle::Merge);
    host.sh(EDIT_END);
    assert!(host.open().merge(&plan, "the task").is_err());
}

#[test]
fn the_triggers_are_what_the_host_may_run_after_the_merge() {
    let cases: [([&str; 3], &[&str]); 7] = [
        ([":", "echo all: > Makefile; echo '* text' > .gitattributes; save guest", "echo a > .envrc; save user"], &[]),
        ([":", "echo '. ./new' > .envrc; echo a > new; save guest", ":"], &[".envrc", "new"]),
        (["echo '. ./file' > .envrc", EDIT_TOP, ":"], &["file"]),
        ([":", EDIT_TOP, "git mv file .envrc; save user"], &[".envrc"]),
        (["git config merge.own.driver './file %A'", EDIT_TOP, ":"], &["file"]),
        ([":", "echo '* filter=own' > .gitattributes; save guest", ":"], &[".gitattributes"]),
        ([":", "ln -s elsewhere .claude; save guest", ":"], &[".claude"]),
    ];
    for (scripts, wanted) in cases {
        let (host, tip) = Host::diverged(scripts);
        assert_eq!(host.triggers(tip, MergeStyle::Merge), wanted, "{scripts:?}");
    }
}

#[test]
fn a_reverted_trigger_counts_unless_it_is_squashed_away() {
    let (host, tip) = Host::diverged([":", &format!("echo a > .envrc; save one; rm .envrc; {EDIT_TOP}"), ":"]);
    assert_eq!(STYLES.map(|style| host.triggers(tip, style).len()), [1, 0]);
}

#[test]
fn a_ref_goes_only_if_the_user_has_all_its_changes() {
    let both = "echo a > a; echo b > b; save guest";
    let cases = [
        ([":", both, "echo a > a; echo b > b; save same; echo later > a; save later"], true),
        ([":", both, "echo a > a; save half"], false),
        ([":", "echo a > a; save one; rm a; save reverted", EDIT_END], false),
        (["git branch older", "rm file; save guest", "git checkout -q older; echo a > a; save aside"], false),
    ];
    for (scripts, is_merged) in cases {
        let (host, tip) = Host::diverged(scripts);
        host.open().set_tips("sandbox-box", &[("work".into(), tip)]).unwrap();
        host.open().drop_merged_refs("sandbox-box", Proof::AncestryOrSquash).unwrap();
        assert_eq!(host.git("for-each-ref refs/remotes").is_empty(), is_merged, "{scripts:?}");
    }
}
