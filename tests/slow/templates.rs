//! Templates: what they keep, what they leave out, and how they are passed on.

use crate::leaks::{CANARY, is_anywhere_in};
use crate::mock::KEY;
use crate::rig::Rig;
use crate::shared::scenario;

scenario!(template, set_up -> Rig, [
    a_key_on_the_disk_stops_the_save,
    it_has_the_tools_but_nothing_private,
    only_a_whole_export_is_loaded,
    it_serves_only_its_own_agent,
    a_sandbox_from_it_has_the_tools_but_not_the_old_ca,
]);

fn set_up() -> Rig {
    let mut rig = Rig::with_repository();
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    rig.line("create shell --clone --name box -m 512m --allow-network api.anthropic.com").ok();
    let tool = format!("echo 'echo {CANARY}' | sudo tee /usr/local/bin/tool; sudo chmod +x /usr/local/bin/tool");
    let private = "mkdir ~/.codex; echo very-private-words | tee work ~/.bash_history ~/.codex/auth.json; cp /usr/local/share/ca-certificates/sbx.crt ~/old-ca
        git worktree add -q ~/other; echo very-private-words | tee ~/other/work ~/.env";
    rig.sh(&format!(
        "{tool}; {private}; ssh-keygen -qt ed25519 -N '' -f ~/key; echo x >~/.netrc; printf '\\0ghp_%036d' 1 >~/store"
    ))
    .ok();
    rig
}

fn a_key_on_the_disk_stops_the_save(rig: &Rig) {
    rig.line("template save box tools")
        .fails(1, &["/home/agent/key", "/home/agent/.netrc", "/home/agent/store", "--exclude"]);
}

fn it_has_the_tools_but_nothing_private(rig: &Rig) {
    rig.line("template save box tools --exclude ~/key --exclude ~/.netrc --exclude /home/agent/store").ok();
    rig.sh("test -e work -a -e ~/key").ok();
    let found = [CANARY, "very-private-words", "OPENSSH PRIVATE KEY", KEY]
        .map(|text| is_anywhere_in(&rig.root.join("home/templates"), text));
    assert_eq!(found, [true, false, false, false]);
}

fn only_a_whole_export_is_loaded(rig: &Rig) {
    rig.line("template export tools ../passed.tar.gz").ok();
    rig.host("head -c 3000000 ../passed.tar.gz > ../cut.tar.gz");
    for file in ["../cut.tar.gz", "tracked"] {
        rig.line(&format!("template load {file}")).fails(1, &["not a whole template"]);
    }
    rig.line("template load ../passed.tar.gz").ok();
    rig.line("template rm tools").ok();
    assert_eq!(rig.json("template ls").as_array().unwrap().len(), 1);
}

fn it_serves_only_its_own_agent(rig: &Rig) {
    rig.line("create claude -t passed").fails(1, &["has shell"]);
}

fn a_sandbox_from_it_has_the_tools_but_not_the_old_ca(rig: &Rig) {
    let script = "tool; grep -cF \"$(tail -n3 ~/old-ca | head -n1)\" /etc/ssl/certs/ca-certificates.crt";
    assert_eq!(
        rig.sbx(&["run", "shell", "--rm", "-t", "passed", "-m", "512m", "--", "-c", script]).out,
        format!("{CANARY}\n0\n")
    );
}
