//! A vCPU's state as text, for when it stops with no word from the guest's kernel.

use kvm_bindings::{kvm_regs, kvm_segment, kvm_sregs, kvm_vcpu_events};
use kvm_ioctls::VcpuFd;

const RESET_VECTOR: u64 = 0xffff_fff0;

/// Short enough to fit in the end of the console that an error shows.
pub fn registers(vcpu: &VcpuFd) -> String {
    let read = || Ok(describe(&vcpu.get_regs()?, &vcpu.get_sregs()?, &vcpu.get_vcpu_events()?));
    read().unwrap_or_else(|error: kvm_ioctls::Error| format!("its registers cannot be read: {error}"))
}

fn row(values: &[(&str, u64)]) -> String {
    Vec::from_iter(values.iter().map(|(name, value)| format!("{name}={value:016x}"))).join(" ")
}

fn segments(segments: &[(&str, kvm_segment)]) -> String {
    let describe = |(name, segment): &(&str, kvm_segment)| {
        let kvm_segment { selector, base, limit, type_, dpl, present, l, .. } = segment;
        format!("{name}={selector:04x} (base={base:x} limit={limit:x} type={type_:x} dpl={dpl} p={present} l={l})")
    };
    Vec::from_iter(segments.iter().map(describe)).join(" ")
}

fn describe(regs: &kvm_regs, sregs: &kvm_sregs, events: &kvm_vcpu_events) -> String {
    let kvm_vcpu_events { exception, interrupt, nmi, .. } = events;
    let mut lines = vec![
        row(&[("rip", regs.rip), ("rsp", regs.rsp), ("rbp", regs.rbp), ("rflags", regs.rflags)]),
        row(&[("rax", regs.rax), ("rbx", regs.rbx), ("rcx", regs.rcx), ("rdx", regs.rdx), ("rsi", regs.rsi)]),
        row(&[("rdi", regs.rdi), ("r8", regs.r8), ("r9", regs.r9), ("r10", regs.r10), ("r11", regs.r11)]),
        row(&[("r12", regs.r12), ("r13", regs.r13), ("r14", regs.r14), ("r15", regs.r15)]),
        row(&[("cr0", sregs.cr0), ("cr2", sregs.cr2), ("cr3", sregs.cr3), ("cr4", sregs.cr4), ("cr8", sregs.cr8)]),
        row(&[("efer", sregs.efer), ("apic_base", sregs.apic_base)]),
        format!("gdt={:x}+{:x} idt={:x}+{:x}", sregs.gdt.base, sregs.gdt.limit, sregs.idt.base, sregs.idt.limit),
        segments(&[("cs", sregs.cs), ("ss", sregs.ss)]),
        segments(&[("ds", sregs.ds), ("es", sregs.es)]),
        segments(&[("fs", sregs.fs), ("gs", sregs.gs)]),
        segments(&[("tr", sregs.tr), ("ldt", sregs.ldt)]),
        format!(
            "exception: vector={} injected={} pending={} error_code={:x}",
            exception.nr, exception.injected, exception.pending, exception.error_code
        ),
        format!(
            "interrupt: vector={} injected={} soft={} shadow={}; nmi: injected={} pending={} masked={}",
            interrupt.nr, interrupt.injected, interrupt.soft, interrupt.shadow, nmi.injected, nmi.pending, nmi.masked
        ),
    ];
    if sregs.cs.base.wrapping_add(regs.rip) == RESET_VECTOR {
        lines
            .push("this is the state after a reset: on AMD, KVM resets a vCPU before it reports a triple fault".into());
    }
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dump_has_the_registers_the_special_registers_and_the_events() {
        let regs = kvm_regs { rip: 0xffff_ffff_8100_0000, ..Default::default() };
        let sregs = kvm_sregs { cr2: 0xbad, ..Default::default() };
        let mut events = kvm_vcpu_events::default();
        (events.exception.nr, events.exception.injected) = (8, 1);
        let dump = describe(&regs, &sregs, &events);
        for part in ["rip=ffffffff81000000", "cr2=0000000000000bad", "exception: vector=8 injected=1"] {
            assert!(dump.contains(part), "{dump}");
        }
        assert!(!dump.contains("reset"), "{dump}");
    }

    #[test]
    fn a_dump_says_when_kvm_has_reset_the_vcpu() {
        let regs = kvm_regs { rip: 0xfff0, ..Default::default() };
        let sregs = kvm_sregs { cs: kvm_segment { base: 0xffff_0000, ..Default::default() }, ..Default::default() };
        assert!(describe(&regs, &sregs, &Default::default()).contains("after a reset"));
    }
}
