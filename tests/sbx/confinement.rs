//! The processes that a guest can reach.

use crate::rig::Rig;
use serde_json::json;

#[test]
fn a_confined_process_can_do_no_more_than_read_its_grant() {
    let probes = &Rig::without_guest().json("doctor")["probes"];
    // The VMM is handed its files open, and may open none at all.
    for (role, reads_granted_file) in [("file-server", true), ("qemu", true), ("monitor", false)] {
        let expected = json!({
            "reads_granted_file": reads_granted_file,
            "reads_other_file": false,
            "writes_file": false,
            "opens_socket": false,
            "starts_process": false,
            "has_variables": false,
        });
        assert_eq!(probes[role], expected, "{role}");
    }
}

/// Checks a running sandbox's VM and file server.
pub fn check_processes(rig: &Rig, name: &str) {
    for pid in &rig.pids(name)[1..] {
        let read = |file: &str| std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        assert!(["NoNewPrivs:\t1", "Seccomp:\t2"].iter().all(|line| read("status").contains(line)));
        let is_expected = |variable: &str| variable.starts_with("QEMU_MODULE_DIR=") || variable == "SBX_PORTABLE=1";
        assert!(read("environ").split_terminator('\0').all(is_expected));
        assert!(read("limits").lines().any(|line| line.starts_with("Max data size") && !line.contains("unlimited")));
        for open in std::fs::read_dir(format!("/proc/{pid}/fd"))
            .unwrap()
            .filter_map(|entry| entry.ok()?.path().read_link().ok())
        {
            assert!(
                !open.starts_with(rig.root.join("home"))
                    || open.ends_with("disk.ext4")
                    || (sbx_host::is_portable() && open.to_string_lossy().contains("/ram-stream-"))
                    || ["image", "changes"].iter().any(|own| open.starts_with(rig.folder_of(name).join(own))),
                "{open:?}"
            );
        }
    }
}
