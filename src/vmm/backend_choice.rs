//! Which backend runs a guest.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

/// The backend that the user asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum BackendChoice {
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

/// The backend that runs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackendKind {
    /// sbx's own VMM.
    Kvm,
    /// QEMU with KVM.
    Qemu,
    Tcg,
}

impl BackendKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kvm => "kvm",
            Self::Qemu => "qemu",
            Self::Tcg => "tcg",
        }
    }
}

/// The backends to try for a [`BackendChoice`].
pub struct BackendPlan {
    /// To be tried in order.
    pub kinds: &'static [BackendKind],
    /// Set if emulation is a last resort.
    pub why_no_kvm: Option<anyhow::Error>,
}

impl BackendChoice {
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Kvm => "kvm",
            Self::Qemu => "qemu",
            Self::Tcg => "tcg",
        }
    }

    /// Whether asking for this could have given `kind`.
    pub fn admits(self, kind: BackendKind) -> bool {
        matches!(
            (self, kind),
            (Self::Auto, _)
                | (Self::Kvm, BackendKind::Kvm)
                | (Self::Qemu, BackendKind::Qemu)
                | (Self::Qemu | Self::Tcg, BackendKind::Tcg)
        )
    }

    /// `check_kvm` is not called if the user asked for emulation.
    pub fn plan(self, check_kvm: impl FnOnce() -> Result<()>) -> Result<BackendPlan> {
        if self == Self::Tcg {
            return Ok(BackendPlan { kinds: &[BackendKind::Tcg], why_no_kvm: None });
        }
        let kinds: &[BackendKind] = match (self, check_kvm()) {
            (Self::Kvm, Err(error)) => return Err(error).context("cannot use KVM"),
            (_, Err(error)) => return Ok(BackendPlan { kinds: &[BackendKind::Tcg], why_no_kvm: Some(error) }),
            (Self::Kvm, Ok(())) => &[BackendKind::Kvm],
            (Self::Qemu, Ok(())) => &[BackendKind::Qemu],
            (_, Ok(())) => &[BackendKind::Kvm, BackendKind::Qemu],
        };
        Ok(BackendPlan { kinds, why_no_kvm: None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_auto_and_qemu_settle_for_emulation() {
        let without_kvm = |choice: BackendChoice| choice.plan(|| anyhow::bail!("none")).ok().map(|plan| plan.kinds);
        assert_eq!(without_kvm(BackendChoice::Auto), Some(&[BackendKind::Tcg][..]));
        assert_eq!(without_kvm(BackendChoice::Qemu), Some(&[BackendKind::Tcg][..]));
        assert_eq!(without_kvm(BackendChoice::Kvm), None);
    }

    #[test]
    fn only_auto_has_a_second_try_and_that_is_still_on_kvm() {
        let with_kvm = [BackendChoice::Auto, BackendChoice::Kvm, BackendChoice::Qemu]
            .map(|choice| choice.plan(|| Ok(())).unwrap().kinds);
        assert_eq!(with_kvm, [&[BackendKind::Kvm, BackendKind::Qemu][..], &[BackendKind::Kvm], &[BackendKind::Qemu]]);
    }

    #[test]
    fn tcg_never_looks_at_kvm() {
        assert_eq!(BackendChoice::Tcg.plan(|| panic!("KVM was checked")).unwrap().kinds, [BackendKind::Tcg]);
    }
}
