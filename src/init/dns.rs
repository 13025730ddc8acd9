//! Answers every name with a made-up address, so that no query ever leaves the guest.

use hickory_proto::op::{Message, MessageType};
use hickory_proto::rr::{RData, Record, RecordType};
use sbx_protocol::GUEST_ADDRESS;
use std::collections::HashMap;
use std::net::Ipv4Addr;

/// Addresses follow the guest's own through the rest of 198.18.0.0/15, which is set aside for tests.
const FIRST: u32 = GUEST_ADDRESS.to_bits() + 1;
const CAPACITY: usize = (1 << 17) - 3;

#[derive(Default)]
pub struct Names {
    by_slot: Vec<String>,
    slots: HashMap<String, usize>,
    next: usize,
}

impl Names {
    pub fn name_of(&self, address: Ipv4Addr) -> Option<&str> {
        self.by_slot.get(address.to_bits().checked_sub(FIRST)? as usize).map(String::as_str)
    }

    /// When the range is used up, the oldest name gives way.
    fn address_of(&mut self, name: String) -> Ipv4Addr {
        let slot = self.slots.get(&name).copied().unwrap_or_else(|| {
            let slot = self.next;
            self.next = (slot + 1) % CAPACITY;
            match self.by_slot.get_mut(slot) {
                Some(old) => drop(self.slots.remove(&std::mem::replace(old, name.clone()))),
                None => self.by_slot.push(name.clone()),
            }
            self.slots.insert(name, slot);
            slot
        });
        Ipv4Addr::from_bits(FIRST + slot as u32)
    }

    /// Only IPv4 look-ups get a record. Others get an empty answer, so that clients move on at once.
    pub fn answer(&mut self, packet: &[u8], looked_up: impl FnOnce(String)) -> Option<Vec<u8>> {
        let request =
            Message::from_vec(packet).ok().filter(|request| request.metadata.message_type == MessageType::Query)?;
        let query = request.queries.first()?;
        let mut response = Message::response(request.metadata.id, request.metadata.op_code);
        response.metadata.recursion_desired = request.metadata.recursion_desired;
        response.metadata.recursion_available = true;
        response.add_query(query.clone());
        let name = query.name.to_ascii().trim_end_matches('.').to_ascii_lowercase();
        looked_up(name.clone());
        if query.query_type == RecordType::A {
            let address = self.address_of(name);
            response.add_answer(Record::from_rdata(query.name.clone(), 60, RData::A(address.into())));
        }
        response.to_vec().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_address_until_the_range_wraps() {
        let mut names = Names::default();
        let first = names.address_of("a.test".into());
        assert_eq!((names.address_of("a.test".into()), names.name_of(first)), (first, Some("a.test")));
        let last = (1..CAPACITY).map(|n| names.address_of(format!("{n}.test"))).last().unwrap();
        assert_eq!(last, Ipv4Addr::new(198, 19, 255, 254));
        assert_eq!(names.address_of("b.test".into()), first);
        assert_eq!(names.name_of(first), Some("b.test"));
        assert_eq!(names.name_of(GUEST_ADDRESS), None);
    }
}
