//! The error after which a command starts its sandbox again.

/// The supervisor went away without responding, as it does when it pauses, stops or loses its VM; or a removal is
/// under way. Either way the call had no effect, and the text says which it was.
#[derive(Debug)]
pub struct Unreachable(pub String);

impl Unreachable {
    /// How often a command starts a sandbox again. It ends the attempts on a guest that dies at every start.
    pub const MAX_RESTARTS: usize = 8;
}

impl std::fmt::Display for Unreachable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unreachable {}
