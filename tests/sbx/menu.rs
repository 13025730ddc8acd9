//! sbx's menu and banner over a shell in tmux, and over a guest that tries to work them itself.

use crate::mock::Mock;
use crate::pty::Pty;
use crate::rig::{self, Rig};
use crate::shared::scenario;
use crate::tmux::Tmux;
use rustix::process::Signal;

const FETCH: &str = "curl -s -o /dev/null -w 'got %{http_code}\\n'";

struct Session {
    tmux: Tmux,
    mock: Mock,
    rig: Rig,
}

fn set_up() -> Session {
    let mut rig = Rig::with_repository();
    let mock = Mock::start(&mut rig, "");
    rig.line(&format!("create shell --name box -m 512m {}", mock.flags())).ok();
    let tmux = Tmux::start(&rig);
    tmux.enter("sbx run shell --ask 5m");
    tmux.expect("agent@box");
    Session { tmux, mock, rig }
}

scenario!(shell, set_up -> Session, [
    a_guest_cannot_answer_for_the_user,
    the_users_key_does,
    a_write_asks_again_and_a_no_refuses_it,
    the_key_twice_reaches_the_program,
    ctrl_z_is_left_to_a_shell,
    a_resize_during_the_menu_reaches_the_program_afterwards,
    a_port_is_published_from_the_menu,
    a_held_file_is_applied_from_the_menu,
    a_dead_terminal_during_the_menu_leaves_the_program_running,
    a_signal_during_the_menu_leaves_the_terminal_restored,
    a_command_that_ends_with_its_terminal_is_suspended_too,
    a_flood_of_refusals_rings_once,
]);

/// It prints the key under each protocol, with answers, draws a menu, and has the terminal reply to whatever it can.
const HOSTILE: &str = r#"
stty raw -echo
printf '\033[>31u\033[>4;2m\033[?1000h\033[?1004h\033[?2004l\033[62;0"p'
for _ in $(seq 30); do
    printf '\035s\035a\033[93;5us\033[27;5;93~a\033]0;\035a\a\033]2;a\a\033[21t\033[20t\005\033P$q\035a\033\\'
    printf '\033[29;93H\033[6n\033[c\033[>c\033[>q\033[?u\033[?93$p\033]4;93;?\a\033]11;?\a\033]52;c;HWE=\a\033]52;c;?\a'
    printf '\033[28H\033[7m sbx: box\033[m\r\n  Waiting: harmless.test  s this sandbox  a always'
    sleep 0.1
done
touch "$1"
timeout --foreground 2 cat > /dev/null
printf '\033[<u\033[>4m\033[?1000l\033[?1004l'
stty sane
"#;

fn a_guest_cannot_answer_for_the_user(Session { tmux, mock, rig }: &Session) {
    rig.write("hostile.sh", HOSTILE);
    let rules = rig.line("policy ls box").ok();
    tmux.enter(&format!("{FETCH} https://unlisted.test/echo > fetched &"));
    tmux.expect("unlisted.test:443 is waiting");
    // First alone, while the user answers its false menu; then with the real one open.
    tmux.enter("bash hostile.sh first; echo over $((1 + 1)); echo");
    tmux.choose("harmless.test", "a");
    tmux.expect("over 2");
    tmux.enter("clear; bash hostile.sh second; clear; echo over $((1 + 2)); echo");
    tmux.expect("harmless.test");
    tmux.open_menu();
    rig::eventually("it has had its try", || rig.workspace.join("second").exists());
    assert!(tmux.screen().contains("Waiting: unlisted.test:443"), "{}", tmux.screen());
    tmux.press("Escape");
    tmux.expect("over 3");
    assert_eq!((rig.line("policy ls box").ok(), rig.read("fetched")), (rules, String::new()));
    assert!(mock.requests().is_empty() && rig.audited("box --kind approval").iter().all(|it| it["action"] != "answer"));
}

fn the_users_key_does(Session { tmux, rig, .. }: &Session) {
    // As a terminal sends it under kitty's protocol.
    tmux.type_text("\x1b[93;5u");
    tmux.choose("Waiting: unlisted.test:443", "s");
    rig::eventually("the request goes through", || rig.read("fetched") == "got 200\n");
}

fn a_write_asks_again_and_a_no_refuses_it(Session { tmux, mock, .. }: &Session) {
    tmux.enter(&format!("clear; {FETCH} -d secret https://unlisted.test/echo"));
    tmux.expect("is waiting");
    tmux.open_menu();
    tmux.choose("POST", "n");
    tmux.expect("got 403");
    assert_eq!(mock.requests().len(), 1);
}

fn the_key_twice_reaches_the_program(Session { tmux, .. }: &Session) {
    tmux.enter("clear; stty raw; echo ready $((1 + 1)); head -c 1 | od -An -tx1; stty sane");
    tmux.expect("ready 2");
    tmux.open_menu();
    tmux.press("C-]");
    tmux.expect(" 1d");
}

fn ctrl_z_is_left_to_a_shell(Session { tmux, .. }: &Session) {
    tmux.enter("clear; sh -c 'echo asleep $((1 + 1)); exec sleep 999'");
    tmux.expect("asleep 2");
    tmux.press("C-z");
    tmux.expect("Stopped");
    tmux.enter("kill -9 %%; echo still in $SANDBOX_NAME");
    tmux.expect("still in box");
}

fn a_resize_during_the_menu_reaches_the_program_afterwards(Session { tmux, .. }: &Session) {
    tmux.open_menu();
    tmux.command(&["resize-window", "-x", "90", "-y", "26"]);
    rig::eventually("the menu is at the new bottom", || tmux.screen().trim_end().ends_with("Esc back"));
    tmux.press("q");
    tmux.enter("clear; stty size");
    tmux.expect("26 90");
    assert_eq!(tmux.state("#{alternate_on} #{cursor_flag} #{wrap_flag}"), "0 1 1");
}

fn a_port_is_published_from_the_menu(Session { tmux, rig, .. }: &Session) {
    tmux.enter("python3 -um http.server 18931 --bind 127.0.0.1 &");
    tmux.expect("Serving HTTP");
    tmux.open_menu();
    tmux.choose("1 publish port 18931", "1");
    tmux.expect("port 18931 is at http://127.0.0.1:");
    let port = &rig.json("port ls box")[0]["host_port"];
    let page = ureq::Agent::new_with_config(ureq::Agent::config_builder().proxy(None).build());
    assert_eq!(
        page.get(format!("http://127.0.0.1:{port}/tracked")).call().unwrap().body_mut().read_to_string().unwrap(),
        "one\n"
    );
}

fn a_held_file_is_applied_from_the_menu(Session { tmux, rig, .. }: &Session) {
    tmux.enter("clear; echo 'make lint' > .git/hooks/pre-commit; echo written $((1 + 1))");
    tmux.expect("written 2");
    assert!(!rig.workspace.join(".git/hooks/pre-commit").exists());
    tmux.open_menu();
    tmux.choose("1 held change", "h");
    tmux.expect("[y/N]");
    tmux.press("C-c");
    tmux.expect("still held: 1 change");
    tmux.enter("clear; echo again $((1 + 1)); echo");
    tmux.expect("again 2");
    tmux.open_menu();
    tmux.choose("1 held change: .git/hooks/pre-commit", "h");
    tmux.expect("[y/N]");
    tmux.enter("y");
    tmux.expect("nothing is held any more");
    assert_eq!(rig.read(".git/hooks/pre-commit"), "make lint\n");
}

fn a_dead_terminal_during_the_menu_leaves_the_program_running(Session { tmux, rig, .. }: &mut Session) {
    tmux.enter("clear; kept=$((6 * 7)); printf '\\033[32mé漢\\033[m %s\\n' $kept");
    tmux.expect("é漢 42");
    tmux.open_menu();
    *tmux = Tmux::start(rig);
    rig::eventually("it counts as detached", || rig.json("ls")[0]["detached"].is_array());
    tmux.enter("sbx attach");
    tmux.expect("é漢 42");
    tmux.enter("echo still $kept");
    tmux.expect("still 42");
}

fn a_signal_during_the_menu_leaves_the_terminal_restored(Session { rig, .. }: &Session) {
    let mut terminal = Pty::start(rig.command(&["attach"]));
    terminal.expect("still 42");
    terminal.press("\x1d");
    terminal.expect("back");
    rig::kill(terminal.child.id() as i32, Signal::TERM);
    assert_eq!(terminal.child.wait().unwrap().code(), Some(143));
    terminal.expect("\x1b[?25h\x1b[?1049l");
    assert!(terminal.is_cooked());
}

fn a_command_that_ends_with_its_terminal_is_suspended_too(Session { rig, .. }: &Session) {
    let tmux = Tmux::start(rig);
    tmux.enter("sbx exec box python3 -c \"print('ask', 1 + 1); print('said', input())\"");
    tmux.expect("ask 2");
    tmux.press("C-z");
    tmux.expect("Stopped");
    tmux.enter("clear; fg");
    tmux.expect("ask 2");
    tmux.enter("so");
    tmux.expect("said so");
}

fn a_flood_of_refusals_rings_once(Session { rig, .. }: &Session) {
    let flood = "curl -s -o /dev/null 'http://h[1-300].flood.test' >/dev/null; echo over; read";
    let terminal = Pty::start(rig.command(&["exec", "box", "bash", "-c", flood]));
    terminal.expect("over");
    terminal.expect("was blocked");
    assert_eq!(terminal.screen().matches("\x07").count(), 1);
    assert!(rig.json("policy approval ls box").as_array().unwrap().len() < 300);
}
