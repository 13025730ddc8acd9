//! Pauses, forks and snapshots. The lab runs `pausing` on KVM too.

use crate::leaks::{CANARY, is_anywhere_in};
use crate::mock::{KEY, Mock, Mocked};
use crate::rig::{self, Rig};
use crate::shared::scenario;

/// It keeps its number in memory only, and a file on the share open.
const COUNTER: &str = "exec 3>>shared 4<doomed; n=0; while sleep 0.3; do echo $((n += 1)) >>~/count; echo $n >&3; done";

/// It fails unless the numbers are 1, 2, 3 and so on.
#[track_caller]
fn count(rig: &Rig, name: &str) -> usize {
    let read = || rig.line(&format!("exec {name} cat /home/agent/count")).ok();
    let numbers = read();
    assert!(
        numbers.lines().zip(1..).all(|(line, number)| line == number.to_string()),
        "{numbers:?}, and then {:?}",
        read()
    );
    numbers.lines().count()
}

#[track_caller]
fn counts_past(rig: &Rig, name: &str, number: usize) -> usize {
    rig::eventually("the counter goes on", || count(rig, name) > number);
    count(rig, name)
}

fn start_counter(rig: &Rig) -> usize {
    rig.write("doomed", "");
    rig.sh("touch ~/count").ok();
    rig.sbx(&["exec", "-d", "box", "bash", "-c", COUNTER]).ok();
    counts_past(rig, "box", 1)
}

/// Random bytes, the host name and the machine id.
fn identity_of(rig: &Rig, name: &str) -> Vec<String> {
    let script = "od -An -N16 -tx8 /dev/urandom; hostname; cat /etc/machine-id";
    Vec::from_iter(rig.sbx(&["exec", name, "sh", "-c", script]).ok().lines().map(String::from))
}

fn all_differ(a: &[String], b: &[String]) -> bool {
    a.len() == 3 && a.iter().zip(b).all(|(a, b)| a != b)
}

scenario!(pausing, Rig::new -> Rig, [
    two_sandboxes_from_one_saved_boot_differ,
    each_sandbox_has_its_own_ca,
    programs_go_on_after_a_pause,
    programs_go_on_in_each_fork,
]);

fn two_sandboxes_from_one_saved_boot_differ(rig: &Rig) {
    for name in ["box", "other"] {
        let made = rig.line(&format!("create shell --name {name} --cpus 2 -m 512m"));
        assert!(made.status == 0 && !made.err.contains("cold"), "{made:?}");
    }
    assert!(all_differ(&identity_of(rig, "box"), &identity_of(rig, "other")));
}

fn each_sandbox_has_its_own_ca(rig: &Rig) {
    rig.sh("openssl s_client -connect a.test:443 </dev/null 2>/dev/null | openssl x509 >leaf; openssl verify leaf")
        .ok();
    rig.line("exec other openssl verify leaf").fails(2, &["unable to get local issuer"]);
    rig.line("rm other").ok();
}

fn programs_go_on_after_a_pause(rig: &Rig) {
    let before = start_counter(rig);
    let pids = rig.pids("box");
    let run = rig.read("../home/sandboxes/box/run.json");
    rig.sh("sudo date -s 2001-01-01").ok();
    rig.line("pause box").ok();
    assert!(!pids.into_iter().any(rig::is_alive) && rig.json("ls")[0]["status"] == "paused");
    // A reboot leaves the files of a supervisor that is no more, or none. One that names a live process must not mislead.
    rig.write("../home/sandboxes/box/run.json", &run.replace(&pids[0].to_string(), "1"));
    std::fs::remove_file(rig.folder_of("box").join("supervisor.lock")).unwrap();
    assert_eq!(rig.json("ls")[0]["status"], "paused");
    let on_share = rig.read("shared").lines().count();
    std::fs::remove_file(rig.workspace.join("doomed")).unwrap();
    assert_ne!(rig.sh("date +%Y").ok(), "2001\n");
    counts_past(rig, "box", before.max(on_share) + 1);
    assert!(rig.read("shared").lines().count() > on_share);
}

fn programs_go_on_in_each_fork(rig: &Rig) {
    let resumed = count(rig, "box");
    let identities = ["left", "right"].map(|name| {
        let forked = rig.line(&format!("fork box {name}"));
        assert!(forked.status == 0 && forked.err.contains("shares the host folder"), "{forked:?}");
        assert!(!forked.err.contains("token"), "{forked:?}");
        let identity = identity_of(rig, name);
        counts_past(rig, name, count(rig, name).max(resumed));
        assert!(rig.line(&format!("exec {name} curl -s http://a.test")).ok().starts_with("Blocked"));
        rig.line(&format!("exec {name} pkill bash")).ok();
        assert_eq!(rig.line(&format!("wait {name}")).status, 143);
        rig.line(&format!("rm {name}")).ok();
        identity
    });
    assert!(all_differ(&identities[0], &identities[1]));
    counts_past(rig, "box", count(rig, "box"));
}

scenario!(saving, set_up -> Mocked, [
    one_of_two_racing_saves_wins,
    a_snapshot_holds_no_key,
    a_sandbox_from_it_has_a_clone_of_its_own,
    it_cannot_be_restored_into_another_sandbox,
    a_restore_goes_back_but_keeps_later_commits,
    what_a_restore_replaced_is_in_the_trash,
    a_damaged_snapshot_is_refused,
    unflushed_files_survive_a_memory_that_is_of_no_use,
]);

fn set_up() -> Mocked {
    let mut rig = Rig::with_repository();
    let mock = Mock::start(&mut rig, "true");
    rig.line(&format!(
        "create shell --clone --name box -m 512m -e CANARY={CANARY} --allow-network api.anthropic.com {}",
        mock.flags()
    ))
    .ok();
    rig.piped("secret set anthropic --sandbox box", KEY).ok();
    assert_eq!(rig.curl("-H \"x-api-key: $ANTHROPIC_API_KEY\" -d {} https://api.anthropic.com/v1/messages"), "200");
    rig.sh("touch doomed").ok();
    rig.write("../counted", &start_counter(&rig).to_string());
    Mocked { rig, mock }
}

fn one_of_two_racing_saves_wins(Mocked { rig, .. }: &Mocked) {
    let saved = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| rig.line("snapshot save box first").status)).map(|race| race.join().unwrap())
    });
    assert!(saved == [0, 1] || saved == [1, 0]);
}

fn a_snapshot_holds_no_key(Mocked { rig, .. }: &Mocked) {
    let snapshot = rig.root.join("home/snapshots/first");
    assert_eq!((is_anywhere_in(&snapshot.join("memory"), CANARY), is_anywhere_in(&snapshot, KEY)), (true, false));
}

fn a_sandbox_from_it_has_a_clone_of_its_own(Mocked { rig, .. }: &Mocked) {
    assert_eq!(rig.line("create --from first").ok(), "first-1\n");
    counts_past(rig, "first-1", count(rig, "first-1").max(rig.read("../counted").parse().unwrap()));
    rig.line("exec first-1 git commit -q --allow-empty -m forked").ok();
    assert_eq!(rig.host("git fetch -q sandbox-first-1; git log -1 --format=%s sandbox-first-1/main"), "forked\n");
    assert_eq!(rig.sh("git log -1 --format=%s; touch ~/later").ok(), "first\n");
}

fn it_cannot_be_restored_into_another_sandbox(Mocked { rig, .. }: &Mocked) {
    rig.line("snapshot restore -f first-1 first").fails(1, &["another sandbox"]);
    rig.line("rm -f first-1").ok();
}

fn a_restore_goes_back_but_keeps_later_commits(Mocked { rig, .. }: &Mocked) {
    for attempt in ["one", "two"] {
        rig.sh(&format!("git commit -q --allow-empty -m {attempt}")).ok();
        rig.line("snapshot restore box first").ok();
    }
    assert_eq!(rig.host("git log --all --format=%s | grep -cx -e one -e two"), "2\n");
    rig.sh("test ! -e ~/later").ok();
}

fn what_a_restore_replaced_is_in_the_trash(Mocked { rig, .. }: &Mocked) {
    assert_eq!(rig.trash(), ["box true", "box true", "first-1 true"]);
    let replaced = rig.json("trash ls")[1]["id"].clone();
    assert_eq!(rig.line(&format!("trash restore {}", replaced.as_str().unwrap())).ok(), "box-2\n");
    rig.line("exec box-2 test -e /home/agent/later").ok();
    rig.line("rm --purge box-2").ok();
    counts_past(rig, "box", count(rig, "box"));
}

fn a_damaged_snapshot_is_refused(Mocked { rig, .. }: &Mocked) {
    let snapshot = rig.root.join("home/snapshots/first");
    std::fs::File::options().write(true).open(snapshot.join("memory/ram")).unwrap().set_len(1 << 20).unwrap();
    rig.line("create --from first").fails(1, &["cut short", "sbx snapshot rm first"]);
    rig.line("snapshot rm first").ok();
}

fn unflushed_files_survive_a_memory_that_is_of_no_use(Mocked { rig, .. }: &Mocked) {
    rig.sh("echo kept > ~/unsynced").ok();
    rig.line("pause box").ok();
    let manifest = rig.folder_of("box").join("memory/memory.json");
    std::fs::write(
        &manifest,
        std::fs::read_to_string(&manifest).unwrap().replace("\"build of sbx\": \"", "\"build of sbx\": \"0"),
    )
    .unwrap();
    let ran = rig::expecting_boot_retry(|| rig.sh("cat ~/unsynced"));
    ran.fails(0, &["cannot be resumed", "another build of sbx"]);
    assert_eq!((ran.out, rig.line("wait box").status), ("kept\n".into(), 137));
}
