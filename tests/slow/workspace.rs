//! Shared folders at a size that takes minutes under emulation.

use crate::rig::Rig;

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
