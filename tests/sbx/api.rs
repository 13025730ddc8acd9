//! `sbx serve`, through the Python client. `tests/slow/api.rs` has restarts, load and `sbx mcp serve`.

use crate::python::passes;
use crate::rig::Rig;

#[test]
fn a_program_has_only_what_the_server_offers() {
    let mock = passes(&mut Rig::new(), &[], "everyday.Everyday");
    // The Python tests make one request with the key, and two without.
    let mut credentials = Vec::from_iter(mock.requests().into_iter().map(|seen| seen.credential));
    credentials.sort();
    assert_eq!(credentials, [String::new(), String::new(), "OFFERED".repeat(4)]);
}
