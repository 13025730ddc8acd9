//! Shared folders at a size that takes minutes under emulation.

use crate::rig::Rig;

const CHURN: &str = r#"
import os, threading
def churn(worker):
    for n in range(500):
        with open(f"many/{worker}-{n}.tmp", "w") as file:
            file.write("x")
        os.rename(f"many/{worker}-{n}.tmp", f"many/{worker}-{n}")
        os.stat(f"many/{worker}-{n}")
os.mkdir("many")
workers = [threading.Thread(target=churn, args=(n,)) for n in range(16)]
[worker.start() for worker in workers]
[worker.join() for worker in workers]
print(len([name for name in os.listdir("many") if "." not in name]))
"#;

#[test]
fn sixteen_threads_that_rename_at_once_lose_no_file() {
    let rig = Rig::new();
    rig.line("create shell --name box -m 512m").ok();
    assert_eq!(rig.sbx(&["exec", "box", "python3", "-c", CHURN]).ok(), "8000\n");
}

#[test]
fn a_large_tree_is_listed_whole_with_few_descriptors() {
    let rig = Rig::new();
    for folder in (0..1000).map(|number| rig.workspace.join(number.to_string())) {
        std::fs::create_dir(&folder).unwrap();
        (0..100).for_each(|number| std::fs::write(folder.join(number.to_string()), "").unwrap());
    }
    rig.host(&format!("ulimit -n 200; '{}' create shell --name box -m 512m", env!("CARGO_BIN_EXE_sbx")));
    assert_eq!(rig.sh("find . -type f -empty | wc -l").ok(), "100000\n");
}
