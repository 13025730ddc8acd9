//! The real Claude Code, in a guest of the default size, against the mock model. `tests/slow` has the other agents.

use crate::agent::{WRITE_ENVIRONMENT, takes_a_turn_without_the_key};
use crate::leaks::check_never_held;
use crate::mock::{KEY, Mock, Mocked};
use crate::rig::Rig;
use crate::shared::scenario;

scenario!(claude_code, set_up -> Mocked, [
    it_takes_a_turn_with_an_exported_key,
    its_command_is_in_the_audit_log_without_its_wrapper,
    its_guest_never_holds_the_key,
    it_is_told_how_to_ask_for_a_host,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, WRITE_ENVIRONMENT);
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    Mocked { rig, mock }
}

fn it_takes_a_turn_with_an_exported_key(Mocked { rig, mock }: &Mocked) {
    takes_a_turn_without_the_key(rig, mock, "claude", "-- -p go");
    assert_eq!(rig.json("inspect box")["auth"], "brokered");
}

fn its_command_is_in_the_audit_log_without_its_wrapper(Mocked { rig, .. }: &Mocked) {
    let log = rig.line("audit box --kind command").ok();
    let is_its_own = |line: &str| line.contains("says the guest") && line.ends_with(&format!(" $ {WRITE_ENVIRONMENT}"));
    assert!(log.lines().any(is_its_own) && !log.contains("snapshot") && !log.contains("git -c"), "{log}");
}

fn its_guest_never_holds_the_key(Mocked { rig, .. }: &Mocked) {
    check_never_held(rig, &[KEY]);
}

fn it_is_told_how_to_ask_for_a_host(Mocked { rig, .. }: &Mocked) {
    assert!(rig.sh("cat ~/.claude/CLAUDE.md").ok().contains("sbx policy allow network HOST --sandbox box"));
}
