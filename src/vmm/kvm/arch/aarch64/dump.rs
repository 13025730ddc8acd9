//! A vCPU's state as text, for when it stops with no word from the guest's kernel.

use super::registers::{self, ELR_EL1, ESR_EL1, FAR_EL1, PC, PSTATE, SCTLR_EL1, SP_EL0, SP_EL1, VBAR_EL1};
use anyhow::Result;
use kvm_ioctls::VcpuFd;

const NAMED: [(&str, u64); 9] = [
    ("pc", PC),
    ("pstate", PSTATE),
    ("sp_el0", SP_EL0),
    ("sp_el1", SP_EL1),
    ("elr_el1", ELR_EL1),
    ("esr_el1", ESR_EL1),
    ("far_el1", FAR_EL1),
    ("vbar_el1", VBAR_EL1),
    ("sctlr_el1", SCTLR_EL1),
];
const PER_LINE: usize = 5;

/// Short enough to fit in the end of the console that an error shows.
pub fn registers(vcpu: &VcpuFd) -> String {
    describe(|id| registers::read(vcpu, id)).unwrap_or_else(|error| format!("{error:#}"))
}

fn describe(read: impl Fn(u64) -> Result<u128>) -> Result<String> {
    let named = NAMED.into_iter().map(|(name, id)| (name.to_owned(), id));
    let general = (0..=30).map(|number| (format!("x{number}"), registers::general(number)));
    let values = named.chain(general).map(|(name, id)| Ok(format!("{name}={:016x}", read(id)?)));
    let values = values.collect::<Result<Vec<_>>>()?;
    Ok(Vec::from_iter(values.chunks(PER_LINE).map(|line| line.join(" "))).join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_has_the_general_registers_and_the_last_exception() {
        let dump = describe(|id| Ok(u128::from(id & 0xffff))).unwrap();
        for part in ["pc=0000000000000040", "esr_el1=000000000000c290", "x30=000000000000003c"] {
            assert!(dump.contains(part), "{dump}");
        }
    }
}
