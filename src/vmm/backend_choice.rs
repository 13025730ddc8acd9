//! Which backend runs a guest.

use crate::{HYPERVISOR_NAME, Hypervisor};
use anyhow::{Context, Result};
use sbx_base::error::hinted;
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
    /// QEMU, with KVM or a Mac's hypervisor if there is any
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
    /// QEMU with the host's hypervisor.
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
    pub why_emulated: Option<anyhow::Error>,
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

    /// `check_hypervisor` is not called if the user asked for emulation.
    pub fn plan(self, check_hypervisor: impl FnOnce() -> Result<Hypervisor>) -> Result<BackendPlan> {
        if self == Self::Tcg {
            return Ok(BackendPlan { kinds: &[BackendKind::Tcg], why_emulated: None });
        }
        let kinds: &[BackendKind] = match (self, check_hypervisor()) {
            (Self::Kvm, Err(error)) => return Err(error).context(format!("cannot use {HYPERVISOR_NAME}")),
            (_, Err(error)) => return Ok(BackendPlan { kinds: &[BackendKind::Tcg], why_emulated: Some(error) }),
            (Self::Kvm, Ok(Hypervisor::ForQemu)) => {
                return Err(hinted("sbx's own VMM needs Linux and KVM", "--backend auto"));
            }
            (Self::Kvm, Ok(Hypervisor::ForBoth)) => &[BackendKind::Kvm],
            (Self::Auto, Ok(Hypervisor::ForBoth)) => &[BackendKind::Kvm, BackendKind::Qemu],
            (_, Ok(_)) => &[BackendKind::Qemu],
        };
        Ok(BackendPlan { kinds, why_emulated: None })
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
            .map(|choice| choice.plan(|| Ok(Hypervisor::ForBoth)).unwrap().kinds);
        assert_eq!(with_kvm, [&[BackendKind::Kvm, BackendKind::Qemu][..], &[BackendKind::Kvm], &[BackendKind::Qemu]]);
    }

    #[test]
    fn a_mac_has_only_qemu() {
        let on_a_mac = |choice: BackendChoice| choice.plan(|| Ok(Hypervisor::ForQemu)).ok().map(|plan| plan.kinds);
        assert_eq!([BackendChoice::Auto, BackendChoice::Kvm].map(on_a_mac), [Some(&[BackendKind::Qemu][..]), None]);
    }

    #[test]
    fn tcg_never_looks_at_kvm() {
        assert_eq!(BackendChoice::Tcg.plan(|| panic!("KVM was checked")).unwrap().kinds, [BackendKind::Tcg]);
    }
}
