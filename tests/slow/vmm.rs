//! What only our VMM does, and so only the lab can show.

use crate::nested_kvm::Lab;

#[test]
#[cfg_attr(not(target_arch = "x86_64"), ignore = "only x86-64 has triple faults")]
fn a_triple_fault_leaves_the_registers_in_the_log() {
    let lab = Lab::start(&[]);
    lab.sh("mkdir ~/work; cd ~/work; sbx create shell --name inner --cold --cpus 1 -m 512m").ok();
    let fault = "echo triple > /sys/kernel/reboot/type; echo b > /proc/sysrq-trigger";
    lab.sh(&format!("sbx exec -u root inner sh -c '{fault}'")).fails(125, &["inner stopped", "console.log"]);
    let log = lab.sh("sbx stop inner >/dev/null; find ~ -path '*/inner/console.log' -exec cat {} +").ok();
    println!("{log}");
    for part in ["vCPU 0: triple fault", "rip=", "cr3=", "exception: vector="] {
        assert!(log.contains(part), "no {part}");
    }
}

/// The failure is written into the record of a check that has passed.
#[test]
fn qemu_takes_the_place_of_a_vmm_that_has_failed_its_check() {
    let lab = crate::nested_kvm::Lab::start(&["qemu"]);
    lab.sh(r#"sbx prepare; record=$(find ~ -name host-checks.json); grep -q '"failures": \[\]' "$record"
        jq '.verdicts[0].failures = [{check: "timers", reason: "planted"}]' "$record" >/tmp/record; cp /tmp/record "$record""#)
        .ok();
    let create = "mkdir -p /tmp/p; cd /tmp/p; sbx create shell --name inner --cold --cpus 1 -m 512m";
    lab.sh(create).fails(1, &["the check of a guest's timers (planted)"]);
    let ran = crate::rig::expecting_boot_retry(|| lab.sh(&format!("{create} --backend auto")));
    ran.fails(0, &["QEMU with KVM is used instead", "timers (planted)"]);
    assert_eq!(lab.sh("sbx inspect inner --json | jq -r .backend").ok(), "qemu\n");
}
