//! Commands without a name, and the completion of names.

use crate::rig::{Rig, SBX};
use crate::shared::scenario;

scenario!(one_sandbox, set_up -> Rig, [
    exec_finds_it_from_a_subfolder,
    shell_opens_a_login_shell,
    a_port_is_not_taken_for_a_name,
    a_first_word_that_is_no_name_gets_a_hint,
    bash_completes_names_hosts_and_kits,
    stop_all_stops_it_from_anywhere,
    a_second_sandbox_makes_the_name_necessary,
]);

fn set_up() -> Rig {
    let rig = Rig::new();
    rig.write("src/file", "");
    rig.line("create shell --name box -m 512m").ok();
    rig
}

fn exec_finds_it_from_a_subfolder(rig: &Rig) {
    assert_eq!(rig.host(&format!("cd src; {SBX} exec -- hostname -s")), "box\n");
}

fn shell_opens_a_login_shell(rig: &Rig) {
    assert_eq!(rig.piped("shell", "shopt -q login_shell && id -un").ok(), "agent\n");
}

fn a_port_is_not_taken_for_a_name(rig: &Rig) {
    assert!(rig.line("port publish 3000").ok().contains("-> 3000"));
    rig.line("port unpublish box 3000").ok();
    assert_eq!(rig.line("port ls").ok(), "");
}

fn a_first_word_that_is_no_name_gets_a_hint(rig: &Rig) {
    rig.line("diff src/file").fails(1, &["sbx diff -- src/file"]);
    rig.line("undo src").fails(1, &["no sandbox named src", "sbx undo -- src"]);
    rig.line("exec make -j2").fails(125, &["sbx exec -- make -j2"]);
}

/// `words` are as bash cuts them, and `replaced` is the text that it would replace.
fn complete(rig: &Rig, words: &str, replaced: &str) -> String {
    let folder = SBX.strip_suffix("/sbx").unwrap();
    rig.host(&format!(
        "set +eu; PATH={folder}:$PATH; source <(sbx completion bash)
        COMP_WORDS=(sbx {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _sbx sbx '{replaced}' ''; echo -n \"${{COMPREPLY[*]}}\""
    ))
}

fn bash_completes_names_hosts_and_kits(rig: &Rig) {
    rig.sh("! curl -fsS https://blocked.test").ok();
    crate::rig::eventually("it waits", || complete(rig, "policy allow network blo", "blo") == "blocked.test");
    assert_eq!(complete(rig, "diff ''", ""), "box");
    assert_eq!(complete(rig, "policy allow network @ np", "@np"), "@npm");
    assert_eq!(complete(rig, "run claude --kit = pyt", "pyt"), "python");
    assert_eq!(complete(rig, "diff --sta", "--sta"), "--stat");
}

fn stop_all_stops_it_from_anywhere(rig: &Rig) {
    assert_eq!(rig.host(&format!("cd /; {SBX} stop --all; {SBX} stop --all")), "box\n");
}

fn a_second_sandbox_makes_the_name_necessary(rig: &Rig) {
    rig.line("fork other").ok();
    rig.line("stop").fails(1, &["several sandboxes", "box, other"]);
}
