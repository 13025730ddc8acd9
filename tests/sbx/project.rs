//! `sbx.toml`, its set-up phase, and the SSH agent.

use crate::mock::{Mock, Mocked};
use crate::rig::Rig;
use crate::shared::scenario;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;

const FILE: &str = r#"
allow_network = ["allowed.test"]
deny_network = ["denied.test"]
env = ["FROM_PROJECT=1"]

[setup]
allow_network = ["other.test"]
commands = ["""true
curl -fsS https://other.test/echo?ran >> ~/set-up""", "setsid curl -sN https://other.test/events >~/events 2>&1 & until test -s ~/events; do sleep 0.2; done"]
"#;

/// It has one key, and says yes to whatever else it is asked.
fn ssh_agent(rig: &mut Rig) {
    let path = rig.root.join("agent.sock");
    let key = [&b"\0\0\0\x0bssh-ed25519\0\0\0\x20"[..], &[9; 32]].concat();
    let listener = UnixListener::bind(&path).unwrap();
    let list = [&b"\x0c\0\0\0\x01\0\0\0\x33"[..], &key, b"\0\0\0\x04mine"].concat();
    rig.env.push(("SSH_AUTH_SOCK", path.to_str().unwrap().into()));
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut message = [0; 4096];
            while let Ok(5..) = client.read(&mut message) {
                let response = if message[4] == 11 { &list[..] } else { &[6] };
                client.write_all(&[&(response.len() as u32).to_be_bytes(), response].concat()).unwrap();
            }
        }
    });
}

fn statuses(rig: &Rig) -> [String; 4] {
    ["allowed", "other", "denied", "unlisted"].map(|name| rig.curl(&format!("https://{name}.test/echo")))
}

scenario!(settings, set_up -> Mocked, [
    a_mistake_is_named_by_its_line,
    they_widen_only_once_they_are_trusted,
    the_set_up_runs_with_its_own_hosts,
    the_set_ups_hosts_close_when_it_ends,
    a_change_must_be_trusted_again,
    the_ssh_agent_is_filtered_once_it_is_granted,
    the_network_log_outlives_the_sandbox,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    ssh_agent(&mut rig);
    Mocked { rig, mock }
}

fn a_mistake_is_named_by_its_line(Mocked { rig, .. }: &Mocked) {
    rig.write("sbx.toml", "\ndeny_network = ['a b']");
    rig.line("create shell").fails(1, &["sbx.toml, line 2"]);
}

fn they_widen_only_once_they_are_trusted(Mocked { rig, .. }: &Mocked) {
    rig.write("sbx.toml", &FILE.replace('\n', "\r\n"));
    rig.line("policy allow network denied.test").ok();
    let checks =
        || ["allowed.test", "denied.test"].map(|host| rig.line(&format!("policy check network {host}")).status);
    assert_eq!(checks(), [1, 1]);
    assert!(rig.line("trust").ok().contains("at set-up, allow other.test"));
    assert_eq!(checks(), [0, 1]);
}

fn the_set_up_runs_with_its_own_hosts(Mocked { rig, mock }: &Mocked) {
    rig.line(&format!("create shell --name box -m 512m {}", mock.flags())).ok();
    assert_eq!(rig.sh("cat ~/set-up; echo $FROM_PROJECT").ok(), "ran  01\n");
}

fn the_set_ups_hosts_close_when_it_ends(Mocked { rig, .. }: &Mocked) {
    crate::rig::eventually("the set-up's connection is cut", || rig.sh("pgrep -x curl").status == 1);
    assert_eq!(statuses(rig), ["200", "403", "403", "403"]);
}

fn a_change_must_be_trusted_again(Mocked { rig, .. }: &Mocked) {
    rig.write("sbx.toml", "allow_network = ['allowed.test', 'unlisted.test']");
    rig.line("create shell").fails(0, &["sbx trust", "allow unlisted.test", "no longer: deny denied.test"]);
    assert_eq!(statuses(rig), ["403"; 4]);
    rig.line("trust").ok();
    assert_eq!(statuses(rig), ["200", "403", "200", "200"]);
}

fn the_ssh_agent_is_filtered_once_it_is_granted(Mocked { rig, .. }: &Mocked) {
    let ssh_add =
        |flag: &str| rig.sh(&format!("SSH_AUTH_SOCK=${{SSH_AUTH_SOCK:-/run/sbx-ssh-agent.sock}} ssh-add {flag}"));
    assert_eq!(ssh_add("-l").status, 1);
    rig.line("create shell --ssh-agent").ok();
    assert!(ssh_add("-l").ok().contains("mine (ED25519)"));
    assert_eq!(ssh_add("-D").status, 1);
}

fn the_network_log_outlives_the_sandbox(Mocked { rig, .. }: &Mocked) {
    rig.line("rm box").ok();
    assert!(rig.logged("box", "blocked").contains(&"denied.test".into()));
}
