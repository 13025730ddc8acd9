//! What every backend must do. The lab runs these same tests on KVM.

use crate::mock::{KEY, Mock, Mocked};
use crate::rig::{self, Rig};
use crate::shared::scenario;

scenario!(sandbox, set_up -> Mocked, [
    it_runs_a_command_on_the_chosen_back_end,
    it_shares_its_folder,
    the_proxy_injects_a_key,
    the_proxy_refuses_an_unlisted_host,
    its_processes_are_confined,
    a_stop_ends_its_processes,
    it_starts_again_as_it_was,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    rig.write("from-host", "hello\n");
    Mocked { rig, mock }
}

fn it_runs_a_command_on_the_chosen_back_end(Mocked { rig, mock }: &Mocked) {
    let words =
        format!("run shell --name box --cpus 2 -m 512m --allow-network api.anthropic.com {} -- -c", mock.flags());
    let ran = rig.sbx(&Vec::from_iter(words.split(' ').chain(["nproc; echo kept > ~/on-disk; exit 7"])));
    ran.fails(7, &[]);
    assert_eq!(ran.out, "2\n");
    assert_eq!(rig.json("inspect box")["backend"], rig::backend());
}

fn it_shares_its_folder(Mocked { rig, .. }: &Mocked) {
    assert_eq!(rig.sh("cat from-host; echo from-guest > from-guest").ok(), "hello\n");
    assert_eq!(rig.read("from-guest"), "from-guest\n");
}

fn the_proxy_injects_a_key(Mocked { rig, mock }: &Mocked) {
    assert_eq!(rig.curl(r#"-H "x-api-key: $ANTHROPIC_API_KEY" -d '{}' https://api.anthropic.com/v1/messages"#), "200");
    assert_eq!(mock.last().credential, KEY);
}

fn the_proxy_refuses_an_unlisted_host(Mocked { rig, mock }: &Mocked) {
    let refusal = rig.sh("curl -sS https://unlisted.test/").ok();
    assert_eq!(refusal.lines().next(), Some("Blocked by network policy: domain unlisted.test:443"));
    assert_eq!(mock.requests().len(), 1);
}

fn its_processes_are_confined(Mocked { rig, .. }: &Mocked) {
    crate::confinement::check_processes(rig, "box");
}

fn a_stop_ends_its_processes(Mocked { rig, .. }: &Mocked) {
    let pids = rig.pids("box");
    rig.line("stop box").ok();
    assert!(!pids.into_iter().any(rig::is_alive));
    assert_eq!(rig.json("ls")[0]["status"], "stopped");
}

fn it_starts_again_as_it_was(Mocked { rig, .. }: &Mocked) {
    let again = rig.sh("cat ~/on-disk; curl -sS https://unlisted.test/ | grep -c Blocked").ok();
    assert_eq!(again, "kept\n1\n");
}
