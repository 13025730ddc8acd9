//! Errors that say what to type next.

use serde::{Deserialize, Serialize};
use std::fmt::{self, Display};
use std::io;

#[derive(Debug)]
struct Hint(String);

impl Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{HINT_PREFIX}{}", self.0)
    }
}

const HINT_PREFIX: &str = "try: ";

/// An error with its next step.
pub fn hinted(message: impl Display, hint: impl Display) -> anyhow::Error {
    anyhow::anyhow!("{message}").context(Hint(hint.to_string()))
}

/// The same for an error that callers tell by its type.
pub fn with_next_step(error: impl Into<anyhow::Error>, hint: impl Display) -> anyhow::Error {
    error.into().context(Hint(hint.to_string()))
}

pub trait Hinted<T> {
    /// Adds a next step, unless the cause already has a closer one.
    fn hint(self, hint: impl Display) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> Hinted<T> for Result<T, E> {
    fn hint(self, hint: impl Display) -> anyhow::Result<T> {
        self.map_err(|error| {
            let error = error.into();
            if error.is::<Hint>() { error } else { error.context(Hint(hint.to_string())) }
        })
    }
}

/// An error in the form that is printed, or sent to another process.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub message: String,
    pub hint: Option<String>,
}

fn is_disk_full(cause: &(dyn std::error::Error + 'static)) -> bool {
    let of_errno = cause.downcast_ref::<rustix::io::Errno>().map(|errno| errno.kind());
    let kind = cause.downcast_ref::<io::Error>().map(io::Error::kind).or(of_errno);
    matches!(kind, Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

impl From<&anyhow::Error> for Report {
    fn from(error: &anyhow::Error) -> Self {
        let hint = error.downcast_ref::<Hint>();
        let hint_text = hint.map(Hint::to_string);
        let mut causes: Vec<String> = error.chain().map(ToString::to_string).collect();
        causes.retain(|cause| Some(cause) != hint_text.as_ref());
        causes.dedup();
        let message = causes.join(": ");
        // A full disk can surface anywhere, and outranks other advice.
        let hint = if error.chain().any(is_disk_full) {
            Some("free some disk space, or point SBX_HOME and SBX_CACHE_DIR at a larger disk".into())
        } else {
            hint.map(|hint| hint.0.clone())
        };
        Self { message, hint }
    }
}

impl From<Report> for anyhow::Error {
    fn from(report: Report) -> Self {
        match report.hint {
            Some(hint) => hinted(report.message, hint),
            None => anyhow::anyhow!(report.message),
        }
    }
}

/// The causes of `error` on one line, without its hint.
pub fn causes(error: &anyhow::Error) -> String {
    Report::from(error).message
}

/// The same with its hint, for a place that takes only one text.
pub fn with_hint(error: &anyhow::Error) -> String {
    let Report { message, hint } = Report::from(error);
    format!("{message}{}", hint.map(|hint| format!(" ({HINT_PREFIX}{hint})")).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;
    use anyhow::Context;

    #[test]
    fn the_closest_hint_wins_and_stays_out_of_the_message() {
        let error = Err::<(), _>(hinted("inner", "near")).context("outer").hint("far").unwrap_err();
        let report = Report::from(&error);
        assert_eq!((report.message.as_str(), report.hint.as_deref()), ("outer: inner", Some("near")));
    }

    #[test]
    fn a_full_disk_is_named_whatever_was_being_done() {
        let error = Err::<(), _>(std::io::Error::from_raw_os_error(libc::ENOSPC)).hint("check the network");
        assert!(Report::from(&error.unwrap_err()).hint.unwrap().contains("disk space"));
    }
}
