//! CPUs and memory: what the host has, and how much of it a guest may get.

use anyhow::Result;
use sbx_base::error::hinted;
use sbx_base::size::Size;
use sbx_host::system;

const MAX_CPUS: u32 = 64;
const MIN_MEMORY: Size = Size::mib(256);

#[derive(Clone, Copy)]
pub struct Resources {
    pub cpus: u32,
    pub memory: Size,
}

impl Resources {
    /// The host's.
    pub fn of_host() -> Self {
        Self { cpus: system::cpu_count(), memory: system::total_memory() }
    }

    /// Half the cores, and a quarter of the memory.
    pub fn default_guest(self) -> Self {
        let mib = (self.memory.as_mib() / 4).next_multiple_of(256).clamp(2048, 8192);
        Self { cpus: (self.cpus / 2).clamp(2, MAX_CPUS), memory: Size::mib(mib) }
    }

    /// Refuses a guest that could not boot, or that the host could not hold.
    pub fn check_guest(self, guest: Self) -> Result<()> {
        if !(1..=MAX_CPUS).contains(&guest.cpus) {
            return Err(hinted(
                format!("a sandbox cannot have {} CPUs", guest.cpus),
                format!("--cpus from 1 to {MAX_CPUS}"),
            ));
        }
        let most = Size::mib(self.memory.max(self.default_guest().memory).as_mib());
        if !(MIN_MEMORY..=most).contains(&guest.memory) {
            let hint = format!("--memory from {MIN_MEMORY} to {most}, which is all that the host has");
            return Err(hinted(format!("a sandbox cannot have {} of memory", guest.memory), hint));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_size_follows_the_host() {
        for (cpus, gib, expected) in [(1, 4, (2, 2048)), (8, 16, (4, 4096)), (256, 512, (64, 8192))] {
            let host = Resources { cpus, memory: Size::mib(gib << 10) };
            let guest = host.default_guest();
            assert_eq!((guest.cpus, guest.memory.as_mib()), expected);
            assert!(host.check_guest(guest).is_ok());
        }
    }
}
