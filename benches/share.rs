//! Unpacks and deletes 10,000 small files on a share and on the guest's own disk, in one guest.

#[allow(dead_code)]
#[path = "../tests/sbx/rig.rs"]
mod rig;

use std::time::Instant;

/// The share may take this many times as long.
const BOUND: f64 = 10.0;

fn main() {
    let rig = rig::Rig::new();
    rig.host("mkdir files; cd files; for n in $(seq 100); do mkdir $n; for m in $(seq 100); do echo $n $m > $n/$m; done; done");
    rig.host("tar -cf files.tar files; rm -r files");
    rig.line("create shell --name box").ok();
    rig.sh("cp files.tar /tmp").ok();
    let [own, share] = ["/tmp", "."].map(|folder| {
        let start = Instant::now();
        rig.sh(&format!("cd {folder}; tar -xf /tmp/files.tar; rm -r files")).ok();
        start.elapsed()
    });
    let ratio = share.div_duration_f64(own);
    println!("own disk {own:.1?}, share {share:.1?}: {ratio:.1} times as long, against a bound of {BOUND}");
    assert!(ratio < BOUND);
}
