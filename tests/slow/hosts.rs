//! Hosts that are unlike the one that runs the tests: a small disk, Fedora's libraries, overlayfs and btrfs.

use crate::nested_kvm::Lab;
use crate::rig::{self, Rig};
use sbx_testing::with_mounts;
use std::path::Path;

const SMALL_DISK: &str = "mount -t tmpfs -o size=600m none .";
const RESERVE_MIB: u64 = 400;

fn free_mib(folder: &Path) -> u64 {
    let disk = rustix::fs::statvfs(folder).unwrap();
    (disk.f_bavail * disk.f_frsize) >> 20
}

fn on_small_disk() -> Rig {
    let rig = Rig::new();
    rig.write("../home/config.toml", &format!("disk_reserve = '{RESERVE_MIB}m'"));
    rig.line("create shell --name box --cpus 1 -m 512m").ok();
    rig
}

#[test]
fn a_guest_that_fills_a_small_disk_stops_at_the_reserve_and_keeps_what_it_wrote() {
    with_mounts("a_guest_that_fills_a_small_disk", SMALL_DISK, |folder| {
        let rig = on_small_disk();
        // Most of it is the trash's, until that gives way.
        rig.line("create shell --name old --cpus 1 -m 512m").ok();
        rig.sbx(&["exec", "old", "sh", "-c", "head -c 120M /dev/zero > ~/large"]).ok();
        rig.line("rm -f old").ok();

        rig.sh("yes > ~/large").fails(1, &["No space left on device", "its reserve"]);
        let written = rig.sh("cksum ~/large; sync").ok();
        let mib = written.split(' ').nth(1).unwrap().parse::<u64>().unwrap() >> 20;
        let free = free_mib(folder);
        println!("{mib} MiB were written, and {free} MiB are free");
        assert!(mib > 150 && free > RESERVE_MIB - 32);
        rig.sh("yes > shared").fails(1, &["No space left on device", "its reserve"]);
        rig.line("stop box").ok();
        assert_eq!(rig.sh("cksum ~/large; rm ~/large; sync").ok(), written);
        rig::eventually("there is room again", || rig.sh("head -c 100M /dev/zero > ~/large").status == 0);
    });
}

/// Lifts the limit that init has set, runs `more`, and then writes without end. Returns what is free once it has been stopped.
fn free_mib_after_overrun(folder: &Path, more: &str) -> u64 {
    let rig = on_small_disk();
    let lift = "s=/sys/fs/ext4/vdc/reserved_clusters; echo 4096 > $s; mount --bind /dev/null $s";
    let script = format!("{lift}; {more}; yes | dd of=/large bs=1M iflag=fullblock oflag=dsync");
    let ran = rig.sbx(&["exec", "-u", "root", "box", "sh", "-ec", &script]);
    assert!(ran.status != 0 && ran.err.contains("went on writing into the reserve"), "{ran:?}");
    rig::eventually("it has stopped", || rig.json("ls")[0]["status"] == "stopped");
    println!("{} MiB are free", free_mib(folder));
    free_mib(folder)
}

#[test]
fn a_guest_that_lifts_its_own_limit_is_powered_off_at_half_of_the_reserve() {
    with_mounts("a_guest_that_lifts_its_own_limit", SMALL_DISK, |folder| {
        assert!(free_mib_after_overrun(folder, "true") > RESERVE_MIB / 4);
    });
}

#[test]
fn a_guest_that_will_not_power_off_is_killed_before_the_disk_is_full() {
    with_mounts("a_guest_that_will_not_power_off", SMALL_DISK, |folder| {
        // Init no longer hears the host.
        let deafen = "mkdir /sys/fs/cgroup/deaf; echo 1 > /sys/fs/cgroup/deaf/cgroup.procs
            echo 1 > /sys/fs/cgroup/deaf/cgroup.freeze";
        assert!((1..RESERVE_MIB / 4).contains(&free_mib_after_overrun(folder, deafen)));
    });
}

#[test]
fn a_guest_boots_where_a_library_is_a_link_to_another_name() {
    let setup = r#"libraries=$(dirname "$(realpath "$(cc -print-file-name=libgcc_s.so.1)")")
        mkdir fedora; cp "$libraries/libgcc_s.so.1" fedora/libgcc_s-15.so.1; ln -s libgcc_s-15.so.1 fedora/libgcc_s.so.1
        mount -t overlay -o "lowerdir=fedora:$libraries" none "$libraries""#;
    with_mounts("a_guest_boots_where_a_library", setup, |_| {
        assert!(std::fs::read_to_string("/proc/self/maps").unwrap().contains("libgcc_s-15.so.1"));
        assert_eq!(Rig::new().line("run shell --rm --cold --cpus 1 -m 512m -- -c whoami").ok(), "agent\n");
    });
}

/// The lab stands in for the host.
#[test]
fn a_workspace_works_on_overlayfs_and_on_btrfs() {
    let lab = Lab::start(&[]);
    lab.rig.line("policy allow network @apt").ok();
    lab.sh("sudo apt-get install -qy --no-install-recommends btrfs-progs; sudo modprobe -a btrfs loop
        truncate -s 300M ~/image; /usr/sbin/mkfs.btrfs -q ~/image; sudo mount -o loop ~/image /mnt; sudo chown agent /mnt
        cd /mnt; touch $(seq 300)
        sudo mkdir -p /srv/lower/src /srv/upper /srv/work /srv/project; sudo chown -R agent /srv
        cd /srv; echo old > lower/src/file; sudo mount -t tmpfs none upper; mkdir upper/files upper/work
        sudo mount -t overlay -o lowerdir=lower,upperdir=upper/files,workdir=upper/work none project
        sbx create shell /mnt /srv/project --name inner --cold --cpus 1 -m 512m")
        .ok();
    let edit = "cd /srv/project/src; echo new >> file; sleep 2; echo newer >> file; cat file";
    assert_eq!(lab.sh(&format!("sbx exec inner sh -ec '{edit}'")).ok(), "old\nnew\nnewer\n");
    let rewrite = r#"opendir(D, "."); while (($f = readdir D) && $n < 900) {
        next if $f =~ /^\./; $n++; open(F, ">.new"); close F; rename(".new", $f) or die } print $n"#;
    assert_eq!(lab.sh(&format!("sbx exec inner perl -e '{rewrite}'")).ok(), "300");
}

/// The lab stands in for the host.
#[test]
fn another_name_for_a_file_gets_the_same_verdict_on_vfat_and_on_case_folding_ext4() {
    let lab = Lab::start(&[]);
    lab.rig.line("policy allow network @apt").ok();
    lab.sh(r#"sudo apt-get install -qy --no-install-recommends dosfstools; sudo modprobe -a vfat loop
        truncate -s 64M ~/fat ~/folding; /usr/sbin/mkfs.vfat ~/fat; /usr/sbin/mkfs.ext4 -qO casefold ~/folding
        sudo mkdir /srv/fat /srv/folding; sudo mount -o loop,uid=1000,gid=1000,utf8 ~/fat /srv/fat
        sudo mount -o loop ~/folding /srv/folding; sudo chown agent /srv/folding
        mkdir /srv/fat/p /srv/folding/p; chattr +F /srv/folding/p
        for top in /srv/fat/p /srv/folding/p; do
            cd $top; git init -q; mkdir .vscode; echo old | tee .envrc .vscode/tasks.json café.sh plain.txt
            echo 'sh ./café.sh' > .git/hooks/pre-push; echo A=canary | tee .env .git-credentials privé.txt
            test -e .ENV
        done
        grep -q canary /srv/fat/p/ENV~1; grep -q canary "/srv/folding/p/$(printf 'prive\314\201').txt"
        sbx create shell /srv/fat/p /srv/folding/p --mask privé.txt --name inner --cold --cpus 1 -m 512m"#)
        .ok();
    let inside = r#"for top in /srv/fat/p /srv/folding/p; do
            cd $top; cat .env .ENV .Env. ENV~1 env~1 GIT-CR~1 PRIVÉ.TXT "$(printf 'prive\314\201').txt" PLAIN.TXT 2>/dev/null || true
            for name in .ENVRC .VSCODE/TASKS.JSON .GIT/HOOKS/pre-commit CAFé.SH PLAIN.TXT; do echo new > $name; done
        done
        echo new > "$(printf 'cafe\314\201').sh"; echo new > .ENV
        cd /srv/fat/p; for name in ENVRC~1 VSCODE~1/tasks.json GIT~1/hooks/post-merge ENV~1; do echo new > $name || true; done"#;
    let seen = lab.sh(&format!("sbx exec -i inner sh -e <<'END'\n{inside}\nEND")).ok();
    assert_eq!(seen, "old\nold\n");
    let landed = lab.sh("grep -rlx new /srv/fat/p /srv/folding/p; cat /srv/*/p/.env").ok();
    assert_eq!(landed, "/srv/fat/p/plain.txt\n/srv/folding/p/plain.txt\nA=canary\nA=canary\n");
}

/// The lab stands in for the host, and its case-folding ext4 for APFS.
#[test]
fn undo_takes_back_a_change_of_spelling_where_the_host_ignores_case() {
    let lab = Lab::start(&[]);
    lab.sh("sudo modprobe loop; truncate -s 64M ~/folding; /usr/sbin/mkfs.ext4 -qO casefold ~/folding
        sudo mount -o loop ~/folding /mnt; sudo chown agent /mnt; mkdir /mnt/p; chattr +F /mnt/p; cd /mnt/p
        mkdir Src; echo moved > Readme; echo remade > Notes; echo inner > Src/file; echo edited > café
        sbx create shell --name inner --cold --cpus 1 -m 512m")
        .ok();
    let look = || lab.sh("cd /mnt/p; grep -r . | LC_ALL=C sort").ok();
    let before = look();
    let inside = r#"mv Readme README; rm Notes; echo remade > NOTES; perl -e 'rename "Src", "src"'
        echo one >> CAFÉ; echo two >> "$(printf 'cafe\314\201')""#;
    lab.sh(&format!("sbx exec -i inner sh -e <<'END'\n{inside}\nEND")).ok();
    assert_eq!(look(), "NOTES:remade\nREADME:moved\ncafé:edited\ncafé:one\ncafé:two\nsrc/file:inner\n");
    lab.sh("cd /mnt/p; sbx undo inner").ok();
    assert_eq!(look(), before);
}
