//! Runs the Python tests in `tests/api`, with the client installed as a user would install it.

use super::mock::Mock;
use super::rig::Rig;

/// `tools` are further packages that they need.
pub fn passes(rig: &mut Rig, tools: &str, tests: &str) -> Mock {
    let mock = Mock::start(rig, "true");
    let known = [("SBX_PROGRAM", env!("CARGO_BIN_EXE_sbx")), ("SOURCE", env!("CARGO_MANIFEST_DIR"))];
    rig.env.extend(known.map(|(name, value)| (name, value.into())));
    rig.env.push(("MOCK_FLAGS", mock.flags()));
    rig.host(&format!(
        r#"python3 -m venv ../venv
        ../venv/bin/pip install --quiet --no-compile "$SOURCE" {tools}
        PYTHONPATH="$SOURCE/tests/api" ../venv/bin/python -B -m unittest {tests}"#
    ));
    mock
}
