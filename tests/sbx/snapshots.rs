//! Pauses, forks, snapshots and templates. The lab runs the first test on KVM too.

use crate::agents::{CANARY, holds};
use crate::mock::{KEY, Mock};
use crate::rig::{self, Rig};
use std::path::Path;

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

fn is_anywhere_in(path: &Path, needle: &str) -> bool {
    match path.read_dir() {
        Ok(entries) => entries
            .flatten()
            .filter(|entry| entry.file_name() != "image")
            .any(|entry| is_anywhere_in(&entry.path(), needle)),
        Err(_) => path.is_file() && holds(path, needle),
    }
}

#[test]
fn programs_go_on_after_a_pause_and_in_each_fork() {
    let rig = Rig::new();
    let describe = |name: &str| {
        let script = "od -An -N16 -tx8 /dev/urandom; hostname; cat /etc/machine-id";
        Vec::from_iter(rig.sbx(&["exec", name, "sh", "-c", script]).ok().lines().map(String::from))
    };
    let all_differ = |a: &[String], b: &[String]| a.len() == 3 && a.iter().zip(b).all(|(a, b)| a != b);
    for name in ["box", "other"] {
        let made = rig.line(&format!("create shell --name {name} --cpus 2 -m 512m"));
        assert!(made.status == 0 && !made.err.contains("cold"), "{made:?}");
    }
    assert!(all_differ(&describe("box"), &describe("other")));
    rig.sh("openssl s_client -connect a.test:443 </dev/null 2>/dev/null | openssl x509 >leaf; openssl verify leaf")
        .ok();
    rig.line("exec other openssl verify leaf").fails(2, &["unable to get local issuer"]);
    rig.line("rm other").ok();

    let (before, pids) = (start_counter(&rig), rig.pids("box"));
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
    let resumed = counts_past(&rig, "box", before.max(on_share) + 1);
    assert!(rig.read("shared").lines().count() > on_share);

    let identities = ["left", "right"].map(|name| {
        let forked = rig.line(&format!("fork box {name}"));
        assert!(forked.status == 0 && forked.err.contains("shares the host folder"), "{forked:?}");
        assert!(!forked.err.contains("token"), "{forked:?}");
        let identity = describe(name);
        counts_past(&rig, name, count(&rig, name).max(resumed));
        assert!(rig.line(&format!("exec {name} curl -s http://a.test")).ok().starts_with("Blocked"));
        rig.line(&format!("exec {name} pkill bash")).ok();
        assert_eq!(rig.line(&format!("wait {name}")).status, 143);
        rig.line(&format!("rm {name}")).ok();
        identity
    });
    assert!(all_differ(&identities[0], &identities[1]));
    counts_past(&rig, "box", count(&rig, "box"));
}

#[test]
fn a_snapshot_goes_back_holds_no_key_and_is_refused_if_damaged() {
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
    let before = start_counter(&rig);

    let saved = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| rig.line("snapshot save box first").status)).map(|race| race.join().unwrap())
    });
    assert!(saved == [0, 1] || saved == [1, 0]);
    let snapshot = rig.root.join("home/snapshots/first");
    assert_eq!((is_anywhere_in(&snapshot.join("memory"), CANARY), is_anywhere_in(&snapshot, KEY)), (true, false));

    // A fork's clone is its own, and comes back under its own name.
    assert_eq!(rig.line("create --from first").ok(), "first-1\n");
    counts_past(&rig, "first-1", before);
    rig.line("exec first-1 git commit -q --allow-empty -m forked").ok();
    assert_eq!(rig.host("git fetch -q sandbox-first-1; git log -1 --format=%s sandbox-first-1/main"), "forked\n");
    assert_eq!(rig.sh("git log -1 --format=%s; touch ~/later").ok(), "first\n");
    rig.line("snapshot restore -f first-1 first").fails(1, &["another sandbox"]);
    rig.line("rm -f first-1").ok();
    for attempt in ["one", "two"] {
        rig.sh(&format!("git commit -q --allow-empty -m {attempt}")).ok();
        rig.line("snapshot restore box first").ok();
    }
    assert_eq!(rig.host("git log --all --format=%s | grep -cx -e one -e two"), "2\n");
    rig.sh("test ! -e ~/later").ok();
    assert_eq!(crate::trash::listing(&rig), ["box true", "box true", "first-1 true"]);
    let replaced = rig.json("trash ls")[1]["id"].clone();
    assert_eq!(rig.line(&format!("trash restore {}", replaced.as_str().unwrap())).ok(), "box-2\n");
    rig.line("exec box-2 test -e /home/agent/later").ok();
    rig.line("rm --purge box-2").ok();
    counts_past(&rig, "box", count(&rig, "box"));

    std::fs::File::options().write(true).open(snapshot.join("memory/ram")).unwrap().set_len(1 << 20).unwrap();
    rig.line("create --from first").fails(1, &["cut short", "sbx snapshot rm first"]);
    rig.line("snapshot rm first").ok();

    // What was never flushed is there too, when the memory is of no use.
    rig.sh("echo kept > ~/unsynced").ok();
    rig.line("pause box").ok();
    let manifest = rig.folder_of("box").join("memory/memory.json");
    std::fs::write(
        &manifest,
        std::fs::read_to_string(&manifest).unwrap().replace("\"build of sbx\": \"", "\"build of sbx\": \"0"),
    )
    .unwrap();
    let ran = rig.sh("cat ~/unsynced");
    ran.fails(0, &["cannot be resumed", "another build of sbx"]);
    assert_eq!((ran.out, rig.line("wait box").status), ("kept\n".into(), 137));
}

#[test]
fn a_template_has_the_tools_and_nothing_private() {
    let mut rig = Rig::with_repository();
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));
    rig.line("create shell --clone --name box -m 512m --allow-network api.anthropic.com").ok();
    let tool = format!("echo 'echo {CANARY}' | sudo tee /usr/local/bin/tool; sudo chmod +x /usr/local/bin/tool");
    let private = "mkdir ~/.codex; echo very-private-words | tee work ~/.bash_history ~/.codex/auth.json; cp /usr/local/share/ca-certificates/sbx.crt ~/old-ca
        git worktree add -q ~/other; echo very-private-words | tee ~/other/work ~/.env";
    rig.sh(&format!(
        "{tool}; {private}; ssh-keygen -qt ed25519 -N '' -f ~/key; echo x >~/.netrc; printf '\\0ghp_%036d' 1 >~/store"
    ))
    .ok();
    rig.line("template save box tools")
        .fails(1, &["/home/agent/key", "/home/agent/.netrc", "/home/agent/store", "--exclude"]);
    rig.line("template save box tools --exclude ~/key --exclude ~/.netrc --exclude /home/agent/store").ok();
    rig.sh("test -e work -a -e ~/key").ok();
    let found = [CANARY, "very-private-words", "OPENSSH PRIVATE KEY", KEY]
        .map(|text| is_anywhere_in(&rig.root.join("home/templates"), text));
    assert_eq!(found, [true, false, false, false]);

    rig.line("template export tools ../passed.tar.gz").ok();
    rig.host("head -c 3000000 ../passed.tar.gz > ../cut.tar.gz");
    for file in ["../cut.tar.gz", "tracked"] {
        rig.line(&format!("template load {file}")).fails(1, &["not a whole template"]);
    }
    rig.line("template load ../passed.tar.gz").ok();
    rig.line("template rm tools").ok();
    assert_eq!(rig.json("template ls").as_array().unwrap().len(), 1);
    rig.line("create claude -t passed").fails(1, &["has shell"]);
    let script = "tool; grep -cF \"$(tail -n3 ~/old-ca | head -n1)\" /etc/ssl/certs/ca-certificates.crt";
    assert_eq!(
        rig.sbx(&["run", "shell", "--rm", "-t", "passed", "-m", "512m", "--", "-c", script]).out,
        format!("{CANARY}\n0\n")
    );
}
