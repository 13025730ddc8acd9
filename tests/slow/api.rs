//! The HTTP API under a fuzzer, under many jobs and across restarts, and `sbx mcp serve`.

use crate::python::passes;
use crate::rig::Rig;

#[test]
fn schemathesis_finds_no_failure_and_no_mismatch() {
    passes(&mut Rig::new(), &["schemathesis"], "conformance");
}

#[test]
fn a_hundred_jobs_are_right_and_leave_nothing() {
    let mut rig = Rig::new();
    rig.env.push(("SBX_JOBS", "100".into()));
    passes(&mut rig, &[], "everyday.Lifetimes.test_short_jobs_leave_nothing");
}

#[test]
fn served_sandboxes_last_as_long_as_they_should() {
    passes(&mut Rig::new(), &[], "everyday.Lifetimes");
}

#[test]
fn the_mcp_sdk_runs_code_in_a_sandbox() {
    passes(&mut Rig::new(), &["mcp"], "tool");
}
