//! Commands on a terminal.

use crate::pty::Pty;
use crate::rig::{self, Rig};
use crate::shared::scenario;
use rustix::process::Signal;

struct Session {
    shell: Pty,
    rig: Rig,
}

fn set_up() -> Session {
    let rig = Rig::new();
    let shell = Pty::start(rig.command(&["run", "shell", "--name", "box", "-m", "512m"]));
    shell.expect("agent@box");
    Session { shell, rig }
}

scenario!(session, set_up -> Session, [
    the_users_terminal_is_raw_while_it_lasts,
    all_but_dangerous_escapes_pass,
    a_resize_reaches_the_program,
    ctrl_c_interrupts_the_program,
    a_terminal_is_reset_when_sbx_is_terminated,
    the_terminal_is_given_back_at_exit,
    the_terminal_is_given_back_when_the_vm_dies,
]);

fn the_users_terminal_is_raw_while_it_lasts(Session { shell, .. }: &Session) {
    assert!(!shell.is_cooked());
}

fn all_but_dangerous_escapes_pass(Session { shell, .. }: &Session) {
    shell.press(
        "echo size $(stty size) $TERM; printf '\\033[31m%s\\033[m' é漢; printf '\\033]52;c;aGk=\\a%s\\n' filtered\r",
    );
    shell.expect("size 30 100 xterm-256color");
    shell.expect("\x1b[31mé漢\x1b[mfiltered");
    assert!(!shell.screen().contains("\x1b]52"));
}

fn a_resize_reaches_the_program(Session { shell, .. }: &Session) {
    shell.press("sh -c 'trap \"stty size; exit\" WINCH; echo wait$((1+1)); while sleep 0.1; do :; done'\r");
    shell.expect("wait2");
    shell.resize(41, 132);
    shell.expect("41 132");
}

fn ctrl_c_interrupts_the_program(Session { shell, .. }: &Session) {
    shell.press("sh -c 'echo sleep$((1+1)); exec sleep 999'\r");
    shell.expect("sleep2");
    shell.press("\x03");
    shell.press("echo status $?\r");
    shell.expect("status 130");
}

fn a_terminal_is_reset_when_sbx_is_terminated(Session { rig, .. }: &Session) {
    let script = "stty raw -echo; echo ready; head -c 100000 | wc -c; printf '\\033[?1049h\\033[?25l'; sleep 999";
    let mut terminal = Pty::start(rig.command(&["exec", "box", "sh", "-c", script]));
    terminal.expect("ready");
    terminal.press(&"paste".repeat(20_000));
    terminal.expect("100000\n\x1b[?1049h\x1b[?25l");
    rig::kill(terminal.child.id() as i32, Signal::TERM);
    assert_eq!(terminal.child.wait().unwrap().code(), Some(143));
    terminal.expect("\x1b[?1049l\x1b[?25h");
    assert!(terminal.is_cooked());
}

fn the_terminal_is_given_back_at_exit(Session { shell, .. }: &mut Session) {
    shell.press("exit 3\r");
    assert_eq!(shell.child.wait().unwrap().code(), Some(3));
    assert!(shell.is_cooked());
}

fn the_terminal_is_given_back_when_the_vm_dies(Session { rig, .. }: &Session) {
    let mut terminal = Pty::start(rig.command(&["run", "shell"]));
    terminal.expect("agent@box");
    rig::kill(rig.pids("box")[1], Signal::KILL);
    assert_eq!(terminal.child.wait().unwrap().code(), Some(125));
    terminal.expect("box stopped while the command ran");
    assert!(terminal.is_cooked());
}

#[test]
fn a_key_is_typed_unseen() {
    let rig = Rig::without_guest();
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
