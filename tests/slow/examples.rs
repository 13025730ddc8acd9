//! The example that runs three real agents at once.

use crate::mock::{KEY, Mock};
use crate::rig::Rig;
use crate::example::{configure, example};

#[test]
fn three_agents_share_one_set_up_and_bring_back_a_commit_each() {
    let mut rig = Rig::with_repository();
    let mock = Mock::start(&mut rig, "cat ~/set-up >>work; hostname >>work; git add work; git commit -qm work");
    // Under emulation, a second processor in each guest costs more than it saves.
    configure(&rig, &mock, "memory = '2g'\ncpus = 1\ncold = true");
    rig.env.push(("ANTHROPIC_API_KEY", KEY.into()));

    let tasks = ["echo $RANDOM$RANDOM | tee ~/set-up", "First", "Second", "Third"];
    let output = example(&rig, "parallel-forks", &tasks, "").ok();
    assert_eq!(output.matches("MOCK_RESULT").count(), 3, "{output}");
    let set_up = output.lines().next().unwrap();
    let forks = Vec::from_iter(output.lines().filter_map(|line| line.strip_prefix("== ")));
    assert_eq!(forks.len(), 3, "{output}");
    for fork in forks {
        assert_eq!(rig.host(&format!("git show sandbox-{fork}/main:work")), format!("{set_up}\n{fork}\n"));
    }
    assert_eq!(rig.host("git status --short; git log --format=%s"), "first\n");
}
