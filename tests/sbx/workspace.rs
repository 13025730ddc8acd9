//! The shared folders, as real programs in a guest use them.

use crate::rig::Rig;
use crate::shared::scenario;
use std::io::Write;
use std::os::unix::fs::MetadataExt;

const PROGRAMS: &str = r#"
git init -q . && echo one > tracked && git add tracked && git commit -qm first && git gc -q && git fsck
git log -1 --format='%an <%ae>'
python3 - <<'END'
import mmap, os, sqlite3
db = sqlite3.connect("data.db")
db.executescript("pragma journal_mode=wal; create table t(x); insert into t values (42);")
print(sqlite3.connect("data.db").execute("select x from t").fetchone()[0])
with open("mapped", "w+b") as file:
    file.truncate(5)
    with mmap.mmap(file.fileno(), 5) as memory:
        memory[:] = b"bytes"
with open("growing", "wb", buffering=0) as writer, open("growing", "rb", buffering=0) as reader:
    for piece in b"one", b"two":
        writer.write(piece)
        assert reader.read() == piece
    with mmap.mmap(reader.fileno(), 6, prot=mmap.PROT_READ) as memory:
        assert memory[:] == b"onetwo"
        os.pwrite(writer.fileno(), b"ONE", 0)
        assert memory[:] == b"ONEtwo"
END
"#;

macro_rules! shares {
    ($name:ident, $set_up:ident) => {
        scenario!($name, $set_up -> Rig, [
            the_folder_has_the_hosts_path,
            real_programs_work,
            an_open_file_outlasts_its_name_and_its_mode,
            code_from_a_share_is_not_that_of_an_earlier_file,
            guest_roots_file_is_the_users_with_no_setuid,
            the_hosts_changes_show_in_the_guest,
            the_host_can_run_what_the_guest_has_just_written,
            a_pause_leaves_nothing_stale,
            no_path_leads_outside,
            the_host_enforces_read_only,
            one_that_is_replaced_by_a_link_is_not_followed,
        ]);
    };
}

shares!(shares, with_virtio_fs);
shares!(relayed_shares, with_the_relay);

fn with_virtio_fs() -> Rig {
    set_up("virtio-fs")
}

fn with_the_relay() -> Rig {
    set_up("relay")
}

fn set_up(transport: &str) -> Rig {
    let mut rig = Rig::in_folder("my app, v2: café");
    rig.env.push(("SBX_SHARE_TRANSPORT", transport.into()));
    rig.write("../gitconfig", "[user]\nname = Test \\\"Q\\\" Name\nemail = test@example.com\n");
    rig.env.push(("GIT_CONFIG_GLOBAL", rig.root.join("gitconfig").to_str().unwrap().into()));
    rig.write("../beside", "canary\n");
    rig.write("../docs/page", "read me\n");
    rig.write("locked/file", "fixed\n");
    rig.write("inside", "inside\n");
    for (link, target) in
        [("relative", "../beside".into()), ("absolute", rig.root.join("beside")), ("harmless", "inside".into())]
    {
        std::os::unix::fs::symlink::<std::path::PathBuf, _>(target, rig.workspace.join(link)).unwrap();
    }
    rig.line("create shell . ../docs:/docs:ro locked:ro --name box -m 512m").ok();
    rig
}

fn the_folder_has_the_hosts_path(rig: &Rig) {
    assert_eq!(rig.sh("pwd").ok().trim_end(), rig.workspace.to_str().unwrap());
}

fn real_programs_work(rig: &Rig) {
    assert_eq!(rig.sh(PROGRAMS).ok(), "Test \"Q\" Name <test@example.com>\n42\n");
    assert_eq!(rig.read("mapped"), "bytes");
}

const OUTLAST: &str = r#"
import os, time
with open("unread", "rb", buffering=0) as unread, open("scratch", "w+b", buffering=0) as scratch:
    os.remove("unread")
    os.chmod("scratch", 0o400)
    os.remove("scratch")
    time.sleep(1)
    scratch.write(b"written ")
    print((os.pread(scratch.fileno(), 99, 0) + unread.read()).decode())
"#;

fn an_open_file_outlasts_its_name_and_its_mode(rig: &Rig) {
    rig.write("unread", "and read");
    assert_eq!(rig.sbx(&["exec", "box", "python3", "-c", OUTLAST]).ok(), "written and read\n");
}

/// Calls the code in each file, and frees its page for the next.
const CALL_EACH: &str = r#"
import ctypes, mmap, os
for number in range(50):
    file = os.open(f"code/{number}", os.O_RDONLY)
    with mmap.mmap(file, 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        assert ctypes.CFUNCTYPE(ctypes.c_int)(address)() == number
    os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
"#;

fn code_from_a_share_is_not_that_of_an_earlier_file(rig: &Rig) {
    rig.write("code/call.py", CALL_EACH);
    for number in 0..50_u8 {
        let code = match crate::rig::arch().as_str() {
            // mov w0, number; ret
            "arm64" => [0x5280_0000 | u32::from(number) << 5, 0xd65f_03c0].map(u32::to_le_bytes).concat(),
            // mov eax, number; ret
            _ => vec![0xb8, number, 0, 0, 0, 0xc3],
        };
        std::fs::write(rig.workspace.join(format!("code/{number}")), code).unwrap();
    }
    rig.sh("python3 code/call.py && rm -r code").ok();
}

fn guest_roots_file_is_the_users_with_no_setuid(rig: &Rig) {
    rig.sh("sudo sh -c 'echo x > by-root; chmod 4755 by-root'").ok();
    let made = rig.workspace.join("by-root").metadata().unwrap();
    assert_eq!((made.uid(), made.mode() & 0o7777), (rustix::process::geteuid().as_raw(), 0o755));
}

fn the_hosts_changes_show_in_the_guest(rig: &Rig) {
    // The host appends through a descriptor that it keeps open.
    let mut log = std::fs::File::create(rig.workspace.join("log")).unwrap();
    rig.sh("cat log; test ! -e later").ok();
    log.write_all(b"appended\n").unwrap();
    rig.write("later", "new\n");
    assert_eq!(rig.sh("cat log later").ok(), "appended\nnew\n");
}

fn the_host_can_run_what_the_guest_has_just_written(rig: &Rig) {
    rig.sh("printf '#!/bin/sh\\necho ran\\n' > program; chmod +x program").ok();
    assert_eq!(rig.host("./program"), "ran\n");
}

fn a_pause_leaves_nothing_stale(rig: &Rig) {
    rig.write("paused/kept", "before");
    rig.sbx(&["exec", "-d", "box", "sh", "-c", "cd paused; sleep 600 < kept"]).ok();
    assert_eq!(rig.sh("cat paused/*; test ! -e paused/new").ok(), "before");
    rig.line("pause -f box").ok();
    rig.host("cd paused; touch -r kept new; printf 'after ' > kept; touch -r new kept; printf new > new");
    assert_eq!(rig.sh("cat paused/*; pkill -x sleep").ok(), "after new");
}

fn no_path_leads_outside(rig: &Rig) {
    assert_eq!(rig.sh("cat harmless /docs/page").ok(), "inside\nread me\n");
    // Init has the root of all shares open.
    let escapes =
        "sudo sh -c 'for open in /proc/1/fd/*; do test -e $open/0/inside && ln -s $open /all; done; cat /all/0/inside
        cat ../beside relative absolute /all/0/../beside /all/0/relative /all/../beside'";
    assert_eq!(rig.sh(escapes).out, "inside\n");
}

fn the_host_enforces_read_only(rig: &Rig) {
    // Guest root undoes the mount's own flag, and comes in through the writable share around it.
    let attacks = r#"sudo sh -c 'mount -o remount,bind,rw /docs && umount locked && echo ready
        for file in /docs/page /all/1/page locked/file; do
            echo x > $file || chmod 777 $file || truncate -s0 $file || mv $file $file.2 || rm -f $file || ln $file link || echo held
        done
        mv locked moved || echo held'"#;
    assert_eq!(rig.sh(attacks).out, "ready\nheld\nheld\nheld\nheld\n");
    assert_eq!((rig.read("../docs/page"), rig.read("locked/file")), ("read me\n".into(), "fixed\n".into()));
}

fn one_that_is_replaced_by_a_link_is_not_followed(rig: &Rig) {
    rig.line("stop box").ok();
    std::fs::rename(rig.root.join("docs"), rig.root.join("elsewhere")).unwrap();
    std::os::unix::fs::symlink("elsewhere", rig.root.join("docs")).unwrap();
    rig.line("start box").fails(1, &["was moved to", "elsewhere", "sbx relink box"]);
}
