//! The handshake. Its layout is the same in both directions and in every version.

use bytes::{Buf, BufMut, BytesMut};

const MAGIC: &[u8; 8] = b"SPACE\r\n\x1a";
const LENGTH: usize = 60;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Greeting {
    pub(super) version: u32,
    pub(super) capabilities: u64,
    /// Chosen by the host and echoed by the guest, so that a stale answer is not taken for this one.
    pub(super) nonce: u64,
    /// From the host, the session that it wants. From the guest, the same if it is resuming, or 0.
    pub(super) session: u64,
    /// The bytes of frames that the sender has received in this session.
    pub(super) received: u64,
    /// From the guest, the tag that ends every frame. From the host, 0.
    pub(super) tag: u64,
}

impl Greeting {
    pub(super) fn encode(&self) -> BytesMut {
        // The zeros spoil the tag of a frame that lacks only its last bytes, which would otherwise
        // swallow the start of the magic now and then.
        let mut out = BytesMut::zeroed(8);
        out.put_slice(MAGIC);
        out.put_u32_le(self.version);
        // The nonce stands at both ends, to expose a greeting that was cut short.
        for field in [self.nonce, self.capabilities, self.session, self.received, self.tag] {
            out.put_u64_le(field);
        }
        out.put_u64_le(self.nonce);
        out
    }

    /// Discards input up to the end of the first greeting, or all that cannot be part of one.
    pub(super) fn find(input: &mut BytesMut) -> Option<Self> {
        loop {
            let start = input.windows(MAGIC.len()).position(|window| window == MAGIC);
            input.advance(start.unwrap_or(input.len().saturating_sub(MAGIC.len() - 1)));
            let mut fields = input.get(MAGIC.len()..LENGTH)?;
            let greeting = Self {
                version: fields.get_u32_le(),
                nonce: fields.get_u64_le(),
                capabilities: fields.get_u64_le(),
                session: fields.get_u64_le(),
                received: fields.get_u64_le(),
                tag: fields.get_u64_le(),
            };
            if greeting.nonce != 0 && fields.get_u64_le() == greeting.nonce {
                input.advance(LENGTH);
                return Some(greeting);
            }
            input.advance(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GREETING: Greeting =
        Greeting { version: 1, capabilities: 2, nonce: u64::MAX, session: 4, received: 5, tag: 6 };

    #[test]
    fn the_layout_is_frozen() {
        assert_eq!(
            hex::encode(GREETING.encode()),
            "000000000000000053504143450d0a1a01000000ffffffffffffffff0200000000000000\
             040000000000000005000000000000000600000000000000ffffffffffffffff"
        );
    }

    #[test]
    fn is_found_after_any_part_of_another() {
        let stale = Greeting { nonce: u64::MAX - 1, ..GREETING }.encode();
        for cut in 0..stale.len() {
            let mut input = BytesMut::from(&[&stale[..cut], &GREETING.encode()].concat()[..]);
            assert_eq!(Greeting::find(&mut input), Some(GREETING), "cut at {cut}");
            assert!(input.is_empty());
        }
    }
}
