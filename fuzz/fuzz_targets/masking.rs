//! A response in pieces. Each secret in it is covered, wherever it is cut, and nothing else changes.
#![no_main]
#![allow(clippy::unwrap_used)]

use arbitrary::Arbitrary;
use bytes::Bytes;
use space_core::Secret;
use space_net::{Mask, Masker};

#[derive(Arbitrary, Debug)]
enum Piece<'a> {
    Text(&'a [u8]),
    /// A part of a secret.
    Echo {
        secret: u8,
        skip: u8,
        take: u8,
    },
}

libfuzzer_sys::fuzz_target!(|input: (Vec<&[u8]>, Vec<Piece<'_>>, Vec<u8>)| {
    let (mut secrets, pieces, cuts) = input;
    secrets.retain(|secret| !secret.is_empty());
    secrets.truncate(4);
    let bytes = |piece: &Piece<'_>| match *piece {
        Piece::Text(text) => text.to_vec(),
        Piece::Echo { secret, skip, take } => {
            let secret = secrets.get(usize::from(secret % 4)).copied().unwrap_or_default();
            secret.iter().copied().skip(usize::from(skip % 8)).take(take.into()).collect()
        }
    };
    let text = Bytes::from_iter(pieces.iter().flat_map(bytes));
    let masks = secrets.iter().map(|secret| Mask::new(&Secret::new(*secret)).into());
    let mut masker = Masker::new(masks.collect());
    let whole = masker.whole(&text);

    let mut rest = text.clone();
    let mut masked = Vec::new();
    for cut in cuts {
        masked.extend(masker.push(rest.split_to(usize::from(cut % 32).min(rest.len())), false));
    }
    masked.extend(masker.push(rest, true));
    assert!(masked == whole && masked.len() == text.len());
    assert!(masked.iter().zip(&text).all(|(now, then)| now == then || *now == b'*'));
    for secret in secrets {
        let windows = text.windows(secret.len()).zip(masked.windows(secret.len()));
        assert!(
            windows.filter(|it| it.0 == secret).all(|it| it.1.iter().all(|byte| *byte == b'*'))
        );
    }
});
