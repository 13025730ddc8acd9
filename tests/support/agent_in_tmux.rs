//! The steps of a day with a real agent in one terminal. Its one tool call fetches a page that no rule allows.

use super::mock::{KEY, Mock};
use super::rig::{self, Rig};
use super::tmux::Tmux;

pub struct AgentInTmux {
    tmux: Tmux,
    mock: Mock,
    rig: Rig,
}

pub fn start(agent: &str, key_variable: &'static str) -> AgentInTmux {
    let mut rig = Rig::new();
    rig::prepare(agent);
    let mock = Mock::start(&mut rig, "curl -sS -o /dev/null -w %{http_code} https://unlisted.test/echo > fetched");
    rig.env.push((key_variable, KEY.into()));
    rig.write(".env", "TOKEN=hush\n");
    let tmux = Tmux::start(&rig);
    // Under emulation, and beside other tests, reading the screen may itself take long.
    rig.write("../start.sh", &format!("exec sbx run {agent} --name box --ask 5m {} -- go", mock.flags()));
    tmux.enter("sh ../start.sh");
    AgentInTmux { tmux, mock, rig }
}

pub fn its_start_up_notices_are_readable(AgentInTmux { tmux, .. }: &AgentInTmux) {
    tmux.expect("Ctrl-] opens the menu");
    assert!(tmux.screen().contains(".env") && tmux.state("#{alternate_on}") == "1", "{}", tmux.screen());
}

pub fn a_blocked_tool_call_succeeds_after_a_yes(AgentInTmux { tmux, mock, rig }: &AgentInTmux) {
    let fetches = || mock.requests().iter().filter(|request| request.host.starts_with("unlisted.test")).count();
    tmux.expect("Ctrl-] to answer: unlisted.test:443 is waiting");
    assert_eq!((fetches(), &*tmux.state("#{window_bell_flag}")), (0, "1"));
    assert_eq!(rig.json("status")[0]["activity"], "waiting");
    tmux.open_menu();
    tmux.choose("GET /echo", "s");
    tmux.expect("MOCK_RESULT");
    rig::eventually("the call has ended", || rig.read("fetched") == "200");
    assert_eq!(fetches(), 1);
}

pub fn it_is_idle_once_it_has_answered(AgentInTmux { rig, .. }: &AgentInTmux) {
    rig::eventually("it is idle", || rig.json("ls")[0]["activity"] == "idle");
    assert_eq!(rig.json("ls")[0]["task"], "go");
}

/// Types a letter, which shows that the agent has the keys. Returns the picture with that.
fn type_on(tmux: &Tmux, letter: &str, all: &str) -> String {
    tmux.type_text(letter);
    tmux.expect(all);
    rig::eventually("sbx's banner has gone", || !tmux.screen().contains("sbx: "));
    tmux.settled_picture()
}

pub fn the_menu_leaves_its_screen_as_it_was(AgentInTmux { tmux, .. }: &AgentInTmux) {
    let before = type_on(tmux, "zq1", "zq1");
    tmux.open_menu();
    tmux.press("Escape");
    tmux.expect_picture(&before);
}

pub fn it_is_as_it_was_after_a_detach(AgentInTmux { tmux, rig, .. }: &AgentInTmux) {
    let before = type_on(tmux, "2", "zq12");
    tmux.open_menu();
    tmux.press("d");
    tmux.expect("detached from box");
    tmux.expect_prompt();
    assert_eq!(tmux.state("#{alternate_on} #{mouse_any_flag} #{cursor_flag}"), "0 0 1");
    rig::eventually("its log is text", || {
        let log = rig.line("logs").out;
        log.contains("MOCK_RESULT") && !log.contains('\x1b')
    });
    tmux.enter("sbx attach");
    tmux.expect_picture(&before);
}

pub fn it_is_as_it_was_after_ctrl_z_and_fg(AgentInTmux { tmux, .. }: &AgentInTmux) {
    let before = type_on(tmux, "3", "zq123");
    tmux.press("C-z");
    tmux.expect("Stopped");
    tmux.enter("echo shell $((6 * 7))");
    tmux.expect("shell 42");
    tmux.enter("fg");
    tmux.expect_picture(&before);
    type_on(tmux, "4", "zq1234");
}

/// `agent_in_tmux!(NAME, "AGENT", "ITS_KEYS_VARIABLE")` makes a scenario of the steps.
#[allow(unused_macros, reason = "the benchmark has no tests")]
macro_rules! agent_in_tmux {
    ($name:ident, $agent:literal, $key_variable:literal) => {
        use $crate::support::agent_in_tmux::*;

        fn start_agent() -> AgentInTmux {
            start($agent, $key_variable)
        }

        $crate::support::shared::scenario!($name, start_agent -> AgentInTmux, [
            its_start_up_notices_are_readable,
            a_blocked_tool_call_succeeds_after_a_yes,
            it_is_idle_once_it_has_answered,
            the_menu_leaves_its_screen_as_it_was,
            it_is_as_it_was_after_a_detach,
            it_is_as_it_was_after_ctrl_z_and_fg,
        ]);
    };
}

#[allow(unused_imports, reason = "the benchmark has no tests")]
pub(crate) use agent_in_tmux;
