//! What is hidden stays hidden, in the folder and in git, and what is committed stays as it is.

use super::*;
use gix::bstr::ByteSlice;

const TOKEN: &str = "ghp_Zq3xV8nR1tK7mW2cY6bH9dJ4fL0sP5gA8uEe";
const KEY: &str = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7\n";

fn assert_hidden(project: &mut Project) {
    let has_it = |content: &Option<Vec<u8>>| content.as_ref().is_some_and(|bytes| bytes.contains_str(TOKEN));
    assert_eq!(project.agent.tree().into_iter().find(|(_, (_, content))| has_it(content)), None);
    assert!(!project.agent.git("cat-file --batch-all-objects --batch").unwrap().contains(TOKEN));
}

#[test]
fn a_file_is_hidden_by_its_name_or_its_content_unless_it_is_public() {
    let mut project = Project::new();
    let certificate = "-----BEGIN CERTIFICATE-----\nMIIB\n";
    for (name, text, is_hidden) in [
        ("notes", TOKEN, true),
        ("padded", &format!("{TOKEN}\0\0\n"), true),
        ("deploy/server", KEY, true),
        ("infra/prod.tfvars", "a = 1\n", true),
        (".kube/config", "users: []\n", true),
        ("local.json", r#"{"debug": true, "api_key": "4f9a1c77be20d3e8a6b5"}"#, true),
        ("local.yml", "url: postgres://app:4f9a1c77be20d3@db/x\n", true),
        ("compose.yml", "url: postgres://app:password@db/x\n", false),
        ("#.env#", "A=b\n", true),
        ("tls.pem", certificate, false),
        (".env.example", "TOKEN=\n", false),
        ("testdata/a.key", KEY, false),
        ("plain", POEM, false),
    ] {
        project.write(name, text);
        assert_eq!(project.agent.read(name).is_none(), is_hidden, "{name}");
    }
}

#[test]
fn what_the_user_has_committed_is_shown_and_the_agents_commit_keeps_it() {
    let mut project = Project::new();
    project.write("test.key", KEY);
    project.write(".env", "PORT=1\n");
    project.git(&["add -A", "commit -qm keys"]);
    project.write(".env", format!("PORT=1\nTOKEN={TOKEN}\n"));
    project.agent.append("a", b"6\n");
    assert_eq!(project.agent.git("status --short").unwrap(), " M a\n");
    assert_eq!(
        (project.agent.read("test.key").unwrap(), project.agent.read(".env").unwrap()),
        (KEY.into(), "PORT=1\n".into())
    );
    project.agent_git(&["commit -qam agent", "reset -q --hard"]);
    assert_eq!(project.git(&["show --format= --name-only", "status --short"]), "a\n M .env\n");
}

#[test]
fn a_tools_settings_are_shown_without_their_secrets_and_never_committed_so() {
    let mut project = Project::new();
    project.write(".mcp.json", format!(r#"{{"mcpServers":{{"a":{{"command":"a","env":{{"T":"{TOKEN}"}}}}}}}}"#));
    assert!(project.agent.read(".mcp.json").unwrap().contains_str("mcpServers"));
    assert_hidden(&mut project);
    project.agent_git(&["add -A", "commit -qm all"]);
    assert!(project.read(".mcp.json").contains(TOKEN));
    assert_eq!(project.git(&["ls-files", "ls-tree --name-only HEAD"]), "a\na\n");
}

#[test]
fn git_does_not_give_away_a_stash_or_an_undone_add_and_the_guests_gc_keeps_them() {
    for has_reftable in [false, true] {
        let mut project = Project::new();
        if has_reftable {
            project.use_reftable();
        }
        project.git(&["commit -qm two --allow-empty"]);
        project.write(".env", format!("ONE={TOKEN}\n"));
        project.write("a", "mine\n");
        project.git(&["stash push -qu"]);
        project.write(".env", format!("TWO={TOKEN}\n"));
        project.git(&["add .env", "reset -q"]);
        let stash = project.git(&[&format!("update-ref -m https://me:{TOKEN}@git.test HEAD HEAD~"), "rev-parse stash"]);
        project.restart();
        assert_hidden(&mut project);
        assert_ne!(project.agent.git("rev-parse stash").unwrap(), stash);
        assert_eq!(project.agent.git("reflog -1 --format=%gs").unwrap().trim(), "https://git.test");
        project.agent.write("a", b"agent\n");
        project.agent_git(&[
            "stash push -q",
            "fsck",
            "gc -q --prune=now",
            "stash drop -q",
            "branch mine stash",
            "pack-refs",
            "fsck",
        ]);
        assert_hidden(&mut project);
        fs::remove_file(project.path(".env")).unwrap();
        project.git(&["fsck", "stash pop -q"]);
        assert_eq!([project.read(".env"), project.read("a")], [format!("ONE={TOKEN}\n"), "mine\n".into()]);
    }
}

#[test]
fn a_guest_cannot_make_a_hidden_file_pass_for_a_committed_one() {
    let mut project = Project::new();
    project.write(".env", format!("TOKEN={TOKEN}\n"));
    let blob = project.git(&["rev-parse HEAD:a"]);
    project.agent_git(&[&format!("update-index --add --cacheinfo 100644,{},.env", blob.trim()), "commit -qm x"]);
    project.agent = TestAgent::start(&project.path(""), &project.root.path().join("another"));
    assert_hidden(&mut project);
}

#[test]
fn hiding_moves_with_a_folder_and_a_move_that_would_end_it_is_refused() {
    let mut project = Project::new();
    project.write(".gitignore", ".env\n/fixed/prod.tfvars\n");
    for name in ["app/.env", "fixed/prod.tfvars"] {
        project.write(name, TOKEN);
    }
    project.restart();
    project.agent.rename("app", "web");
    assert_eq!(project.read("web/.env"), TOKEN);
    assert!(project.agent.guest.rename("0/fixed", "0/other").is_err());
    project.agent.write(".gitignore", b"");
    assert_eq!(project.held(), [".gitignore"]);
    project.restart();
    assert_hidden(&mut project);
}

#[test]
fn a_reflog_stays_masked_after_the_agent_has_added_to_it() {
    let mut project = Project::new();
    project.write("notes", TOKEN);
    let undone = project.git(&["add notes", "commit -qm oops", "rev-parse HEAD", "reset -q --hard HEAD~"]);
    project.restart();
    for name in ["a", ".tool-versions"] {
        project.agent.write(name, b"agent\n");
        project.agent_git(&["add -A", "commit -qm agent", "gc -q --prune=now", "fsck"]);
        project.apply(false);
        assert!(!project.agent.read(".git/logs/HEAD").unwrap().contains_str(undone.trim()));
    }
    assert_eq!(project.git(&["reflog -4 --format=%s"]), "agent\nagent\none\noops\n");
}

#[test]
fn a_placeholder_that_is_out_of_date_is_made_anew_when_it_is_read() {
    let mut project = Project::new();
    project.write(".npmrc", format!("//a.test/:_authToken={TOKEN}\nfund=false\n"));
    let node = project.agent.guest.look_up("0/.npmrc").node;
    project.write(".npmrc", format!("//a.test/:_authToken={TOKEN}\n"));
    let request = crate::fuse::Transfer { size: 4096, ..Default::default() };
    let read = project.agent.guest.ask(crate::fuse::opcode::READ, node, &[zerocopy::IntoBytes::as_bytes(&request)]);
    let shown = String::from_utf8(read.unwrap()).unwrap();
    assert!(!shown.contains("fund") && !shown.contains(TOKEN), "{shown}");
}

#[test]
fn a_file_is_checked_again_when_the_user_changes_it() {
    let mut project = Project::new();
    project.write("notes", POEM);
    assert!(project.agent.read("notes").is_some());
    project.write("notes", format!("{POEM}{TOKEN}\n"));
    assert_eq!(project.agent.read("notes"), None);
}

#[test]
fn what_the_guest_wrote_is_never_hidden_from_it() {
    let mut project = Project::new();
    project.agent.write("own", TOKEN.as_bytes());
    assert_eq!(project.agent.read("own"), Some(TOKEN.into()));
}
