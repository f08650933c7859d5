//! Which addresses are on the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The address that a packet for `address` would reach, through any translation to IPv4.
pub(crate) fn real(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            let [.., a, b, c, d] = v6.octets();
            [a, b, c, d].into()
        }
        address => address,
    }
}

pub(crate) fn is_public(address: IpAddr) -> bool {
    match real(address) {
        IpAddr::V4(v4) => is_public_v4(v4),
        IpAddr::V6(v6) => is_public_v6(v6),
    }
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    !matches!(
        address.octets(),
        [0 | 10 | 127 | 224.., ..]
            | [100, 64..128, ..]
            | [169, 254, ..]
            | [172, 16..32, ..]
            | [192, 0, 0, _]
            | [192, 168, ..]
            | [198, 18 | 19, ..]
            // Azure's service for its own machines.
            | [168, 63, 129, 16]
    )
}

/// Teredo and 6to4 carry an IPv4 address, which may be any.
fn is_public_v6(address: Ipv6Addr) -> bool {
    let [first, second, ..] = address.segments();
    first >> 13 == 1 && first != 0x2002 && (first, second) != (0x2001, 0)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_public_internet_is_public() {
        let public = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 \
            172.32.0.0 192.0.2.1 223.255.255.255 2001:db8::1 ::ffff:192.0.2.1 64:ff9b::c000:201";
        let other = "0.0.0.0 0.1.2.3 10.0.0.1 100.100.100.200 127.0.0.1 127.255.0.1 169.254.169.254 \
            168.63.129.16 172.16.0.1 172.31.255.255 192.0.0.192 192.168.0.1 198.19.0.1 224.0.0.1 \
            255.255.255.255 :: ::1 ::10.0.0.1 ::ffff:127.0.0.1 64:ff9b::a9fe:a9fe 64:ff9b:1::1 \
            fd00:ec2::254 fe80::1 fec0::1 ff02::1 2002:7f00:1:: 2001::1";
        for (addresses, expected) in [(public, true), (other, false)] {
            for address in addresses.split(' ') {
                assert_eq!(super::is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
