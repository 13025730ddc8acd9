//! Commands on a terminal.

use crate::pty::Pty;
use crate::rig::{self, Rig};
use rustix::process::Signal;

#[test]
fn a_terminal_behaves_as_over_ssh_and_is_always_given_back() {
    let rig = Rig::new();
    let mut first = Pty::start(rig.command(&["run", "shell", "--name", "box", "-m", "512m"]));
    first.expect("agent@box");
    assert!(!first.is_cooked());
    first.press(
        "echo size $(stty size) $TERM; printf '\\033[31m%s\\033[m' é漢; printf '\\033]52;c;aGk=\\a%s\\n' filtered\r",
    );
    first.expect("size 30 100 xterm-256color");
    first.expect("\x1b[31mé漢\x1b[mfiltered");
    assert!(!first.screen().contains("\x1b]52"));

    first.press("sh -c 'trap \"stty size; exit\" WINCH; echo wait$((1+1)); while sleep 0.1; do :; done'\r");
    first.expect("wait2");
    first.resize(41, 132);
    first.expect("41 132");
    first.press("sh -c 'echo sleep$((1+1)); exec sleep 999'\r");
    first.expect("sleep2");
    first.press("\x03");
    first.press("echo status $?\r");
    first.expect("status 130");

    // A second terminal takes a long paste, and dies with the screen in a state.
    let script = "stty raw -echo; echo ready; head -c 100000 | wc -c; printf '\\033[?1049h\\033[?25l'; sleep 999";
    let mut second = Pty::start(rig.command(&["exec", "box", "sh", "-c", script]));
    second.expect("ready");
    second.press(&"paste".repeat(20_000));
    second.expect("100000\n\x1b[?1049h\x1b[?25l");
    rig::kill(second.child.id() as i32, Signal::TERM);
    assert_eq!(second.child.wait().unwrap().code(), Some(143));
    second.expect("\x1b[?1049l\x1b[?25h");
    assert!(second.is_cooked());

    first.press("exit 3\r");
    assert_eq!(first.child.wait().unwrap().code(), Some(3));
    assert!(first.is_cooked());

    let mut third = Pty::start(rig.command(&["run", "shell"]));
    third.expect("agent@box");
    rig::kill(rig.pids("box")[1], Signal::KILL);
    assert_eq!(third.child.wait().unwrap().code(), Some(125));
    third.expect("box stopped while the command ran");
    assert!(third.is_cooked());
}

#[test]
fn a_key_is_typed_unseen() {
    let rig = Rig::new();
    let mut prompt = Pty::start(rig.command(&["secret", "set", "anthropic"]));
    prompt.expect("Key for anthropic");
    prompt.press("hush\r");
    assert!(prompt.child.wait().unwrap().success());
    prompt.expect("stored");
    assert!(prompt.is_cooked() && !prompt.screen().contains("hush"));
    assert_eq!(rig.json("secret ls")[0]["service"], "anthropic");
    rig.line("secret rm anthropic").ok();
    rig.line("secret rm anthropic").fails(1, &["no key is stored"]);
}
