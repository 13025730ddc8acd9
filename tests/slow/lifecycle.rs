//! What takes a boot of its own, or a long wait, to show about starts, pauses and limits.

use crate::mock::{KEY, Mock, Mocked};
use crate::rig::{self, Rig};
use crate::shared::scenario;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::process::Stdio;
use std::time::Duration;

/// With the base and QEMU, for a test that changes what is in it.
fn own_cache(rig: &mut Rig) -> tempfile::TempDir {
    let cache = crate::private_cache::private_cache(&["qemu"]);
    rig.env.push(("SBX_CACHE_DIR", cache.path().to_str().unwrap().into()));
    cache
}

#[test]
fn a_saved_guest_that_does_not_run_is_made_anew_after_one_cold_boot() {
    let mut rig = Rig::new();
    let cache = own_cache(&mut rig);
    let run = || {
        let ran = rig.line("run shell --rm -m 512m -- -c hostname");
        assert!(ran.status == 0 && ran.out.starts_with("shell-project"), "{ran:?}");
        ran.err
    };
    assert!(!run().contains("cold"));
    for entry in cache.path().read_dir().unwrap().flatten().filter(|entry| entry.path().join("ram").exists()) {
        let ram = std::fs::File::options().write(true).open(entry.path().join("ram")).unwrap();
        // Where the kernel's code is.
        ram.write_all_at(&vec![0xcc; 16 << 20], 16 << 20).unwrap();
    }
    assert!(rig::expecting_boot_retry(run).contains("booting cold, since a warm start failed"));
    assert!(!run().contains("cold"));
}

#[test]
fn a_fork_bomb_holds_up_neither_its_neighbour_nor_stop_nor_rm() {
    let rig = Rig::new();
    for name in ["box", "bomb"] {
        rig.line(&format!("create shell --name {name} -m 512m")).ok();
    }
    rig.sbx(&["exec", "bomb", "sh", "-c", "echo kept >~/note; sync"]).ok();
    for ending in ["stop bomb", "rm -f bomb"] {
        assert_eq!(rig.line("exec bomb cat /home/agent/note").ok(), "kept\n");
        rig.sbx(&["exec", "-d", "bomb", "bash", "-c", "bomb() { bomb | bomb & }; bomb; sleep 999"]).ok();
        rig::eventually("the bomb goes off", || !rig.line("logs bomb").err.is_empty());
        assert_eq!(rig.sh("echo calm | tee note").ok(), "calm\n");
        assert_eq!(rig.line("ls -q").ok(), "bomb\nbox\n");
        let pids = rig.pids("bomb");
        rig.line(ending).ok();
        assert!(!pids.into_iter().any(rig::is_alive));
    }
    assert!(!rig.folder_of("bomb").exists());
    assert_eq!(rig.sh("cat note").ok(), "calm\n");
}

#[test]
fn a_viewer_that_stops_reading_does_not_hold_up_the_job() {
    const LINES: usize = 1_000_000;
    let rig = Rig::new();
    let script = format!("echo ready; until test -e go; do sleep 0.2; done; seq {LINES}; exit 3");
    rig.sbx(&["run", "-d", "shell", "--name", "box", "-m", "512m", "--", "-c", &script]).ok();
    let mut viewer = rig.command(&["attach", "box"]).stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
    let mut screen = viewer.stdout.take().unwrap();
    screen.read_exact(&mut [0; "ready\n".len()]).unwrap();
    rig.write("go", "");
    assert_eq!(rig.line("wait box").status, 3);
    assert_eq!(rig.line("logs box").ok().lines().count(), 1 + LINES);
    let seen = std::io::read_to_string(screen).unwrap();
    assert!(seen.starts_with("1\n2\n") && seen.lines().count() < LINES);
    assert_eq!(viewer.wait().unwrap().code(), Some(3));
}

#[test]
fn a_pause_neither_uses_up_the_time_limit_nor_gives_it_back() {
    const LIMIT: u64 = 40;
    let rig = Rig::new();
    let timeout = format!("{LIMIT}s");
    let script = "while sleep 1; do echo tick; done";
    rig.sbx(&["run", "-d", "shell", "--name", "box", "-m", "512m", "--timeout", &timeout, "--", "-c", script]).ok();
    let ticks = || rig.line("logs box").ok().lines().count() as u64;
    rig::eventually("half of it has passed", || ticks() >= LIMIT / 2);
    rig.line("pause box").ok();
    let before = ticks();
    std::thread::sleep(Duration::from_secs(LIMIT));
    rig.line("wait box").fails(124, &["time limit"]);
    assert!((before + 2..=LIMIT + 5).contains(&ticks()), "{before} ticks, and then {}", ticks());
}

#[test]
fn an_update_leaves_existing_sandboxes_working_on_the_image_that_they_have() {
    const NAMES: [&str; 3] = ["running", "paused", "stopped"];
    let mut rig = Rig::new();
    let _cache = own_cache(&mut rig);
    for name in NAMES {
        rig.line(&format!("run shell --name {name} -m 512m -- -c hostname>~/note")).ok();
    }
    rig.line("exec -d paused sleep 9999").ok();
    rig.line("pause paused").ok();
    rig.line("stop stopped").ok();
    let image = |name| std::fs::read(rig.folder_of(name).join("image/manifest.json")).unwrap();
    let old = image("running");

    rig.line("prepare --update").ok();
    assert!(rig.line("prune --cache").ok().contains("base-"));
    for name in NAMES {
        assert_eq!(rig.line(&format!("exec {name} cat /home/agent/note")).ok(), format!("{name}\n"));
        rig.line(&format!("exec {name} git --version")).ok();
        assert_eq!(image(name), old);
    }
    rig.line("exec paused pgrep sleep").ok();
    rig.line("run shell --name new -m 512m -- -c true").ok();
    assert_ne!(image("new"), old);
}

#[test]
fn claude_code_finishes_its_turn_after_a_pause_and_in_a_fork() {
    let mut rig = Rig::new();
    let tool = "echo >>begun; until test -e ~/go; do sleep 0.5; done; hostname >>finished";
    let mock = Mock::start(&mut rig, tool);
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    let timeout = "-e BASH_DEFAULT_TIMEOUT_MS=600000";
    rig.line(&format!("run -d claude --name box -m 2g {timeout} {} -- -p go", mock.flags())).ok();
    rig::eventually("it asks the model", || !mock.requests().is_empty());
    rig::eventually("its tool runs", || rig.workspace.join("begun").exists());
    rig.line("pause box").ok();
    rig.line("resume box").ok();
    rig.line("fork box twin").ok();
    for name in ["twin", "box"] {
        rig.line(&format!("exec {name} touch /home/agent/go")).ok();
        assert_eq!(rig.line(&format!("wait {name}")).ok(), "0\n");
        assert!(rig.line(&format!("logs {name}")).ok().contains("MOCK_RESULT"));
    }
    assert_eq!((rig.read("begun"), rig.read("finished")), ("\n".into(), "twin\nbox\n".into()));
}

#[test]
fn a_copy_of_a_sandbox_with_its_own_login_warns_of_the_token() {
    let rig = Rig::new();
    rig.line("create claude --auth login --name box -m 512m").ok();
    rig.line("stop box").ok();
    for copying in ["snapshot save box saved", "fork box twin"] {
        rig.line(copying).fails(0, &["the copy holds that token too"]);
    }
}

const UPLOAD: &str = "curl -fsS -T fits https://allowed.test/echo";

scenario!(limits, set_up -> Mocked, [
    the_cpu_limit_holds,
    the_memory_limit_is_named,
    the_disk_limit_is_named,
    the_write_limit_is_named,
    the_upload_limit_is_named,
    stats_shows_what_is_used,
    they_count_across_starts_until_they_are_raised,
    the_time_limit_stops_the_sandbox,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::new();
    let mock = Mock::start(&mut rig, "true");
    let limits = "--cpus 1 -m 512m --disk 200m --max-write 1m --max-upload 1m";
    rig.line(&format!("create shell --name box {limits} --allow-network allowed.test {}", mock.flags())).ok();
    Mocked { rig, mock }
}

fn the_cpu_limit_holds(Mocked { rig, .. }: &Mocked) {
    assert_eq!(rig.sh("nproc").ok(), "1\n");
}

fn the_memory_limit_is_named(Mocked { rig, .. }: &Mocked) {
    rig.sh("tail /dev/zero").fails(137, &["memory limit of 512MiB"]);
}

fn the_disk_limit_is_named(Mocked { rig, .. }: &Mocked) {
    rig.sh("head -c 100M /dev/zero >~/half").ok();
    rig.sh("cat /dev/zero >~/full").fails(1, &["disk limit of 200MiB"]);
}

fn the_write_limit_is_named(Mocked { rig, .. }: &Mocked) {
    rig.sh("head -c 900K /dev/zero >fits").ok();
    rig.sh("head -c 900K /dev/zero >more").fails(1, &["1MiB written to the workspace"]);
    assert!(rig.read("fits").len() + rig.read("more").len() <= 1 << 20);
}

fn the_upload_limit_is_named(Mocked { rig, .. }: &Mocked) {
    rig.sh(UPLOAD).ok();
    assert!(rig.sh(UPLOAD).err.contains("1MiB sent to the network"));
    assert!(rig.sh("curl -s https://allowed.test/echo").out.contains("--max-upload"));
}

fn stats_shows_what_is_used(Mocked { rig, .. }: &Mocked) {
    let used = rig.json("stats box")[0].clone();
    assert!(
        ["written_bytes", "sent_bytes"].iter().all(|key| (900 << 10..=1 << 20).contains(&used[key].as_u64().unwrap())),
        "{used}"
    );
}

fn they_count_across_starts_until_they_are_raised(Mocked { rig, .. }: &Mocked) {
    rig.line("stop box").ok();
    rig.line("create box --disk 400m").ok();
    rig.sh("head -c 100M /dev/zero >~/grown").ok();
    assert_ne!(rig.sh(UPLOAD).status, 0);
    rig.line("create box --max-write 9m --max-upload 9m").ok();
    rig.sh(&format!("cp fits more; {UPLOAD}")).ok();
}

fn the_time_limit_stops_the_sandbox(Mocked { rig, .. }: &Mocked) {
    rig.sbx(&["run", "box", "--timeout", "2s", "--", "-c", "trap '' TERM HUP; sleep 999"]).fails(124, &["time limit"]);
    rig::eventually("it has stopped", || rig.json("ls")[0]["status"] == "stopped");
    rig.line("create box --timeout 0").ok();
    rig.sh("test -s ~/grown").ok();
}
