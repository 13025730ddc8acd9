//! An organisation's policy, in its real place. Each command runs in a namespace where `/etc` is a copy that has it.

use crate::mock::{Mock, Mocked};
use crate::rig::{self, Ran, Rig};
use crate::shared::scenario;

const POLICY: &str = r#"
permit (principal, action, resource);
@id("never-no-guard") forbid (principal, action == Action::"start", resource) unless { resource.guard };
@id("small") forbid (principal, action == Action::"start", resource) when { resource.memoryMiB > 512 };
@id("not-there") @reason("Ask security") forbid (principal, action == Action::"connect", resource) when { resource.name == "denied.test" };
@id("no-vault") forbid (principal, action == Action::"mount", resource) when { resource.path like "*/vault" };
@id("no-docker") forbid (principal, action == Action::"useKit", resource) when { resource.name == "docker" };
@id("no-wiping") forbid (principal, action == Action::"callTool", resource) when { resource.name == "wipe" };
"#;

fn governed(rig: &Rig, arguments: &[&str]) -> Ran {
    let mut command = rig.program("unshare");
    // This user is root there, and so their files are root's.
    command.args(["-rm", "sh", "-ec", include_str!("own-root.sh")]).arg(&rig.root).arg(rig::SBX).args(arguments);
    rig::finish(&mut command, b"")
}

fn line(rig: &Rig, words: &str) -> Ran {
    governed(rig, &Vec::from_iter(words.split_whitespace()))
}

fn curl(rig: &Rig, arguments: &[&str]) -> String {
    governed(rig, &[&["exec", "box", "curl", "-sS"], arguments].concat()).ok()
}

fn install(rig: &Rig, policy: &str, mode: &str) {
    rig.write("../etc/sbx/policy.cedar", policy);
    rig.host(&format!("chmod 755 ../etc; chmod {mode} ../etc/sbx/policy.cedar"));
}

scenario!(policy, set_up -> Mocked, [
    it_is_shown,
    a_forbidden_sandbox_is_not_made,
    no_allow_of_the_users_opens_a_forbidden_host,
    a_forbidden_tool_is_not_called,
    a_later_flag_cannot_loosen_it,
    a_broken_one_stops_every_start,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "");
    rig.host("mkdir ../vault ../etc; cp -a /etc/. ../etc 2>/dev/null || true; mkdir -m 755 -p ../etc/sbx");
    install(&rig, &format!("\u{feff}{}", POLICY.replace('\n', "\r\n")), "644");
    Mocked { rig, mock }
}

fn it_is_shown(Mocked { rig, .. }: &Mocked) {
    assert!(line(rig, "policy org").ok().contains("Ask security"));
}

fn a_forbidden_sandbox_is_not_made(Mocked { rig, .. }: &Mocked) {
    for (flags, rule) in [
        ("-m 512m --no-guard", "never-no-guard"),
        ("-m 600m", "small"),
        (". ../vault:ro -m 512m", "no-vault"),
        ("-m 512m --kit docker", "no-docker"),
    ] {
        line(rig, &format!("create shell {flags}"))
            .fails(1, &[&format!("the organisation's rule `{rule}` forbids it")]);
    }
    assert_eq!(rig.line("ls -q").ok(), "");
}

fn no_allow_of_the_users_opens_a_forbidden_host(Mocked { rig, mock }: &Mocked) {
    rig.piped("mcp add tools --url https://other.test/mcp --token-stdin", crate::mock::KEY).ok();
    line(
        rig,
        &format!("create shell --name box -m 512m --policy allow-all --allow-network denied.test {}", mock.flags()),
    )
    .ok();
    assert!(
        curl(rig, &["https://denied.test/echo"])
            .contains("the organisation's rule `not-there` forbids it (Ask security)")
    );
    assert!(curl(rig, &["https://allowed.test/echo?twin"]).starts_with("twin"));
}

fn a_forbidden_tool_is_not_called(Mocked { rig, .. }: &Mocked) {
    let call = |tool| {
        curl(
            rig,
            &[
                "http://mcp.sbx.internal/tools",
                "--json",
                &format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{tool}"}}}}"#),
            ],
        )
    };
    assert!(call("WIPE").contains("`no-wiping`") && call("read").contains("ran"));
    assert_eq!(
        Vec::from_iter(rig.audited("box --kind mcp").iter().map(|record| record["decision"].clone())),
        ["deny", "allow"]
    );
}

fn a_later_flag_cannot_loosen_it(Mocked { rig, .. }: &Mocked) {
    line(rig, "stop box").ok();
    line(rig, "create box --no-guard").fails(1, &["never-no-guard"]);
}

fn a_broken_one_stops_every_start(Mocked { rig, .. }: &Mocked) {
    for (text, mode, said) in [
        (POLICY, "664", "can be written by others"),
        ("permit (", "644", "policy.cedar, line 1"),
        ("", "644", "no rule of the organisation's permits"),
    ] {
        install(rig, text, mode);
        line(rig, "exec box true").fails(125, &[said]);
        line(rig, "create shell --name other -m 512m").fails(1, &[said]);
    }
    line(rig, "rm box").ok();
}
