//! Answers every name with a made-up address, and remembers which. No query leaves the machine.

use std::{collections::HashMap, net::Ipv4Addr};

use super::RESOLVER;

/// How many names are remembered. Past that, the addresses of the oldest are used again.
const MAX_NAMES: u32 = 16_384;
const FIRST: u32 = RESOLVER.to_bits() + 1;
const HEADER: usize = 12;
const NO_SUCH_NAME: u8 = 3;
/// The type A, in the class IN.
const ADDRESS: [u8; 4] = [0, 1, 0, 1];

#[derive(Default)]
pub(super) struct Names {
    addresses: HashMap<String, Ipv4Addr>,
    names: HashMap<Ipv4Addr, String>,
    next: u32,
}

/// The name of a query that has one question, and where that question ends.
fn question(query: &[u8]) -> Option<(Vec<&[u8]>, usize)> {
    let header =
        query.get(..HEADER).filter(|header| header[2] & 0xf8 == 0 && header[4..6] == [0, 1])?;
    let mut labels = Vec::new();
    let mut at = header.len();
    loop {
        match usize::from(*query.get(at)?) {
            0 => return Some((labels, at + 5)).filter(|(_, end)| *end <= query.len()),
            length @ ..64 => labels.push(query.get(at + 1..=at + length)?),
            _ => return None,
        }
        at += 1 + usize::from(query[at]);
    }
}

impl Names {
    fn address(&mut self, name: String) -> Ipv4Addr {
        if let Some(known) = self.addresses.get(&name) {
            return *known;
        }
        let address = Ipv4Addr::from_bits(FIRST + self.next);
        self.next = (self.next + 1) % MAX_NAMES;
        if let Some(oldest) = self.names.insert(address, name.clone()) {
            self.addresses.remove(&oldest);
        }
        self.addresses.insert(name, address);
        address
    }

    /// What the host is told of a connection to `address`.
    pub(super) fn host(&self, address: Ipv4Addr) -> Option<String> {
        match address.octets() {
            [198, 18 | 19, ..] => self.names.get(&address).cloned(),
            [127, ..] => None,
            _ => Some(address.to_string()),
        }
    }

    /// A name has no record but its address.
    pub(super) fn answer(&mut self, query: &[u8]) -> Option<Vec<u8>> {
        let (labels, end) = question(query)?;
        let is_legal = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
        let name = String::from_utf8_lossy(&labels.join(&b'.')).to_ascii_lowercase();
        let top = name.rsplit('.').next().unwrap_or_default();
        let exists = labels.iter().copied().flatten().all(is_legal)
            && name.len() <= 253
            && !["", "arpa", "invalid"].contains(&top);
        let has_record = exists && query[end - 4..end] == ADDRESS;

        let mut answer = query[..end].to_vec();
        let status = if exists { 0 } else { NO_SUCH_NAME };
        answer[2..HEADER].copy_from_slice(&[
            0x84 | query[2] & 1,
            0x80 | status,
            0,
            1,
            0,
            has_record.into(),
            0,
            0,
            0,
            0,
        ]);
        if has_record {
            let address = if top == "localhost" { Ipv4Addr::LOCALHOST } else { self.address(name) };
            // A pointer to the name, the type, a minute to live, and the length.
            answer.extend(
                [&[0xc0, 12][..], &ADDRESS, &[0, 0, 0, 60, 0, 4], &address.octets()].concat(),
            );
        }
        Some(answer)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn ask(names: &mut Names, name: &str, kind: u8) -> (u8, Option<Ipv4Addr>) {
        let mut query = vec![7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in name.split('.') {
            query.extend([label.len().try_into().unwrap()].into_iter().chain(label.bytes()));
        }
        query.extend([0, 0, kind, 0, 1]);
        let answer = names.answer(&query).unwrap();
        assert!(
            answer.starts_with(&[7, 7, 0x85]) && answer[HEADER..].starts_with(&query[HEADER..])
        );
        (answer[3] & 15, (answer[7] == 1).then(|| (*answer.last_chunk::<4>().unwrap()).into()))
    }

    #[test]
    fn a_name_keeps_its_address_until_too_many_others_came() {
        let names = &mut Names::default();
        let first = ask(names, "A.test", 1).1.unwrap();
        assert_eq!(
            (ask(names, "a.TEST", 1), names.host(first)),
            ((0, Some(first)), Some("a.test".into()))
        );
        assert_eq!(ask(names, "a.test", 28), (0, None));
        assert_eq!(ask(names, "app.localhost", 1), (0, Some(Ipv4Addr::LOCALHOST)));
        for name in ["a b.test", "x.invalid", "1.0.0.10.in-addr.arpa"] {
            assert_eq!(ask(names, name, 1), (NO_SUCH_NAME, None));
        }
        assert_eq!(
            (names.host(RESOLVER), names.host([192, 0, 2, 1].into())),
            (None, Some("192.0.2.1".into()))
        );
        (1..=MAX_NAMES).for_each(|n| _ = ask(names, &format!("n{n}"), 1));
        assert_eq!(names.host(first), Some(format!("n{MAX_NAMES}")));
        assert_eq!(names.addresses.len(), MAX_NAMES as usize);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]
        #[test]
        fn an_answer_to_anything_is_short(rest in vec(prop_oneof![0..4u8, any::<u8>()], 0..40)) {
            let query = [&[0, 0, 0, 0, 0, 1][..], &rest].concat();
            prop_assert!(Names::default().answer(&query).is_none_or(|answer| answer.len() <= query.len() + 16));
        }
    }
}
