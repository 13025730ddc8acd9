//! Which back end runs a guest.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// The back end that the user asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Choice {
    /// The best that the host offers
    #[default]
    Auto,
    /// sbx's own VMM on KVM, or fail
    Kvm,
    /// QEMU, with KVM if there is any
    Qemu,
    /// QEMU's software emulation: slower, and a weaker boundary
    Tcg,
}

/// The back end that runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// sbx's own VMM.
    Kvm,
    /// QEMU with KVM.
    Qemu,
    Tcg,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kvm => "kvm",
            Self::Qemu => "qemu",
            Self::Tcg => "tcg",
        }
    }
}

/// The back ends to try for a [`Choice`].
pub struct Plan {
    /// To be tried in order.
    pub kinds: &'static [Kind],
    /// Set if emulation is a last resort.
    pub why_no_kvm: Option<anyhow::Error>,
}

impl Choice {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Kvm => "kvm",
            Self::Qemu => "qemu",
            Self::Tcg => "tcg",
        }
    }

    /// Whether asking for this could have given `kind`.
    pub fn admits(self, kind: Kind) -> bool {
        matches!(
            (self, kind),
            (Self::Auto, _) | (Self::Kvm, Kind::Kvm) | (Self::Qemu, Kind::Qemu) | (Self::Qemu | Self::Tcg, Kind::Tcg)
        )
    }

    /// `check_kvm` is not called if the user asked for emulation.
    pub fn plan(self, check_kvm: impl FnOnce() -> Result<()>) -> Result<Plan> {
        if self == Self::Tcg {
            return Ok(Plan { kinds: &[Kind::Tcg], why_no_kvm: None });
        }
        let kinds: &[Kind] = match (self, check_kvm()) {
            (Self::Kvm, Err(error)) => return Err(error).context("cannot use KVM"),
            (_, Err(error)) => return Ok(Plan { kinds: &[Kind::Tcg], why_no_kvm: Some(error) }),
            (Self::Kvm, Ok(())) => &[Kind::Kvm],
            (Self::Qemu, Ok(())) => &[Kind::Qemu],
            (_, Ok(())) => &[Kind::Kvm, Kind::Qemu],
        };
        Ok(Plan { kinds, why_no_kvm: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_and_qemu_settle_for_emulation() {
        let without_kvm = |choice: Choice| choice.plan(|| anyhow::bail!("none")).ok().map(|plan| plan.kinds);
        assert_eq!(without_kvm(Choice::Auto), Some(&[Kind::Tcg][..]));
        assert_eq!(without_kvm(Choice::Qemu), Some(&[Kind::Tcg][..]));
        assert_eq!(without_kvm(Choice::Kvm), None);
    }

    #[test]
    fn only_auto_has_a_second_try_and_that_is_still_on_kvm() {
        let with_kvm = [Choice::Auto, Choice::Kvm, Choice::Qemu].map(|choice| choice.plan(|| Ok(())).unwrap().kinds);
        assert_eq!(with_kvm, [&[Kind::Kvm, Kind::Qemu][..], &[Kind::Kvm], &[Kind::Qemu]]);
    }

    #[test]
    fn tcg_never_looks_at_kvm() {
        assert_eq!(Choice::Tcg.plan(|| panic!("KVM was checked")).unwrap().kinds, [Kind::Tcg]);
    }
}
