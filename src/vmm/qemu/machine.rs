//! The board and the CPU that QEMU gives a guest, for each architecture.

use super::Qemu;
use crate::hypervisor::ACCELERATOR;
use sbx_base::arch::Arch;

/// Without the features that only cost time when emulated: five-level paging, "fast" string
/// instructions, which then copy byte by byte, and the kernel's defences against its own users.
const EMULATED_AMD64: &str = "max,la57=off,erms=off,fsrm=off,fsrs=off,fzrm=off,fsrc=off,\
    smap=off,smep=off,pku=off,pks=off,mpx=off,umip=off";
/// The newest with no pointer authentication and no SVE, both of which are slow to emulate.
const EMULATED_ARM64: &str = "neoverse-n1";
/// After this version of the board, HVF has Apple's interrupt controller in place of QEMU's, and no ITS.
const NEWEST_VIRT: (u32, u32) = (11, 0);
/// TCG drops its translation of a page only when it sees a write to that, and it does not see the file server's. So a
/// program from a share would run code that its pages held earlier, unless the guest has cleared them first.
const CLEAR_PAGES: &str = "init_on_alloc=1";

impl Qemu {
    /// The value of `-machine`.
    pub(super) fn board(&self) -> String {
        match self.arch {
            // Linux leaves the HPET ticking, and that would wake QEMU 250 times a second.
            Arch::Amd64 => "q35,hpet=off,sata=off,smbus=off,smm=off,usb=off,vmport=off".into(),
            Arch::Arm64 => {
                let (major, minor) = NEWEST_VIRT;
                let is_newer = self.program.version().is_some_and(|version| version > NEWEST_VIRT);
                let name = if is_newer { format!("virt-{major}.{minor}") } else { "virt".into() };
                // KVM offers only the kind that the host has.
                let gic = if self.is_accelerated && cfg!(target_os = "linux") { "host" } else { "3" };
                format!("{name},gic-version={gic}{}", if self.nests { ",virtualization=on" } else { "" })
            }
        }
    }

    /// The values of `-accel` and `-cpu`.
    pub(super) fn cpu(&self) -> (&'static str, &'static str) {
        match (self.is_accelerated, self.arch) {
            (true, Arch::Amd64) => (ACCELERATOR, "host,-vmx,-svm"),
            (true, Arch::Arm64) => (ACCELERATOR, "host"),
            (false, Arch::Amd64) => ("tcg", EMULATED_AMD64),
            (false, Arch::Arm64) => ("tcg", EMULATED_ARM64),
        }
    }

    /// For a guest that boots.
    pub(super) fn kernel_options(&self) -> String {
        let clearing = if self.is_accelerated || self.is_relayed { "" } else { CLEAR_PAGES };
        match self.arch {
            Arch::Amd64 if self.is_accelerated => "console=ttyS0".into(),
            // Under emulation, the guest's attempts to time its counter fail.
            Arch::Amd64 => format!("console=ttyS0 {clearing} tsc_early_khz={} tsc=reliable", counter_khz()),
            Arch::Arm64 => format!("console=ttyAMA0 {clearing}"),
        }
    }
}

/// The rate of an emulated time-stamp counter, which is the host's own.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn counter_khz() -> u64 {
    use std::time::{Duration, Instant};
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let counter = || unsafe { std::arch::x86_64::_rdtsc() };
    // Of a few readings, the quickest is one that nothing interrupted.
    let reading = || {
        let readings = [(); 5].map(|()| (counter(), Instant::now(), counter()));
        readings.into_iter().min_by_key(|(before, _, after)| after.wrapping_sub(*before)).unwrap_or(readings[0])
    };
    let (first, start, _) = reading();
    std::thread::sleep(Duration::from_millis(10));
    let (last, end, _) = reading();
    (u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()) as u64
}

/// On an arm64 host, QEMU has it count nanoseconds.
#[cfg(target_arch = "aarch64")]
fn counter_khz() -> u64 {
    1_000_000
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::qemu::Program;

    #[test]
    fn the_arm64_board_is_pinned_only_where_a_newer_one_differs() {
        let board = |version| {
            let program = Program::Installed { path: "/usr/bin/qemu-system-aarch64".into(), version };
            Qemu { program, arch: Arch::Arm64, is_accelerated: false, is_relayed: true, nests: false }.board()
        };
        assert_eq!([(8, 2), (11, 0)].map(board), ["virt,gic-version=3"; 2]);
        assert_eq!([(11, 1), (12, 0)].map(board), ["virt-11.0,gic-version=3"; 2]);
    }
}
