//! Has KVM turn a queue's "done" event into the interrupt that the guest asked for.

use super::layout::SERIAL_IRQ;
use super::virtio::{MsiMessage, Router};
use anyhow::Result;
use kvm_bindings::{
    KVM_IRQ_ROUTING_IRQCHIP, KVM_IRQ_ROUTING_MSI, KVM_IRQCHIP_IOAPIC, KvmIrqRouting, kvm_irq_routing_entry,
    kvm_irq_routing_irqchip, kvm_irq_routing_msi,
};
use kvm_ioctls::VmFd;
use sbx_base::sync::lock;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use vmm_sys_util::eventfd::EventFd;

/// The numbers below this are the I/O APIC's pins.
const FIRST_MSI_GSI: u32 = 24;

pub struct Routing {
    vm: Arc<VmFd>,
    /// KVM only takes the table whole.
    table: Mutex<BTreeMap<u32, MsiMessage>>,
}

impl Routing {
    pub fn new(vm: Arc<VmFd>) -> Self {
        Self { vm, table: Mutex::default() }
    }
}

fn entry(gsi: u32, message: Option<&MsiMessage>) -> kvm_irq_routing_entry {
    let mut entry = kvm_irq_routing_entry { gsi, type_: KVM_IRQ_ROUTING_IRQCHIP, ..Default::default() };
    match message {
        Some(&[address_lo, address_hi, data]) => {
            entry.type_ = KVM_IRQ_ROUTING_MSI;
            entry.u.msi = kvm_irq_routing_msi { address_lo, address_hi, data, ..Default::default() };
        }
        None => entry.u.irqchip = kvm_irq_routing_irqchip { irqchip: KVM_IRQCHIP_IOAPIC, pin: gsi },
    }
    entry
}

impl Router for Routing {
    /// An event that came while the line was disconnected is delivered now, as MSI-X promises of a masked one.
    fn connect(&self, line: u32, event: &EventFd, message: MsiMessage) -> Result<()> {
        let mut table = lock(&self.table);
        let gsi = FIRST_MSI_GSI + line;
        if table.insert(gsi, message) != Some(message) {
            let entries: Vec<_> = table
                .iter()
                .map(|(gsi, message)| entry(*gsi, Some(message)))
                .chain([entry(SERIAL_IRQ, None)])
                .collect();
            self.vm.set_gsi_routing(&KvmIrqRouting::from_entries(&entries)?)?;
            // A new route is the last step of setting a device up.
            sbx_host::footprint::release_start_up_pages();
        }
        Ok(self.vm.register_irqfd(event, gsi)?)
    }

    fn disconnect(&self, line: u32, event: &EventFd) -> Result<()> {
        Ok(self.vm.unregister_irqfd(event, FIRST_MSI_GSI + line)?)
    }
}
