//! One turn of a real agent against the mock model, which must have been told to run [`WRITE_ENVIRONMENT`].

use super::leaks::CANARY;
use super::mock::{KEY, Mock};
use super::rig::{self, Rig};

pub const WRITE_ENVIRONMENT: &str = "env > made-by-agent";

/// Makes the sandbox `box`. The model must get the key, and the agent only a placeholder.
pub fn takes_a_turn_without_the_key(rig: &Rig, mock: &Mock, agent: &str, arguments: &str) {
    // The lab is handed the image.
    if rig::is_emulated() {
        rig::prepare(agent);
    }
    let output = rig.line(&format!("run {agent} --name box -e CANARY={CANARY} {} {arguments}", mock.flags())).ok();
    assert!(output.contains("MOCK_RESULT"), "{output}");
    let environment = rig.read("made-by-agent");
    assert!(environment.contains(CANARY) && environment.contains("sbx-placeholder") && !environment.contains(KEY));
    let turns: Vec<_> = mock.requests().into_iter().filter(|request| request.status == 200).collect();
    assert!(turns.len() >= 2 && turns.iter().all(|turn| turn.credential.ends_with(KEY)), "{turns:#?}");
}
