//! The guest's resolver. An answer repeats its question, and an address leads back to the name.
#![no_main]
#![allow(clippy::unwrap_used)]

use std::net::Ipv4Addr;

#[path = "../resolver.rs"]
mod dns;

const RESOLVER: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

libfuzzer_sys::fuzz_target!(|queries: Vec<&[u8]>| {
    let mut names = dns::Names::default();
    for query in queries {
        let Some(answer) = names.answer(query) else { continue };
        let (asked, record) = answer.split_at(answer.len() - 16 * usize::from(answer[7]));
        assert!(asked[..2] == query[..2] && query[12..].starts_with(&asked[12..]));
        assert_eq!(names.answer(query).as_ref(), Some(&answer));
        let address = record.last_chunk().map(|octets: &[u8; 4]| Ipv4Addr::from(*octets));
        if let Some(address) = address.filter(|address| !address.is_loopback()) {
            let mut written = Vec::new();
            for label in names.host(address).unwrap().split('.') {
                written.extend([label.len().try_into().unwrap()].into_iter().chain(label.bytes()));
            }
            assert!(asked[12..asked.len() - 5].eq_ignore_ascii_case(&written));
        }
    }
});
