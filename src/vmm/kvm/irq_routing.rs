//! Has KVM turn a queue's "done" event into the interrupt that the guest asked for.

use super::arch::vm::{MSI_FLAGS, SERIAL_IRQCHIP};
use super::layout::SERIAL_IRQ;
use super::virtio::{Line, MsiMessage, Router};
use anyhow::Result;
use kvm_bindings::{
    KVM_IRQ_ROUTING_IRQCHIP, KVM_IRQ_ROUTING_MSI, KvmIrqRouting, kvm_irq_routing_entry, kvm_irq_routing_irqchip,
    kvm_irq_routing_msi,
};
use kvm_ioctls::VmFd;
use sbx_base::sync::lock;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use vmm_sys_util::eventfd::EventFd;

/// The numbers below this are the interrupt controller's pins.
const FIRST_MSI_GSI: u32 = 32;
const LINES_PER_SLOT: u32 = 8;

pub struct Routing {
    vm: Arc<VmFd>,
    /// KVM only takes the table whole.
    table: Mutex<BTreeMap<Line, MsiMessage>>,
}

impl Routing {
    pub fn new(vm: Arc<VmFd>) -> Self {
        Self { vm, table: Mutex::default() }
    }
}

fn gsi(line: Line) -> u32 {
    FIRST_MSI_GSI + line.slot * LINES_PER_SLOT + line.queue
}

fn serial_entry() -> kvm_irq_routing_entry {
    let mut entry = kvm_irq_routing_entry { gsi: SERIAL_IRQ, type_: KVM_IRQ_ROUTING_IRQCHIP, ..Default::default() };
    entry.u.irqchip = kvm_irq_routing_irqchip { irqchip: SERIAL_IRQCHIP, pin: SERIAL_IRQ };
    entry
}

fn msi_entry(line: Line, [address_lo, address_hi, data]: MsiMessage) -> kvm_irq_routing_entry {
    let mut msi = kvm_irq_routing_msi { address_lo, address_hi, data, ..Default::default() };
    // The PCI requester id: bus 0, this slot, function 0.
    msi.__bindgen_anon_1.devid = line.slot << 3;
    let mut entry =
        kvm_irq_routing_entry { gsi: gsi(line), type_: KVM_IRQ_ROUTING_MSI, flags: MSI_FLAGS, ..Default::default() };
    entry.u.msi = msi;
    entry
}

impl Router for Routing {
    /// An event that came while the line was disconnected is delivered now, as MSI-X promises of a masked one.
    fn connect(&self, line: Line, event: &EventFd, message: MsiMessage) -> Result<()> {
        let mut table = lock(&self.table);
        if table.insert(line, message) != Some(message) {
            let entries: Vec<_> =
                table.iter().map(|(line, message)| msi_entry(*line, *message)).chain([serial_entry()]).collect();
            self.vm.set_gsi_routing(&KvmIrqRouting::from_entries(&entries)?)?;
            // A new route is the last step of setting a device up.
            sbx_host::footprint::release_start_up_pages();
        }
        Ok(self.vm.register_irqfd(event, gsi(line))?)
    }

    fn disconnect(&self, line: Line, event: &EventFd) -> Result<()> {
        Ok(self.vm.unregister_irqfd(event, gsi(line))?)
    }
}
