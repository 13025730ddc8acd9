//! A release's number.

use crate::quoted;
use anyhow::{Context, Result};
use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;

/// Dotted numbers. Zeros at the end do not count, so `3.12` equals `3.12.0`.
#[derive(Clone, Debug)]
pub struct Version(Vec<u64>);

impl Version {
    pub fn major(&self) -> u64 {
        self.0[0]
    }

    pub(crate) fn zero() -> Self {
        Self(vec![0])
    }

    /// How many numbers were written.
    pub(crate) fn precision(&self) -> usize {
        self.0.len()
    }

    /// Cut, or filled with zeros, to `precision` numbers, and at least one.
    pub(crate) fn with_precision(&self, precision: usize) -> Self {
        let mut numbers = self.0.clone();
        numbers.resize(precision.max(1), 0);
        Self(numbers)
    }

    /// Without zeros at the end.
    pub(crate) fn trimmed(&self) -> Self {
        self.with_precision(self.significant().len())
    }

    /// The first version after this series: `3.13` for `3.12`.
    pub(crate) fn next_series(&self) -> Self {
        let mut numbers = self.0.clone();
        numbers[self.0.len() - 1] = numbers[self.0.len() - 1].saturating_add(1);
        Self(numbers)
    }

    pub(crate) fn leading_zeros(&self) -> usize {
        self.0.iter().take_while(|number| **number == 0).count()
    }

    fn significant(&self) -> &[u64] {
        let zeros = self.0.iter().rev().take_while(|number| **number == 0).count();
        &self.0[..self.0.len() - zeros]
    }
}

impl From<u64> for Version {
    fn from(major: u64) -> Self {
        Self(vec![major])
    }
}

impl FromStr for Version {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        let number = |part: &str| {
            let is_digits = part.bytes().all(|byte| byte.is_ascii_digit());
            part.parse().ok().filter(|number| is_digits && *number < u64::MAX)
        };
        let numbers: Option<_> = text.strip_prefix(['v', 'V']).unwrap_or(text).split('.').map(number).collect();
        numbers.map(Self).with_context(|| format!("{} is not the version of a release", quoted(text)))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers: Vec<_> = self.0.iter().map(u64::to_string).collect();
        f.pad(&numbers.join("."))
    }
}

impl Ord for Version {
    fn cmp(&self, other: &Self) -> Ordering {
        self.significant().cmp(other.significant())
    }
}

impl PartialOrd for Version {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Version {
    fn eq(&self, other: &Self) -> bool {
        self.significant() == other.significant()
    }
}

impl Eq for Version {}

impl Hash for Version {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.significant().hash(state);
    }
}

sbx_base::serde_as_text!(Version);

#[cfg(test)]
mod tests {
    use super::*;

    fn version(text: &str) -> Version {
        text.parse().unwrap()
    }

    #[test]
    fn versions_are_ordered_by_number() {
        assert!(version("3.9") < version("3.10"));
        assert!(version("17.0.5") < version("17.0.5.8"));
        assert_eq!(version("v3.12"), version("3.12.0"));
        assert_eq!(version("3.12.0").to_string(), "3.12.0");
    }

    #[test]
    fn only_a_release_is_a_version() {
        for text in ["3.14.0rc1", "1.0.0-beta", "", "v", "1..2", "1.", "+1", "1.x", "99999999999999999999"] {
            assert!(text.parse::<Version>().is_err(), "{text}");
        }
    }
}
