//! The CPUID leaves of a guest's vCPUs.
//!
//! KVM lists what it can offer, but with the host's topology in it. The guest gets one package
//! of cores that have one thread each, and none of the features that we could not run or save.

use kvm_bindings::{KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2 as Leaf};
use std::arch::x86_64::__cpuid;

const TOPOLOGY: [u32; 2] = [0xb, 0x1f];
/// The brand, and the sizes of the first two caches. Older kernels leave them empty.
const FROM_HOST: std::ops::RangeInclusive<u32> = 0x8000_0002..=0x8000_0006;
/// The first four letters of the vendors that follow AMD.
const LIKE_AMD: [u32; 2] = [u32::from_le_bytes(*b"Auth"), u32::from_le_bytes(*b"Hygo")];

pub struct Host {
    leaves: Vec<Leaf>,
    has_deadline_timer: bool,
}

fn bits(numbers: &[u32]) -> u32 {
    numbers.iter().map(|number| 1 << number).sum()
}

/// Sets bits `low..=high`.
fn set_field(register: &mut u32, low: u32, high: u32, value: u32) {
    let mask = (u32::MAX >> (31 - high + low)) << low;
    *register = *register & !mask | value << low & mask;
}

impl Host {
    /// Made once for all vCPUs, since the cores of a hybrid host differ.
    pub fn new(supported: &[Leaf], has_deadline_timer: bool) -> Self {
        let mut leaves = supported.to_vec();
        for leaf in leaves
            .iter_mut()
            .filter(|leaf| FROM_HOST.contains(&leaf.function) && leaf.eax | leaf.ebx | leaf.ecx | leaf.edx == 0)
        {
            let own = __cpuid(leaf.function);
            (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (own.eax, own.ebx, own.ecx, own.edx);
        }
        Self { leaves, has_deadline_timer }
    }

    pub fn leaves_for(&self, id: u8, count: u8) -> Vec<Leaf> {
        let id = u32::from(id);
        let count = u32::from(count);
        let mut leaves: Vec<Leaf> =
            self.leaves.iter().filter(|leaf| !TOPOLOGY.contains(&leaf.function)).copied().collect();
        for leaf in &mut leaves {
            self.adjust(leaf, id, count);
        }
        // Threads in a core, cores in the package, and the end of the list. Since Linux 6.2, KVM gives only the first.
        let levels = [(0, 1, 1), (count.next_power_of_two().ilog2(), count, 2), (0, 0, 0)];
        for function in
            TOPOLOGY.into_iter().filter(|function| self.leaves.iter().any(|leaf| leaf.function == *function))
        {
            leaves.extend((0..).zip(levels).map(|(index, (eax, ebx, kind))| Leaf {
                function,
                index,
                flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
                eax,
                ebx,
                ecx: kind << 8 | index,
                edx: id,
                ..Leaf::default()
            }));
        }
        leaves
    }

    fn adjust(&self, leaf: &mut Leaf, id: u32, count: u32) {
        let is_amd = self.leaves.iter().any(|leaf| leaf.function == 0 && LIKE_AMD.contains(&leaf.ebx));
        let ids = count.next_power_of_two();
        let Leaf { function, index, eax, ebx, ecx, edx, .. } = leaf;
        match (*function, *index) {
            (1, _) => {
                // Cache lines of 64 bytes.
                *ebx = id << 24 | ids << 16 | 8 << 8;
                // No nested VMX, and no performance capabilities. Bit 31 says "hypervisor".
                *ecx = *ecx & !bits(&[5, 15]) | u32::from(self.has_deadline_timer) << 24 | 1 << 31;
                set_field(edx, 28, 28, (count > 1).into());
            }
            // One cache, if its type is not 0. Only the third level is shared.
            (4 | 0x8000_001d, _) if *eax & 0x1f != 0 => {
                set_field(eax, 14, 25, if (*eax >> 5) & 7 >= 3 { ids - 1 } else { 0 });
                set_field(eax, 26, 31, if *function == 4 { ids - 1 } else { 0 });
            }
            // Turbo, and the energy bias, are the host's business.
            (6, _) => (*eax, *ecx) = (*eax & !bits(&[1]), *ecx & !bits(&[3])),
            (7, 0) => {
                // Two bits that say what the x87 unit lacks: claiming that is always safe.
                *ebx |= if is_amd { 0 } else { bits(&[6, 13]) };
                // WAITPKG idles the real core, and shadow stacks have state that XSAVE leaves out.
                *ecx &= !bits(&[5, 7]);
                // Hybrid cores, branch tracking, and AMX.
                *edx &= !bits(&[15, 20, 22, 24, 25]);
            }
            // Before Linux 6.4, KVM may offer half of AMX's state, and a guest that enables it faults.
            // Without any, the XSAVE area also fits the 4 KiB that every kernel can save.
            (0xd, 0) => *eax &= !bits(&[17, 18]),
            (0xd, 1) => *ecx &= !bits(&[11, 12]),
            // No performance counters, core types or tiles.
            (0xa | 0x1a | 0x1d | 0x1e | 0x8000_0022, _) | (0xd, 11 | 12 | 17 | 18) => {
                (*eax, *ebx, *ecx, *edx) = (0, 0, 0, 0)
            }
            // No nested SVM. Bit 1 says that "threads" in leaf 1 are cores.
            (0x8000_0001, _) if is_amd => *ecx = *ecx & !bits(&[1, 2]) | u32::from(count > 1) << 1,
            (0x8000_0008, _) if is_amd => *ecx = ids.ilog2() << 12 | (count - 1),
            (0x8000_001e, _) => (*eax, *ebx, *ecx, *edx) = (id, id, 0, 0),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A host that has every bit of every leaf, as seen by the last of six vCPUs.
    fn guest_of(vendor: &[u8; 4]) -> impl Fn(u32, u32) -> [u32; 4] + use<> {
        let full = |function, eax| Leaf { function, eax, ebx: !0, ecx: !0, edx: !0, ..Leaf::default() };
        let mut host = [1, 7, 0xa, 0xb, 0xd, 0x1a, 0x1f, 0x8000_0001, 0x8000_0008, 0x8000_001e]
            .map(|function| full(function, !0))
            .to_vec();
        host.extend([
            Leaf { ebx: u32::from_le_bytes(*vendor), ..full(0, 0x20) },
            full(4, 0xfc00_4121),
            Leaf { index: 3, ..full(4, 0xfc1f_c163) },
        ]);
        let leaves = Host::new(&host, true).leaves_for(5, 6);
        move |function, index| {
            let leaf = leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index)).unwrap();
            [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]
        }
    }

    #[test]
    fn a_hybrid_intel_host_becomes_one_plain_package() {
        let leaf = guest_of(b"Genu");
        assert_eq!(leaf(1, 0)[1], 0x0508_0800);
        assert_eq!([leaf(4, 0)[0], leaf(4, 3)[0]], [0x1c00_0121, 0x1c01_c163]);
        for function in TOPOLOGY {
            assert_eq!(
                [0, 1, 2].map(|index| leaf(function, index)),
                [[0, 1, 0x100, 5], [3, 6, 0x201, 5], [0, 0, 2, 5]]
            );
        }
        let vmx = leaf(1, 0)[2] & 1 << 5;
        let hybrid = leaf(7, 0)[3] & 1 << 15;
        let tiles = leaf(7, 0)[3] & 1 << 24;
        let tile_state = leaf(0xd, 0)[0] & 3 << 17;
        assert_eq!([[vmx, hybrid, tiles, tile_state], leaf(0xa, 0), leaf(0x1a, 0)], [[0; 4]; 3]);
    }

    #[test]
    fn an_amd_host_has_its_own_leaves_changed_too() {
        let leaf = guest_of(b"Auth");
        assert_eq!(
            (leaf(0x8000_0008, 0)[2], leaf(0x8000_001e, 0), leaf(0x8000_0001, 0)[2] & 4),
            (0x3005, [5, 5, 0, 0], 0)
        );
    }
}
