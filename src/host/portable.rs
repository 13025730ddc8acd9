//! Whether to do without Linux's own interfaces, as macOS must.

use std::sync::LazyLock;

/// Set to `1`, it has Linux take the code paths that macOS takes, so that they can be tested there.
pub const VARIABLE: &str = "SBX_PORTABLE";

/// The same in every process of a sandbox: [`crate::confine::own_executable`] passes it on.
pub fn is_portable() -> bool {
    #[expect(clippy::disallowed_methods, reason = "it stands for the operating system, in unit tests too")]
    static IS_ASKED_FOR: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os(VARIABLE).is_some_and(|value| value == "1"));
    !cfg!(target_os = "linux") || *IS_ASKED_FOR
}
