//! Which registers hold the state of a GICv3 and its ITS, each list in the order in which it must be restored.

use super::registers::encode;
use std::ops::Range;

/// The fewest that KVM allows: each vCPU's own 32, and 32 SPIs.
pub const INTERRUPTS: u64 = 64;
pub const PRIVATE: Range<u64> = 0..32;
pub const SHARED: Range<u64> = 32..INTERRUPTS;

const GICD_CTLR: u64 = 0x0;
const GICD_IIDR: u64 = 0x8;
const GICD_IROUTER: u64 = 0x6000;

const GICR_CTLR: u64 = 0x0;
const GICR_PROPBASER: u64 = 0x70;
const GICR_PENDBASER: u64 = 0x78;
/// A redistributor's second page, which has the same arrays as the distributor.
const GICR_SGI_BASE: u64 = 0x1_0000;

/// Arrays with a field for each interrupt.
const IGROUPR: u64 = 0x80;
const ISENABLER: u64 = 0x100;
const ICENABLER: u64 = 0x180;
const ISPENDR: u64 = 0x200;
const ISACTIVER: u64 = 0x300;
const IPRIORITYR: u64 = 0x400;
const ICFGR: u64 = 0xc00;

/// A write to `ISENABLER` only sets bits, and a new vCPU has its SGIs enabled. Ones that are written here clear them.
pub const GICR_ICENABLER0: u64 = GICR_SGI_BASE + ICENABLER;

pub const ICC_CTLR_EL1: u64 = encode([3, 0, 12, 12, 4]);
const ICC_SRE_EL1: u64 = encode([3, 0, 12, 12, 5]);
const ICC_IGRPEN0_EL1: u64 = encode([3, 0, 12, 12, 6]);
const ICC_IGRPEN1_EL1: u64 = encode([3, 0, 12, 12, 7]);
const ICC_PMR_EL1: u64 = encode([3, 0, 4, 6, 0]);
const ICC_BPR0_EL1: u64 = encode([3, 0, 12, 8, 3]);
const ICC_BPR1_EL1: u64 = encode([3, 0, 12, 12, 3]);
/// Each is the first of up to four.
const ICC_AP0R0_EL1: u64 = encode([3, 0, 12, 8, 4]);
const ICC_AP1R0_EL1: u64 = encode([3, 0, 12, 9, 0]);

/// It enables the ITS, so it is restored after the others and the tables.
pub const GITS_CTLR: u64 = 0x0;
const GITS_IIDR: u64 = 0x4;
const GITS_CBASER: u64 = 0x80;
const GITS_CWRITER: u64 = 0x88;
const GITS_CREADR: u64 = 0x90;
const GITS_BASER: Range<u64> = 0x100..0x140;

/// The 32-bit words of an array that has `bits` for each interrupt, as far as they are for `interrupts`.
fn words(array: u64, bits: u64, interrupts: Range<u64>) -> impl Iterator<Item = u64> {
    (array + interrupts.start * bits / 8..array + interrupts.end * bits / 8).step_by(4)
}

/// How an interrupt is triggered comes before whether it is pending.
fn per_interrupt(base: u64, interrupts: Range<u64>) -> impl Iterator<Item = u64> {
    [(IGROUPR, 1), (ICFGR, 2), (IPRIORITYR, 8), (ISENABLER, 1), (ISPENDR, 1), (ISACTIVER, 1)]
        .into_iter()
        .flat_map(move |(array, bits)| words(base + array, bits, interrupts.clone()))
}

/// `GICD_IIDR` is first, since it selects how KVM treats the others.
pub fn distributor() -> impl Iterator<Item = u64> {
    [GICD_IIDR, GICD_CTLR].into_iter().chain(words(GICD_IROUTER, 64, SHARED)).chain(per_interrupt(0, SHARED))
}

/// The addresses of the LPI tables cannot be changed once `GICR_CTLR` has enabled LPIs.
pub fn redistributor() -> impl Iterator<Item = u64> {
    [GICR_PROPBASER, GICR_PROPBASER + 4, GICR_PENDBASER, GICR_PENDBASER + 4, GICR_CTLR]
        .into_iter()
        .chain(per_interrupt(GICR_SGI_BASE, PRIVATE))
}

/// `control` is the value of `ICC_CTLR_EL1`. It says how many bits a priority has, and so how many can be active.
pub fn cpu_interface(control: u64) -> impl Iterator<Item = u64> {
    let active_priority_registers = match (control >> 8 & 7) + 1 {
        ..=5 => 1,
        6 => 2,
        _ => 4,
    };
    [ICC_SRE_EL1, ICC_CTLR_EL1, ICC_IGRPEN0_EL1, ICC_IGRPEN1_EL1, ICC_PMR_EL1, ICC_BPR0_EL1, ICC_BPR1_EL1]
        .into_iter()
        .chain((0..active_priority_registers).flat_map(|index| [ICC_AP0R0_EL1 + index, ICC_AP1R0_EL1 + index]))
}

/// A write to `GITS_CBASER` resets the positions in the command queue.
pub fn its() -> impl Iterator<Item = u64> {
    [GITS_CBASER, GITS_CREADR, GITS_CWRITER, GITS_IIDR].into_iter().chain(GITS_BASER.step_by(8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_distributor_has_the_words_of_the_shared_interrupts_only() {
        let within = |range: Range<u64>| Vec::from_iter(distributor().filter(|offset| range.contains(offset)));
        assert_eq!(within(0x80..0x400), [0x84, 0x104, 0x204, 0x304]);
        assert_eq!(within(0x400..0x800), Vec::from_iter((0x420..0x440).step_by(4)));
        assert_eq!(within(0xc00..0xd00), [0xc08, 0xc0c]);
        assert_eq!(within(0x6000..0x8000), Vec::from_iter((0x6100..0x6200).step_by(4)));
    }

    #[test]
    fn a_redistributor_gets_its_tables_before_lpis_are_enabled() {
        let before = Vec::from_iter(redistributor().take_while(|offset| *offset != GICR_CTLR));
        assert_eq!(before, [0x70, 0x74, 0x78, 0x7c]);
    }

    #[test]
    fn only_the_active_priority_registers_that_the_host_has_are_listed() {
        let count = |bits: u64| cpu_interface((bits - 1) << 8).filter(|id| (0xc644..0xc64c).contains(id)).count();
        assert_eq!([5, 6, 7, 8].map(count), [2, 4, 8, 8]);
    }
}
