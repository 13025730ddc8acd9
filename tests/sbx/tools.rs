//! A project's first run: detection, a tool from conda-forge, a service, trust and `sbx init`. `tests/slow` has the languages.

use crate::pty::Pty;
use crate::rig::{self, Rig};
use crate::shared::scenario;

const COMPOSE: &str = "services:\n  cache:\n    image: redis:7\n    ports: ['6400:6379']\n";
const FILE: &str = "agent = 'shell'\n[[startup]]\nrun = 'redis-cli -u $REDIS_URL incr boots'\n";

scenario!(first_run, set_up -> Rig, [
    a_terminal_is_asked_before_the_sandbox_is_made,
    what_was_found_is_installed,
    a_service_and_its_data_outlast_a_stop,
    a_second_sandbox_installs_nothing,
    a_version_that_cannot_be_had_is_named,
    a_flag_that_cannot_be_met_makes_no_sandbox,
]);

fn set_up() -> Rig {
    let rig = Rig::new();
    rig.write("compose.yaml", COMPOSE);
    rig.write(".python-version", "\u{feff}# the base's\r\n3.13\r\n");
    rig.write(".nvmrc", "$(touch ran)");
    rig.write("sbx.toml", FILE);
    let mut build = rig.command(&["run", "shell", "--rm", "-m", "512m", "--", "-c", "true"]);
    let built = rig::finish_within(rig::LONG_TIMEOUT, &mut build, b"");
    built.fails(0, &["python@3.13 (.python-version), redis@7 (compose.yaml)", "`.nvmrc` has", "sbx trust"]);
    rig
}

fn a_terminal_is_asked_before_the_sandbox_is_made(rig: &Rig) {
    rig.line("create").fails(1, &["names the agent", "sbx trust"]);
    let mut terminal = Pty::start(rig.command(&["create", "--name", "box", "-m", "512m"]));
    terminal.expect("Trust it?");
    assert!(terminal.screen().contains("at each boot, run redis-cli") && rig.json("ls") == serde_json::json!([]));
    terminal.press("y\n");
    assert!(terminal.child.wait().unwrap().success(), "{}", terminal.screen());
}

fn what_was_found_is_installed(rig: &Rig) {
    assert_eq!(rig.sh("ls /opt/sbx/tools; redis-cli -h cache -p 6400 get boots").ok(), "redis\n1\n");
    assert!(rig.json("inspect box")["versions"]["redis"].as_str().unwrap().starts_with("7."));
    assert!(!rig.workspace.join("ran").exists());
}

fn a_service_and_its_data_outlast_a_stop(rig: &Rig) {
    rig.line("stop box").ok();
    assert_eq!(rig.sh("redis-cli -h ::1 -p 6400 get boots").ok(), "2\n");
}

fn a_second_sandbox_installs_nothing(rig: &Rig) {
    let second = rig.sbx(&["run", "--rm", "-m", "512m", "--", "-c", "redis-cli -p 6400 get boots"]);
    assert!(!second.err.contains("Installing") && !second.err.contains("index"), "{second:?}");
    assert_eq!(second.ok(), "1\n");
}

fn a_version_that_cannot_be_had_is_named(rig: &Rig) {
    rig.write(".python-version", "3.99");
    let ran = rig.sbx(&["run", "--rm", "-m", "512m", "--", "-c", "true"]);
    ran.fails(0, &[".python-version asks for python@3.99, and the sandbox has python 3.13."]);
}

fn a_flag_that_cannot_be_met_makes_no_sandbox(rig: &Rig) {
    rig.line("create shell --name other --tool python@3.99").fails(1, &["no such version", "--tool python@3"]);
    assert_eq!(rig.json("ls").as_array().unwrap().len(), 1);
}

#[test]
fn init_writes_a_file_that_is_trusted_and_is_not_written_over() {
    let rig = Rig::without_guest();
    rig.write("go.mod", "module a\ngo 1.23\n");
    rig.write("compose.yaml", COMPOSE);
    assert!(rig.line("init -y").ok().contains("let go download from @go"));
    let text = rig.read("sbx.toml");
    assert!(text.contains("tools = [\"go\"]") && text.contains("services = [\"redis\"]"), "{text}");
    rig.line("trust --check").ok();
    rig.line("init -y").fails(1, &["sbx.toml exists"]);
}
