//! What a guest takes over from the user's machine: its time zone, locale, git settings and ports.

use crate::pty::Pty;
use crate::rig::{self, Rig};
use crate::shared::scenario;
use std::io::Read;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Stdio};

const PREPARE: &str = r#"
ssh-keygen -qt ed25519 -N '' -f ../key; echo "test@example.com $(cat ../key.pub)" > ../signers
git config commit.gpgSign true; git config tag.gpgSign true; git config gpg.format ssh; git config user.signingKey "${PWD%/*}/key"
git config gpg.ssh.program /opt/absent/signer; git config core.editor 'absent --wait'; git config sequence.editor absent
"#;

/// It greets each client, and listens on IPv6 alone.
const SERVER: &str = r#"
import os, socket
server = socket.create_server(("::1", 3000), family=socket.AF_INET6)
if os.fork() == 0:
    os.setsid()
    os.closerange(0, 3)
    while True:
        with server.accept()[0] as client:
            client.sendall(b"hello")
print(socket.create_connection(("localhost", 3000)).recv(5).decode())
"#;

/// Stands in for a JDK's launcher: it waits until the roots are there.
const JDK: &str = r#"
mkdir -p ~/jdk/bin ~/jdk/lib/security; cp /bin/bash ~/jdk/bin/java; touch ~/jdk/lib/security/cacerts
timeout 60 ~/jdk/bin/java -c 'until test -O ~/jdk/lib/security/jssecacerts; do sleep 0.1; done'
python3 - <<'END'
import os, ssl
ours = "-----BEGIN" + open("/usr/local/share/ca-certificates/sbx.crt").read().split("-----BEGIN")[-1]
assert ssl.PEM_cert_to_DER_cert(ours) in open(os.path.expanduser("~/jdk/lib/security/jssecacerts"), "rb").read()
END
"#;

struct Host {
    rig: Rig,
    ssh_agent: Child,
    /// Another program, on the port that `config.toml` names.
    _rival: TcpListener,
}

impl Drop for Host {
    fn drop(&mut self) {
        self.ssh_agent.kill().and_then(|()| self.ssh_agent.wait()).unwrap();
    }
}

scenario!(guest, set_up -> Host, [
    create_says_that_a_port_moved_and_that_commits_are_unsigned,
    it_has_the_users_time_zone,
    it_has_the_users_locale_or_a_neutral_one,
    a_port_answers_on_each_address_of_localhost,
    a_typed_port_that_is_taken_names_its_sandbox,
    any_jdk_gets_the_sandboxs_ca,
    git_falls_back_to_an_editor_that_is_installed,
    commits_are_unsigned_until_the_ssh_agent_has_the_key,
]);

fn set_up() -> Host {
    let mut rig = Rig::with_repository();
    rig.host(PREPARE);
    let socket = rig.root.join("agent.sock").to_str().unwrap().to_owned();
    let ssh_agent = rig.program("ssh-agent").args(["-D", "-a", &socket]).stdout(Stdio::null()).spawn().unwrap();
    let exported = [("TZ", "Asia/Tokyo"), ("LANG", "de_DE.UTF-8"), ("LC_ALL", ""), ("LC_PAPER", "xx_XX.UTF-8")];
    rig.env.extend(exported.map(|(name, value)| (name, value.into())));
    rig.env.push(("SSH_AUTH_SOCK", socket));
    let rival = TcpListener::bind("127.0.0.1:0").unwrap();
    rig.write("../home/config.toml", &format!("publish = ['{}:3000']\n", rival.local_addr().unwrap().port()));
    Host { rig, ssh_agent, _rival: rival }
}

fn published_port(rig: &Rig) -> u16 {
    rig.json("port ls box")[0]["host_port"].as_u64().unwrap().try_into().unwrap()
}

fn create_says_that_a_port_moved_and_that_commits_are_unsigned(Host { rig, .. }: &Host) {
    rig.line("create shell --name box -m 512m").fails(0, &["is taken, so port 3000 moves", "unsigned: --ssh-agent"]);
}

fn it_has_the_users_time_zone(Host { rig, .. }: &Host) {
    assert_eq!(rig.sh("date +%z; env -i date +%z; echo $TZ").ok(), "+0900\n+0900\nAsia/Tokyo\n");
}

fn it_has_the_users_locale_or_a_neutral_one(Host { rig, .. }: &Host) {
    assert_eq!(rig.sh("exec 2>&1; perl -e 1; date -d 2020-03-01 +%B; echo $LC_PAPER").ok(), "März\nC.UTF-8\n");
}

fn a_port_answers_on_each_address_of_localhost(Host { rig, .. }: &Host) {
    assert_eq!(rig.sbx(&["exec", "box", "python3", "-c", SERVER]).ok(), "hello\n");
    let port = published_port(rig);
    for address in ["127.0.0.1", "::1"].into_iter().filter(|address| TcpListener::bind((*address, 0)).is_ok()) {
        let mut greeting = [0; 5];
        TcpStream::connect((address, port)).unwrap().read_exact(&mut greeting).unwrap();
        assert_eq!(&greeting, b"hello", "{address}");
    }
}

fn a_typed_port_that_is_taken_names_its_sandbox(Host { rig, .. }: &Host) {
    rig.line(&format!("create shell --name other -p {}:80", published_port(rig))).fails(1, &["the sandbox box has"]);
}

fn any_jdk_gets_the_sandboxs_ca(Host { rig, .. }: &Host) {
    rig.sh(JDK).ok();
}

fn git_falls_back_to_an_editor_that_is_installed(Host { rig, .. }: &Host) {
    let script = "git commit -q --allow-empty && git rebase -qi HEAD~; echo ended with $?";
    let mut terminal = Pty::start(rig.command(&["exec", "-e", "LANG=C.UTF-8", "box", "sh", "-c", script]));
    terminal.expect("Please enter the commit message");
    terminal.press("typed in nano\x13\x18");
    terminal.expect("git-rebase-todo");
    terminal.press("\x18");
    terminal.expect("ended with 0");
    terminal.child.wait().unwrap();
    assert_eq!(rig.host("git log -1 --format=%s"), "typed in nano\n");
}

fn commits_are_unsigned_until_the_ssh_agent_has_the_key(Host { rig, .. }: &Host) {
    let is_signed = |tag: &str| {
        rig.sh(&format!("git commit -q --allow-empty -m {tag}; git tag -m {tag} {tag}")).ok();
        let git = "git -c gpg.ssh.program=ssh-keygen -c gpg.ssh.allowedSignersFile=../signers";
        rig.host(&format!("{git} verify-commit HEAD && {git} verify-tag {tag} && echo signed || true")) == "signed\n"
    };
    assert!(!is_signed("no-agent"));
    rig.line("create shell --name box --ssh-agent").ok();
    assert!(!is_signed("no-key"));
    rig::eventually("the SSH agent", || rig.root.join("agent.sock").exists());
    rig.host("ssh-add -q ../key");
    assert!(is_signed("both"));
}
