//! Mends the file in which gVisor has saved its kernel's objects.
//!
//! An `epoll` registration that a program has deleted can stay linked from another, and is then saved too. A restore
//! makes every saved one ready, so the program gets an event with a pointer that it has freed. One that is marked
//! as ready already is left alone, so each deleted one gets that mark here.

use std::{collections::HashSet, io, ops::Range};

use bytes::Buf;

const MAGIC: usize = 8;
/// The HMAC that follows the metadata.
const SIGNATURE: usize = 32;
/// The size of the pieces that the objects are written in again. gVisor makes one of nearly each byte.
const PIECE: usize = 1 << 20;
const MAX_DEPTH: u32 = 100;

const REGISTRATION: &[u8] = b"pkg/sentry/vfs.epollInterest";
const REGISTRATION_KEY: &[u8] = b"pkg/sentry/vfs.epollInterestKey";
const IS_READY: &[u8] = b"ready";
const TRUE: [u8; 2] = [0, 1];

/// The tags of `pkg/state/wire`.
mod tag {
    pub(super) const BOOL: u64 = 0;
    pub(super) const FLOAT64: u64 = 4;
    pub(super) const NIL: u64 = 5;
    pub(super) const REFERENCE: u64 = 6;
    pub(super) const STRING: u64 = 7;
    pub(super) const SLICE: u64 = 8;
    pub(super) const ARRAY: u64 = 9;
    pub(super) const MAP: u64 = 10;
    pub(super) const STRUCT: u64 = 11;
    pub(super) const NO_FIELDS: u64 = 12;
    pub(super) const FIELDS: u64 = 13;
    pub(super) const INTERFACE: u64 = 14;
    pub(super) const COMPLEX64: u64 = 15;
    pub(super) const COMPLEX128: u64 = 16;
    pub(super) const TYPE: u64 = 17;
}

/// Returns the same state, with no deleted registration that a restore would revive.
pub(crate) fn mend(file: &[u8]) -> io::Result<Vec<u8>> {
    try_mend(file).ok_or_else(|| io::Error::other("gVisor's saved state makes no sense"))
}

fn try_mend(file: &[u8]) -> Option<Vec<u8>> {
    let metadata = usize::try_from(file.get(MAGIC..)?.try_get_u64().ok()?).ok()?;
    let (head, mut pieces) = file.split_at_checked(metadata.checked_add(MAGIC + 8 + SIGNATURE)?)?;
    let mut objects = Vec::with_capacity(pieces.len() / 4);
    while !pieces.is_empty() {
        let length = pieces.try_get_u32().ok()? as usize;
        objects.extend(pieces.split_off(..length)?);
    }

    let mut reader = Reader { bytes: &objects, at: 0 };
    let mut mended = Vec::with_capacity(objects.len());
    let mut copied = 0;
    while reader.at < objects.len() {
        for mark in reader.marks_of_deleted()? {
            mended.extend([&objects[copied..mark.start], &TRUE].concat());
            copied = mark.end;
        }
    }
    mended.extend(&objects[copied..]);

    let mut file = head.to_vec();
    for piece in mended.chunks(PIECE) {
        file.extend(u32::try_from(piece.len()).ok()?.to_be_bytes());
        file.extend(piece);
    }
    Some(file)
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    /// Reads one graph of objects. Returns the places of the marks, in order.
    fn marks_of_deleted(&mut self) -> Option<Vec<Range<usize>>> {
        let count = self.number()? & !(1 << 63);
        let mut registration = None;
        let mut key = None;
        for id in 1.. {
            if self.peek()? != tag::TYPE {
                break;
            }
            self.number()?;
            let name = self.string()?;
            let fields = (0..self.number()?).map(|_| self.string()).collect::<Option<Vec<_>>>()?;
            match name {
                REGISTRATION => {
                    registration = Some((id, fields.iter().position(|it| *it == IS_READY)?))
                }
                REGISTRATION_KEY => key = Some(id),
                _ => {}
            }
        }

        let mut marks = Vec::new();
        let mut registered = HashSet::new();
        for _ in 0..count {
            let [_, id] = self.numbers()?;
            let mut object = *self;
            self.skip_tagged(0)?;
            match (object.number()?, registration) {
                (tag::STRUCT, Some((wanted, field))) if object.number()? == wanted => {
                    marks.push((id, object.field(field)?));
                }
                (tag::MAP, Some(_)) => registered.extend(object.values_by(key?)?),
                _ => {}
            }
        }
        Some(
            marks
                .into_iter()
                .filter(|(id, _)| !registered.contains(id))
                .map(|(_, mark)| mark)
                .collect(),
        )
    }

    /// The place of a field of the struct whose type has just been read.
    fn field(mut self, index: usize) -> Option<Range<usize>> {
        self.numbers::<2>().filter(|[tag, _]| *tag == tag::FIELDS)?;
        (0..index).try_for_each(|_| self.skip_tagged(0))?;
        let start = self.at;
        self.skip_tagged(0).map(|()| start..self.at)
    }

    /// The objects that a map refers to, if its keys are structs of the type `key`.
    fn values_by(mut self, key: u64) -> Option<Vec<u64>> {
        let count = self.number()?;
        if count == 0 || self.number()? != tag::STRUCT || self.peek()? != key {
            return Some(Vec::new());
        }
        let value = |index| {
            self.skip(tag::STRUCT, 0)?;
            if index == 0 {
                self.number().filter(|tag| *tag == tag::REFERENCE)?;
            }
            let id = self.peek();
            self.skip(tag::REFERENCE, 0).and(id)
        };
        (0..count).map(value).collect()
    }

    fn skip_tagged(&mut self, depth: u32) -> Option<()> {
        let tag = self.number()?;
        self.skip(tag, depth)
    }

    fn skip(&mut self, tag: u64, depth: u32) -> Option<()> {
        let depth = Some(depth + 1).filter(|depth| *depth < MAX_DEPTH)?;
        match tag {
            tag::BOOL..=tag::FLOAT64 => self.number().map(drop),
            tag::COMPLEX64 | tag::COMPLEX128 => self.numbers::<2>().map(drop),
            tag::NIL | tag::NO_FIELDS => Some(()),
            tag::STRING => self.string().map(drop),
            tag::REFERENCE => self.skip_reference(),
            tag::SLICE => self.numbers::<2>().and_then(|_| self.skip_reference()),
            tag::ARRAY => self.skip_elements::<1>(depth),
            tag::MAP => self.skip_elements::<2>(depth),
            tag::STRUCT => self.number().and_then(|_| self.skip_tagged(depth)),
            tag::FIELDS => (0..self.number()?).try_for_each(|_| self.skip_tagged(depth)),
            tag::INTERFACE => self.skip_type().and_then(|()| self.skip_tagged(depth)),
            _ => None,
        }
    }

    /// Each element has `N` objects. Only those of the first have a tag.
    fn skip_elements<const N: usize>(&mut self, depth: u32) -> Option<()> {
        let mut tags = [0; N];
        for index in 0..self.number()? {
            let start = self.at;
            for tag in &mut tags {
                *tag = if index == 0 { self.number()? } else { *tag };
                self.skip(*tag, depth)?;
            }
            if self.at == start {
                break;
            }
        }
        Some(())
    }

    /// An object's number, and a path into it, of indexes and of names, whose lengths are odd.
    fn skip_reference(&mut self) -> Option<()> {
        let [_, steps] = self.numbers()?;
        for _ in 0..steps {
            let step = self.number()?;
            self.take(if step % 2 == 1 { step.div_ceil(2) } else { 0 })?;
        }
        if steps > 0 { self.skip_type() } else { Some(()) }
    }

    /// A named type, a pointer, an array, a slice, a map, or none.
    fn skip_type(&mut self) -> Option<()> {
        let mut left = 1_usize;
        while left > 0 {
            match self.number()? {
                0 => self.number().map(|_| left -= 1)?,
                1 | 3 => {}
                2 => self.number().map(drop)?,
                4 => left += 1,
                5 => left -= 1,
                _ => return None,
            }
        }
        Some(())
    }

    fn number(&mut self) -> Option<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.bytes.get(self.at)?;
            self.at += 1;
            number |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    fn numbers<const N: usize>(&mut self) -> Option<[u64; N]> {
        let mut numbers = [0; N];
        numbers.iter_mut().try_for_each(|it| self.number().map(|number| *it = number))?;
        Some(numbers)
    }

    fn peek(&self) -> Option<u64> {
        { *self }.number()
    }

    fn string(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?;
        self.take(length)
    }

    fn take(&mut self, length: u64) -> Option<&'a [u8]> {
        let taken = self.bytes[self.at..].get(..usize::try_from(length).ok()?)?;
        self.at += taken.len();
        Some(taken)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]
        #[test]
        fn a_state_with_no_registration_is_refused_or_kept(object in vec(prop_oneof![0..18_u8, any::<u8>()], 0..12)) {
            let objects = [&[1, 2, 1][..], &object].concat();
            let file = [&[0; 48][..], &u32::try_from(objects.len())?.to_be_bytes(), &objects].concat();
            prop_assert!(super::mend(&file).ok().is_none_or(|mended| mended == file));
        }
    }
}
