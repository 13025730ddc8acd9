//! Many connections at once.

use crate::mock::{Mock, Mocked};
use crate::rig::{self, Rig};
use crate::shared::scenario;

const MANY: &str = r#"
import resource, socket, sys, time
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
address, held = (socket.gethostbyname("allowed.test"), 80), []
for _ in range(1500 if sys.argv[1:] else 1000):
    client = socket.create_connection(address)
    client.sendall(b"GET /echo HTTP/1.1\r\nhost: allowed.test\r\n\r\n")
    if sys.argv[1:]:
        held.append(client)
    else:
        assert client.recv(999).startswith(b"HTTP/1.1 200")
        client.close()
if held:
    open("flooded", "w").close()
    time.sleep(999)
"#;

scenario!(connections, set_up -> Mocked, [
    those_that_the_server_never_ends_leave_nothing_behind,
    a_flood_leaves_room_for_a_terminal,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    rig.write("many.py", MANY);
    rig.line(&format!("create shell --name box -m 512m --allow-network allowed.test {}", mock.flags())).ok();
    Mocked { rig, mock }
}

fn those_that_the_server_never_ends_leave_nothing_behind(Mocked { rig, .. }: &Mocked) {
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", rig.pids("box")[0])).unwrap().count();
    let before = descriptors();
    rig.sh("python3 many.py").ok();
    rig::eventually("its descriptors are closed", || descriptors() <= before);
}

fn a_flood_leaves_room_for_a_terminal(Mocked { rig, .. }: &Mocked) {
    rig.line("exec -d box python3 many.py flood").ok();
    rig::eventually("the flood is on", || rig.workspace.join("flooded").exists());
    rig.sh("pkill -f 'many.py floo[d]'").ok();
}
