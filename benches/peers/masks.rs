//! What masks cost when a file is first looked up. There is no VM.

use crate::fake_vm::{self, FakeVm};
use crate::figures::{Must, Unit, compare, interleave, seconds};
use crate::file_server::{Share, fill, source_text};
use crate::rig::Rig;
use std::time::Duration;

const ROUNDS: usize = 9;
const FILES: usize = 30_000;
/// A verdict on a file that is any newer is not remembered.
const SETTLING: Duration = Duration::from_secs(2);

pub fn measure() {
    let rigs @ [empty, tracked, untracked] = &[(); 3].map(|()| Rig::new());
    fill(&empty.workspace, FILES, |_| String::new());
    [tracked, untracked].into_iter().for_each(|rig| fill(&rig.workspace, FILES, source_text));
    tracked.host("git init -q; git add -A; git -c user.name=a -c user.email=a@a -c gc.auto=0 commit -qm a; git gc -q");
    std::thread::sleep(SETTLING);
    let [first, second] = interleave::<3, _>(ROUNDS, |side| {
        let guest = fake_vm::start(&rigs[side], "", FakeVm::mock_guest);
        let mut share = Share::of_sbx(&guest.files);
        let times = [(); 2].map(|()| seconds(|| share.look_up_all(FILES)));
        rigs[side].line("rm -f box").ok();
        times
    });
    let report = |work: &str, ours: &[f64], beside| compare(work, ours, beside, Unit::Seconds, Must::AtMost(1.1));
    report("First lookups of 30,000 tracked files", &first[1], ("of empty files", &first[0]));
    report("First lookups of 30,000 untracked files", &first[2], ("of empty files", &first[0]));
    report("Second lookups of those", &second[2], ("of empty files", &second[0]));
}
