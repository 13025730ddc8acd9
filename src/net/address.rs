//! Classifies an IP address as public, private or local.

use crate::Host;
use ipnet::IpNet;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;

/// In rising order of what the user must have said for the guest to get there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Reach {
    Public,
    Private,
    /// The host, its link, and cloud metadata services.
    Local,
}

const LOCAL: &str = "0.0.0.0/8 127.0.0.0/8 169.254.0.0/16 224.0.0.0/3 100.100.100.200/32 168.63.129.16/32 \
                     192.0.0.192/32 ::/96 fe80::/10 ff00::/8 fd00:ec2::/32";
const PRIVATE: &str = "10.0.0.0/8 100.64.0.0/10 172.16.0.0/12 192.0.0.0/24 192.168.0.0/16 198.18.0.0/15 \
                       fc00::/7 fec0::/10 64:ff9b:1::/48 2001::/32";

static RANGES: LazyLock<Vec<(IpNet, Reach)>> = LazyLock::new(|| {
    let ranges =
        |list: &'static str, reach| list.split_whitespace().flat_map(str::parse).map(move |range| (range, reach));
    ranges(LOCAL, Reach::Local).chain(ranges(PRIVATE, Reach::Private)).collect()
});

impl Reach {
    pub fn of(address: IpAddr) -> Self {
        Self::of_network(unwrapped(address).into())
    }

    /// A range counts as local or private only if all of it is, so `0.0.0.0/0` opens neither.
    pub fn of_network(network: IpNet) -> Self {
        RANGES.iter().find(|(range, _)| range.contains(&network)).map_or(Self::Public, |(_, reach)| *reach)
    }
}

/// Whether a cloud hands out its machine's keys there.
pub fn is_metadata(host: &Host) -> bool {
    const ADDRESSES: &str =
        "169.254.169.254 169.254.170.2 169.254.170.23 100.100.100.200 168.63.129.16 192.0.0.192 fd00:ec2::254";
    const NAMES: &str = "metadata metadata.google.internal metadata.goog instance-data instance-data.ec2.internal";
    match host {
        Host::Address(address) => ADDRESSES.split(' ').any(|known| known.parse() == Ok(unwrapped(*address))),
        Host::Name(name) => NAMES.split(' ').any(|known| known == name.as_str()),
    }
}

/// The IPv4 address that a mapped, NAT64 or 6to4 address leads to.
pub fn unwrapped(address: IpAddr) -> IpAddr {
    let IpAddr::V6(wide) = address else { return address };
    match wide.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into()
        }
        _ => address,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_makes_a_near_address_public() {
        assert_eq!(RANGES.len(), LOCAL.split_whitespace().chain(PRIVATE.split_whitespace()).count());
        for (reach, addresses) in [
            (Reach::Local, "127.0.0.1 0.0.0.0 169.254.169.254 ::1 :: fe80::1 ::ffff:127.0.0.1 64:ff9b::a9fe:a9fe"),
            (Reach::Local, "255.255.255.255 fd00:ec2::254 100.100.100.200 2002:7f00:1::"),
            (Reach::Private, "10.0.0.1 172.31.0.1 192.168.1.1 100.64.0.1 fd12::1 ::ffff:10.0.0.1 64:ff9b::a00:1"),
            (Reach::Public, "192.0.2.1 172.32.0.1 2001:db8::1 64:ff9b::c000:201"),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(Reach::of(address.parse().unwrap()), reach, "{address}");
            }
        }
    }
}
