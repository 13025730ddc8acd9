//! Which back end runs a guest.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// What the user asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Choice {
    /// The best that this computer offers
    #[default]
    Auto,
    /// sbx's own monitor on KVM, or fail
    Kvm,
    /// QEMU, with KVM if there is any
    Qemu,
    /// QEMU's software emulation: slower, and a weaker boundary
    Tcg,
}

/// What runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Our own monitor.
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
        let (kinds, why_no_kvm): (&[Kind], _) = match (self, (self != Self::Tcg).then(check_kvm)) {
            (_, None) => (&[Kind::Tcg], None),
            (Self::Kvm, Some(Err(error))) => return Err(error).context("cannot use KVM"),
            (_, Some(Err(error))) => (&[Kind::Tcg], Some(error)),
            (Self::Kvm, Some(Ok(()))) => (&[Kind::Kvm], None),
            (Self::Qemu, Some(Ok(()))) => (&[Kind::Qemu], None),
            (_, Some(Ok(()))) => (&[Kind::Kvm, Kind::Qemu], None),
        };
        Ok(Plan { kinds, why_no_kvm })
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
