//! Why a request does not get a secret.

use std::fmt;

#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    ForeignCredential,
    NotEncrypted,
    /// The server would send the key straight back.
    Echo,
    Unavailable {
        reason: String,
        /// What the user can run about it.
        remedy: String,
    },
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ForeignCredential => "it carries a credential other than the sandbox's placeholder",
            Self::NotEncrypted => "a key is only sent over HTTPS",
            Self::Echo => "a key is never sent with TRACE",
            Self::Unavailable { reason, .. } => reason,
        })
    }
}
