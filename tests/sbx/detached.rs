//! Detached runs and idleness.

use crate::pty::Pty;
use crate::rig::{self, Rig};
use rustix::process::Signal;
use std::io::Write;

#[test]
fn work_goes_on_without_a_terminal_and_an_idle_sandbox_pauses() {
    let mut rig = Rig::new();
    let status = || rig.json("ls")[0]["status"].clone();
    let script = "echo out; echo err >&2; curl -so /dev/null http://a.test; until test -e go; do sleep 0.2; done; echo late; exit 3";
    assert_eq!(
        rig.sbx(&[
            "run", "-d", "shell", "--name", "box", "-m", "512m", "--idle", "2s", "--label", "task=1", "--", "-c",
            script
        ])
        .ok(),
        "box\n"
    );
    rig::eventually("its refusal is listed", || {
        rig.line("ls --label task=1").ok().contains("at work, 1 approval waiting")
    });
    assert_eq!(rig.line("ls -q --label task=2").ok(), "");
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert_eq!(status(), "running");
    rig.line("rm box").fails(1, &["has not ended"]);
    rig.line("pause box").ok();
    rig.write("go", "");
    let followed = rig.line("logs -f box");
    assert!(followed.out == "out\nlate\n" && followed.err.ends_with("err\n"), "{followed:?}");
    assert_eq!((rig.line("wait box").status, &rig.json("ls")[0]["exit_status"]), (3, &3.into()));
    rig::eventually("it pauses", || status() == "paused");
    assert_eq!(rig.line("logs box").ok(), "out\nlate\n");

    // Neither a port that is in use nor a terminal is idle, and a shell outlives its terminal.
    let mut first = Pty::start(rig.command(&["run", "shell", "-p", "8000"]));
    first.expect("agent@box");
    first.press("kept=$((6 * 7)); python3 -um http.server &\r");
    first.expect("Serving HTTP");
    let port = rig.json("port ls box")[0]["host_port"].as_u64().unwrap() as u16;
    let mut client = std::net::TcpStream::connect(("127.0.0.1", port)).unwrap();
    client.write_all(b"GET").unwrap();
    rig::kill(first.child.id() as i32, Signal::HUP);
    first.child.wait().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert_eq!(status(), "running");
    drop(client);
    rig::eventually("it pauses", || status() == "paused");
    let mut second = Pty::start(rig.command(&["run", "shell"]));
    second.expect("Serving HTTP");
    let mut third = Pty::start(rig.command(&["attach", "box"]));
    third.expect("Serving HTTP");
    third.press("echo still $kept; exit 5\r");
    for terminal in [&mut second, &mut third] {
        terminal.expect("still 42");
        assert!(terminal.child.wait().unwrap().code() == Some(5) && terminal.is_cooked());
    }
    rig.line("attach box").fails(125, &["nothing in box runs by itself"]);

    rig.line("stop box").ok();
    rig.line("prune").fails(1, &["would remove box"]);
    assert!(rig.json("df").as_array().unwrap().iter().any(|item| item["name"] == "box" && item["reclaimable"] == true));

    // Away from the cache that other tests are using.
    rig.line("fork box spared").ok();
    rig.line("start spared").ok();
    rig.env.push(("SBX_CACHE_DIR", rig.root.join("cache").to_str().unwrap().into()));
    assert_eq!(rig.line("prune -f").ok(), "box\n");
    assert_eq!(rig.line("ls -q").ok(), "spared\n");
    assert!(rig.workspace.join("go").exists());
    rig.line("trash empty").fails(1, &["no terminal", "--yes"]);
    assert_eq!(crate::trash::listing(&rig), ["box true"]);
    rig.line("trash empty -y").ok();
    assert_eq!(crate::trash::listing(&rig), [""; 0]);
}
