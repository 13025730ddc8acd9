//! An organisation's policy, in its real place. Each command runs in a namespace where `/etc` is a copy that has it.

use std::process::Command;

use crate::mock::Mock;
use crate::rig::{self, Ran, Rig};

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
    let (plain, mut command) = (rig.command(arguments), Command::new("unshare"));
    // This user is root there, and so their files are root's.
    command
        .args(["-rm", "sh", "-ec", include_str!("own-root.sh")])
        .arg(&rig.root)
        .arg(plain.get_program())
        .args(plain.get_args());
    for (name, value) in plain.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    rig::finish(command.current_dir(&rig.workspace), b"")
}

#[test]
fn nothing_of_the_users_loosens_it_and_a_broken_one_stops_every_start() {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "");
    rig.host("mkdir ../vault ../etc; cp -a /etc/. ../etc 2>/dev/null || true; mkdir -m 755 -p ../etc/sbx");
    let install = |text: &str, mode: &str| {
        rig.write("../etc/sbx/policy.cedar", text);
        rig.host(&format!("chmod 755 ../etc; chmod {mode} ../etc/sbx/policy.cedar"));
    };
    let line = |words: &str| governed(&rig, &Vec::from_iter(words.split_whitespace()));
    install(&format!("\u{feff}{}", POLICY.replace('\n', "\r\n")), "644");
    assert!(line("policy org").ok().contains("Ask security"));
    for (flags, rule) in [
        ("-m 512m --no-guard", "never-no-guard"),
        ("-m 600m", "small"),
        (". ../vault:ro -m 512m", "no-vault"),
        ("-m 512m --kit docker", "no-docker"),
    ] {
        line(&format!("create shell {flags}")).fails(1, &[&format!("the organisation's rule `{rule}` forbids it")]);
    }
    assert_eq!(rig.line("ls -q").ok(), "");

    rig.piped("mcp add tools --url https://other.test/mcp --token-stdin", crate::mock::KEY).ok();
    line(&format!("create shell --name box -m 512m --policy allow-all --allow-network denied.test {}", mock.flags()))
        .ok();
    let curl = |words: &[&str]| governed(&rig, &[&["exec", "box", "curl", "-sS"], words].concat()).ok();
    assert!(
        curl(&["https://denied.test/echo"]).contains("the organisation's rule `not-there` forbids it (Ask security)")
    );
    assert!(curl(&["https://allowed.test/echo?twin"]).starts_with("twin"));
    let call = |tool| {
        curl(&[
            "http://mcp.sbx.internal/tools",
            "--json",
            &format!(r#"{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{{"name":"{tool}"}}}}"#),
        ])
    };
    assert!(call("WIPE").contains("`no-wiping`") && call("read").contains("ran"));
    assert_eq!(
        Vec::from_iter(rig.audited("box --kind mcp").iter().map(|record| record["decision"].clone())),
        ["deny", "allow"]
    );

    line("stop box").ok();
    line("create box --no-guard").fails(1, &["never-no-guard"]);
    for (text, mode, said) in [
        (POLICY, "664", "can be written by others"),
        ("permit (", "644", "policy.cedar, line 1"),
        ("", "644", "no rule of the organisation's permits"),
    ] {
        install(text, mode);
        line("exec box true").fails(125, &[said]);
        line("create shell --name other -m 512m").fails(1, &[said]);
    }
    line("rm box").ok();
}
