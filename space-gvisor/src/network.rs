//! The guest's network: a loopback interface alone, with a rule that hands each other TCP connection to the
//! daemon. The sentry has no device and no socket by which a packet could leave.
//!
//! A checkpoint has none of this, so each sentry gets it before its guest runs.

use serde_json::{Value, json};
use space_vmm::kit::prepared::{OUTBOUND_PORT, RESOLVER};

/// The argument of `Network.CreateLinksAndRoutes`, which also takes a file with the [table](nat_table).
pub(crate) fn links() -> Value {
    let address = |address: &str, prefix: u8| json!({"Address": address, "PrefixLen": prefix});
    // A mask is in Base64.
    let route = |address: &str, mask: &str| json!({"Destination": {"IP": address, "Mask": mask}});
    json!({
        "LoopbackLinks": [{
            "Name": "lo",
            "Addresses": [
                address("127.0.0.1", 8),
                address(&RESOLVER.to_string(), 32),
                address("::1", 128),
            ],
            "Routes": [route("0.0.0.0", "AAAAAA=="), route("::1", "/////////////////////w==")],
        }],
        "NATBlob": true,
    })
}

/// The size of Linux's `ipt_entry`, which its target follows.
const ENTRY: u16 = 112;

/// A rule whose `ipt_ip` begins with `filter`.
fn rule(filter: &[u8], target: &str, data: &[u8]) -> Vec<u8> {
    let target_size = u16::try_from(32 + data.len()).unwrap_or(0);
    let mut rule = filter.to_vec();
    rule.resize(88, 0);
    rule.extend([ENTRY, ENTRY + target_size].map(u16::to_ne_bytes).as_flattened());
    rule.resize(ENTRY.into(), 0);
    rule.extend(target_size.to_ne_bytes().into_iter().chain(target.bytes()));
    rule.resize(usize::from(ENTRY) + 32, 0);
    [rule, data.to_vec()].concat()
}

/// The `ipt_replace` for these rules in the chain `OUTPUT`. Nothing listens for UDP on that port, so it is refused.
///
/// ```text
/// -p udp -d RESOLVER -j ACCEPT
/// -p udp ! -d 127.0.0.0/8 -j REDIRECT --to-ports OUTBOUND_PORT
/// -p tcp ! -d 127.0.0.0/8 -j REDIRECT --to-ports OUTBOUND_PORT
/// ```
pub(crate) fn nat_table() -> Vec<u8> {
    const ACCEPT: i64 = (-2_i32).cast_unsigned() as i64;
    const TCP: u8 = 6;
    const UDP: u8 = 17;
    const NOT_DESTINATION: u8 = 0x10;
    const PORT_IS_GIVEN: u32 = 2;
    let filter = |protocol: u8, address: [u8; 4], mask: [u8; 4], inversions: u8| {
        [&[0; 4][..], &address, &[0; 4], &mask, &[0; 64], &[protocol, 0, 0, inversions]].concat()
    };
    let accept = rule(&[], "", &ACCEPT.to_le_bytes());
    let resolve = rule(&filter(UDP, RESOLVER.octets(), [255; 4], 0), "", &ACCEPT.to_le_bytes());
    let range = [1, PORT_IS_GIVEN, 0, 0].map(u32::to_ne_bytes);
    let ports = [OUTBOUND_PORT, OUTBOUND_PORT, 0, 0].map(u16::to_be_bytes);
    let [udp, tcp] = [UDP, TCP].map(|protocol| {
        let outside = filter(protocol, [127, 0, 0, 0], [255, 0, 0, 0], NOT_DESTINATION);
        rule(&outside, "REDIRECT", &[range.as_flattened(), ports.as_flattened()].concat())
    });
    let end = rule(&[], "ERROR", &[&b"ERROR"[..], &[0; 27]].concat());

    // The chains before routing, for input, for output and after routing each end in their policy.
    let rules = [&accept, &accept, &resolve, &udp, &tcp, &accept, &accept, &end].map(Vec::as_slice);
    let at = |index: usize| u32::try_from(rules[..index].concat().len()).unwrap_or(0);
    let counts = [0b11011, 8, at(8)];
    let starts = [at(0), at(1), 0, at(2), at(6)];
    let policies = [at(0), at(1), 0, at(5), at(6)];
    let mut table = b"nat".to_vec();
    table.resize(32, 0);
    table.extend(counts.into_iter().chain(starts).chain(policies).flat_map(u32::to_ne_bytes));
    table.resize(96, 0);
    [table, rules.concat()].concat()
}
