//! Held changes that meet the user's own.

use super::*;

#[test]
fn apply_merges_with_the_users_settings_and_keeps_their_logins() {
    let mut project = Project::new();
    project.git(&["remote add origin https://me:hush@a.invalid/r"]);
    let seen = project.agent.read(".git/config").unwrap();
    project.agent.replace(
        ".git/config",
        &[&seen[..], b"[remote \"up\"]\n\turl = https://a.invalid/u\n"].concat(),
        0o644,
    );
    project.git(&["remote add mine https://a.invalid/m", "config commit.gpgsign true"]);
    assert_eq!(project.apply(false), [Applied::Merged]);
    assert_eq!(project.git(&["remote", "config commit.gpgsign"]), "mine\norigin\nup\ntrue\n");
    assert!(project.read(".git/config").contains("me:hush@"));
}

#[test]
fn a_held_change_that_does_not_merge_stays_held_unless_it_is_to_overwrite() {
    let mut project = Project::new();
    project.write(".envrc", "old\n");
    project.agent.write(".envrc", b"agent\n");
    project.write(".envrc", "mine\n");
    assert_eq!(
        (project.apply(false), project.read(".envrc")),
        (vec![Applied::Refused(Conflict::Edited)], "mine\n".into())
    );
    assert_eq!((project.apply(true), project.kept(".envrc")), (vec![Applied::Whole], vec!["mine\n".into()]));
}

#[test]
fn a_held_file_that_turns_harmless_does_not_land_over_the_users_edit() {
    let mut project = Project::new();
    let seen = project.agent.read(".git/config").unwrap();
    project.agent.replace(".git/config", &[&seen[..], b"[core]\n\tpager = x\n"].concat(), 0o644);
    project.git(&["config pull.rebase true"]);
    project.agent.git("config --unset core.pager").unwrap();
    assert_eq!(project.git(&["config --local pull.rebase"]), "true\n");
    assert!(project.git(&["config --local --list"]).lines().all(|line| !line.contains("pager")));
}

#[test]
fn apply_adds_keys_to_a_hidden_dotenv_file() {
    let mut project = Project::new();
    project.write(".env", "KEY=real\n");
    project.agent.append(".env", b"KEY=changeme\nNEW=1\n");
    assert_eq!(project.apply(true), [Applied::ByKey(vec!["KEY".into()])]);
    assert_eq!(project.read(".env"), "KEY=real\nNEW=1\n");
    assert_eq!((project.undo(), project.read(".env")), (vec![], "KEY=real\n".into()));
}

#[test]
fn apply_replaces_no_other_hidden_file() {
    let mut project = Project::new();
    project.write("tls.pem", "mine\n");
    project.agent.write("tls.pem", b"agent\n");
    assert_eq!(project.apply(true), [Applied::Refused(Conflict::Hidden)]);
    assert_eq!(project.read("tls.pem"), "mine\n");
}
