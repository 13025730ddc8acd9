//! What the checks found, and what may therefore be done.

use anyhow::Result;
use sbx_base::arch::Arch;
use sbx_base::error::with_next_step;
use sbx_base::time::Timestamp;
use sbx_vmm::BackendKind;
use sbx_workspace::Share;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::time::Duration;

/// A failure may be a busy host's, so it stands only this long.
const FAILURE_LIFETIME: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Confinement,
    FileOperations,
    Containment,
    Boot,
    Timers,
    Disk,
    Share,
    Restore,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailedCheck {
    pub check: Check,
    pub reason: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub(super) host: String,
    pub backend: BackendKind,
    pub arch: Arch,
    /// Stands for the backend's version and the guest's kernel.
    pub(super) setup: String,
    pub(super) time: Timestamp,
    pub failures: Vec<FailedCheck>,
}

impl fmt::Display for FailedCheck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.check {
            Check::Confinement => "confinement",
            Check::FileOperations => "file operations",
            Check::Containment => "containment",
            Check::Boot => "booting",
            Check::Timers => "a guest's timers",
            Check::Disk => "a guest's disk",
            Check::Share => "a guest's share",
            Check::Restore => "saving and restoring",
        };
        write!(f, "this host failed the check of {name} ({})", self.reason)
    }
}

impl std::error::Error for FailedCheck {}

impl FailedCheck {
    /// Whether it is the fault of our VMM, in whose place QEMU may pass.
    pub fn is_covered_by_qemu(&self, backend: BackendKind) -> bool {
        backend == BackendKind::Kvm && [Check::Boot, Check::Timers, Check::Disk, Check::Share].contains(&self.check)
    }
}

impl Verdict {
    /// Whether some sandbox is refused for it.
    pub fn is_fatal(&self) -> bool {
        self.failures.iter().any(|failure| failure.check != Check::Restore && !failure.is_covered_by_qemu(self.backend))
    }

    pub fn next_step(&self) -> String {
        let flag = if self.arch == Arch::HOST { String::new() } else { format!(" --arch {}", self.arch) };
        format!("`sbx prepare{flag}` checks again; if it still fails, report it with `sbx doctor --report FILE`")
    }

    pub(super) fn has_expired(&self) -> bool {
        !self.failures.is_empty() && Timestamp::now().since(self.time) > FAILURE_LIFETIME
    }

    pub fn passed(&self, checks: &[Check]) -> Result<(), FailedCheck> {
        self.failures.iter().find(|failure| checks.contains(&failure.check)).cloned().map_or(Ok(()), Err)
    }

    pub fn require(&self, checks: &[Check], consequence: &str) -> Result<()> {
        self.passed(checks).map_err(|failure| with_next_step(failure, self.next_step()).context(consequence.to_owned()))
    }

    /// A read-only share needs containment too, since the guest could read beyond it.
    pub fn permits(&self, shares: &[Share]) -> Result<()> {
        for share in shares {
            self.require(&[Check::Containment], &format!("cannot share {}", share.host))?;
            if !share.read_only {
                self.require(
                    &[Check::FileOperations],
                    &format!("{} can be shared only with :ro or --clone", share.host),
                )?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use sbx_base::time::HumanDuration;

    fn failing(checks: &[Check], hours_ago: u64) -> Verdict {
        let failures = checks.iter().map(|&check| FailedCheck { check, reason: String::new() }).collect();
        let time = Timestamp::before(HumanDuration(Duration::from_hours(hours_ago)));
        Verdict { host: "".into(), backend: BackendKind::Tcg, arch: Arch::HOST, setup: "".into(), time, failures }
    }

    #[test]
    fn a_share_needs_the_checks_that_protect_it() {
        let permits = |checks: &[Check]| {
            let share = |read_only| [Share { host: "/a".into(), target: "/a".into(), read_only }];
            [&[][..], &share(true), &share(false)].map(|shares| failing(checks, 0).permits(shares).is_ok())
        };
        assert_eq!(permits(&[Check::Restore]), [true, true, true]);
        assert_eq!(permits(&[Check::FileOperations]), [true, true, false]);
        assert_eq!(permits(&[Check::Containment]), [true, false, false]);
    }

    #[test]
    fn only_a_failure_expires() {
        let verdicts = [failing(&[], 9999), failing(&[Check::Timers], 23), failing(&[Check::Timers], 25)];
        assert_eq!(verdicts.map(|verdict| verdict.has_expired()), [false, false, true]);
    }
}
