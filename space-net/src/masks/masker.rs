//! Writes stars over a secret that a server echoes. The length stays, so ranges and framing hold.

use std::{fmt, ops::Range, sync::Arc};

use bytes::{Bytes, BytesMut};
use hyper::{HeaderMap, body::Frame, header::HeaderValue};
use memchr::memmem;
use space_core::Secret;
use tokio::sync::watch;
use zeroize::Zeroizing;

use super::{GateMasks, encodings, long_words::LongWords, wrapping};
use crate::{
    SentSecrets,
    fingerprint::{Fingerprint, is_in_token},
};

/// The forms of one secret: first itself, and then its encodings.
pub struct Mask(Forms);

enum Forms {
    Known(Vec<Zeroizing<Vec<u8>>>),
    /// The value was sent by an earlier process, or by another.
    Unknown(Fingerprint),
}

impl Mask {
    /// Of a secret that is not empty.
    pub fn new(secret: &Secret) -> Self {
        Self(Forms::Known(encodings::of(secret.expose())))
    }

    pub(crate) fn of(fingerprint: &Fingerprint) -> Self {
        Self(Forms::Unknown(fingerprint.clone()))
    }

    pub(crate) fn fingerprint(&self) -> Fingerprint {
        match &self.0 {
            Forms::Known(forms) => Fingerprint::new(forms.iter().map(|form| &form[..])),
            Forms::Unknown(fingerprint) => fingerprint.clone(),
        }
    }

    pub(crate) fn is_of(&self, secret: &Secret) -> bool {
        match &self.0 {
            Forms::Known(forms) => *forms[0] == secret.expose(),
            Forms::Unknown(fingerprint) => fingerprint.is_of(secret.expose()),
        }
    }

    fn longest(&self) -> usize {
        match &self.0 {
            Forms::Known(forms) => forms.iter().map(|form| form.len()).max().unwrap_or(0),
            Forms::Unknown(fingerprint) => fingerprint.longest(),
        }
    }

    /// The length of its shortest form, if it is a token of which only the fingerprint is known.
    fn shortest_if_slow_token(&self) -> Option<usize> {
        match &self.0 {
            Forms::Unknown(fingerprint) if fingerprint.is_token => Some(fingerprint.shortest()),
            _ => None,
        }
    }

    fn may_have(&self, byte: u8) -> bool {
        match &self.0 {
            Forms::Known(forms) => forms.iter().any(|form| form.contains(&byte)),
            Forms::Unknown(fingerprint) if fingerprint.is_token => is_in_token(byte),
            Forms::Unknown(_) => !byte.is_ascii_control(),
        }
    }

    /// Adds the start and the end of each place at which `data` has one of its forms.
    fn find(&self, data: &[u8], spans: &mut Vec<(usize, usize)>) {
        let forms = match &self.0 {
            Forms::Known(forms) => forms,
            Forms::Unknown(fingerprint) => return fingerprint.find(data, spans),
        };
        for form in forms {
            let finder = memmem::Finder::new(&form[..]);
            let mut from = 0;
            while let Some(at) = finder.find(&data[from..]) {
                spans.push((from + at, from + at + form.len()));
                from += at + 1;
            }
        }
    }
}

impl fmt::Debug for Mask {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Mask(..)")
    }
}

/// Masks a stream. It buffers only the trailing word, so complete lines and events are not delayed.
/// Buffering only prefixes of a secret would let a guest guess the secret one byte at a time.
#[derive(Clone)]
pub struct Masker {
    masks: Vec<Arc<Mask>>,
    /// Watches on the sent secrets, and the host to filter by, to pick up secrets sent during the stream.
    source: Option<([watch::Receiver<SentSecrets>; 2], String)>,
    /// The fingerprints already taken from `source`. None is ever removed.
    seen: Vec<Fingerprint>,
    held: Bytes,
    /// The parts of `held` that belong to secrets which have been found.
    covered: Vec<(usize, usize)>,
}

impl fmt::Debug for Masker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Masker(..)")
    }
}

impl Masker {
    /// At the start of a stream.
    pub fn new(masks: Vec<Arc<Mask>>) -> Self {
        Self { masks, source: None, seen: Vec::new(), held: Bytes::new(), covered: Vec::new() }
    }

    /// A masker for every secret sent to `host`, including those that are sent later.
    pub(crate) fn following(masks: &GateMasks, host: &str) -> Self {
        let mut sent = masks.subscribe();
        sent.iter_mut().for_each(watch::Receiver::mark_changed);
        let mut masker = Self { source: Some((sent, host.into())), ..Self::new(Vec::new()) };
        masker.catch_up();
        masker
    }

    fn catch_up(&mut self) {
        let Some((sources, host)) = &mut self.source else { return };
        for sent in sources {
            let sent = sent.borrow_and_update();
            if sent.has_changed() {
                self.masks.extend(sent.new_masks(host, &mut self.seen));
            }
        }
    }

    /// With `is_last`, nothing is held back.
    pub fn push(&mut self, data: Bytes, is_last: bool) -> Bytes {
        self.catch_up();
        let data: Bytes =
            if self.held.is_empty() { data } else { [&self.held[..], &data].concat().into() };
        let find = |data: &[u8]| self.find(data);
        let mut spans = find(&data);
        let breaks = wrapping::breaks(&data);
        if !breaks.is_empty() {
            spans.extend(wrapping::find_across(&data, &breaks, find));
        }
        let cut = if is_last { data.len() } else { self.start_of_last_word(&data, &breaks) };
        spans.append(&mut self.covered);
        self.held = Bytes::copy_from_slice(&data[cut..]);
        let later = spans.iter().filter(|(_, end)| *end > cut);
        self.covered.extend(later.map(|(start, end)| (start.saturating_sub(cut), end - cut)));
        self.covered.sort_unstable();
        self.covered.dedup();
        if spans.is_empty() {
            return data.slice(..cut);
        }
        let mut masked = BytesMut::from(&data[..cut]);
        spans.into_iter().for_each(|(start, end)| masked[start.min(cut)..end.min(cut)].fill(b'*'));
        masked.freeze()
    }

    /// The start and the end of each secret in `data`.
    ///
    /// A namespace may have sent a host many values, and a search by fingerprint is slow. So tokens are
    /// looked for only in the words that are long enough to have one, which most data has few of.
    fn find(&self, data: &[u8]) -> Vec<(usize, usize)> {
        let slow = self.masks.iter().filter_map(|mask| mask.shortest_if_slow_token());
        let words = slow.min().map(|shortest| LongWords::of(data, shortest));
        let mut spans = Vec::new();
        for mask in &self.masks {
            match words.as_ref().filter(|_| mask.shortest_if_slow_token().is_some()) {
                Some(words) => spans.extend(words.search(|text, found| mask.find(text, found))),
                None => mask.find(data, &mut spans),
            }
        }
        spans
    }

    /// Wrapped Base64 is one word. No more of it is held than a secret needs, with its breaks and the
    /// line before.
    fn start_of_last_word(&self, data: &[u8], breaks: &[Range<usize>]) -> usize {
        let is_in_word = |at: &usize| {
            let next_break = breaks.get(breaks.partition_point(|it| it.end <= *at));
            data[*at].is_ascii_alphanumeric()
                || b"-_./+=".contains(&data[*at])
                || self.masks.iter().any(|mask| mask.may_have(data[*at]))
                || next_break.is_some_and(|it| it.contains(at))
        };
        let longest = self.masks.iter().map(|mask| mask.longest()).max();
        let most = longest.map_or(0, |it| it + it / 8 + 2 * wrapping::LINE);
        data.len() - (0..data.len()).rev().take(most).take_while(is_in_word).count()
    }

    /// Masks text that is no part of the stream.
    pub fn whole(&mut self, data: &[u8]) -> Bytes {
        self.catch_up();
        Self::new(self.masks.clone()).push(Bytes::copy_from_slice(data), true)
    }

    pub(crate) fn headers(&mut self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            *value = HeaderValue::from_maybe_shared(self.whole(value.as_bytes()))
                .unwrap_or(HeaderValue::from_static("*"));
        }
    }

    /// `None` is the end of the body.
    pub(crate) fn frames(
        &mut self,
        frame: Option<Frame<Bytes>>,
        grpc: &mut Option<Messages>,
    ) -> impl Iterator<Item = Frame<Bytes>> + use<> {
        let (data, mut trailers) = match frame.map(Frame::into_data) {
            Some(Ok(data)) => {
                let is_last = grpc.as_mut().is_some_and(|messages| messages.end_with(&data));
                (self.push(data, is_last), None)
            }
            other => (self.push(Bytes::new(), true), other.and_then(Result::err)),
        };
        trailers
            .iter_mut()
            .filter_map(Frame::trailers_mut)
            .for_each(|trailers| self.headers(trailers));
        Some(data).filter(|data| !data.is_empty()).map(Frame::data).into_iter().chain(trailers)
    }
}

/// Tracks gRPC message boundaries, so that the end of a complete message is never left buffered.
#[derive(Default)]
pub(crate) struct Messages {
    head: Vec<u8>,
    left: usize,
}

impl Messages {
    /// Whether `data` ends where a message does.
    fn end_with(&mut self, mut data: &[u8]) -> bool {
        while let Some((byte, rest)) = data.split_first() {
            if self.left > 0 {
                let count = self.left.min(data.len());
                (self.left, data) = (self.left - count, &data[count..]);
                continue;
            }
            self.head.push(*byte);
            data = rest;
            if let [_, a, b, c, d] = self.head[..] {
                (self.left, self.head) = (u32::from_be_bytes([a, b, c, d]) as usize, Vec::new());
            }
        }
        self.left == 0 && self.head.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn masker(secrets: &[String]) -> Masker {
        Masker::new(
            secrets.iter().map(|secret| Mask::new(&secret.as_str().into()).into()).collect(),
        )
    }

    /// The same, as a later process has it.
    fn from_fingerprints(masker: &Masker) -> Masker {
        Masker::new(masker.masks.iter().map(|it| Mask::of(&it.fingerprint()).into()).collect())
    }

    #[test]
    fn the_usual_encodings_are_masked_and_an_event_is_not_held() {
        let secret = "sk/to\"ken+1234";
        let mut masker = masker(&[secret.into()]);
        let mut later = from_fingerprints(&masker);
        assert_eq!(later.push("data: task\n\n".into(), false), "data: task\n\n");
        let text =
            format!("sk%2Fto%22ken%2B1234 {}", BASE64_STANDARD.encode(format!("a:{secret}")));
        assert_eq!(later.whole(text.as_bytes()), masker.whole(text.as_bytes()));
        for form in [secret, "sk%2Fto%22ken%2B1234", r#"sk/to\"ken+1234"#, r#"sk\/to\"ken+1234"#] {
            assert_eq!(
                masker.whole(format!("<{form}>").as_bytes()),
                format!("<{}>", "*".repeat(form.len()))
            );
        }
        for user in ["a:", "ab:", "abc:"] {
            let masked = masker.whole(BASE64_STANDARD.encode(format!("{user}{secret}")).as_bytes());
            assert!(masked.iter().filter(|byte| **byte == b'*').count() >= 17, "{masked:?}");
        }
        assert_eq!(masker.push("data: task\n\n".into(), false), "data: task\n\n");
        assert_eq!(
            [masker.push("a sk".into(), false), masker.push(" zz".into(), false)],
            ["a ", "sk "]
        );
    }

    #[test]
    fn each_library_s_escapes_are_masked() {
        let known = masker(&["key/one+two=&".into()]);
        for mut masker in [from_fingerprints(&known), known] {
            for (library, form) in [
                ("Python's quote", "key/one%2Btwo%3D%26"),
                ("Go's PathEscape", "key%2Fone+two=&"),
                (".NET's UrlEncode", "key%2fone%2btwo%3d%26"),
                ("Go's JSON", r"key/one+two=\u0026"),
                ("Gson", r"key/one+two\u003d\u0026"),
                (".NET's JSON", r"key/one\u002Btwo=\u0026"),
                ("HTML", "key/one+two=&amp;"),
            ] {
                assert_eq!(masker.whole(form.as_bytes()), "*".repeat(form.len()), "{library}");
            }
        }
    }

    #[test]
    fn wrapped_base64_is_masked_wherever_it_is_cut() {
        let secret = "sk-live-0123456789abcdefghijklmn";
        let stars = |text: &[u8]| text.iter().filter(|byte| **byte == b'*').count();
        for (width, end) in [(76, "\r\n"), (64, "\n"), (60, r"\n")] {
            for before in 0..60 {
                let plain =
                    BASE64_STANDARD.encode(format!("{}{secret} and more", "x".repeat(before)));
                let lines = Vec::from_iter(plain.as_bytes().chunks(width));
                let text = lines.join(end.as_bytes());
                let mut masker = masker(&[secret.into()]);
                let whole = masker.whole(&text);
                assert!(stars(&whole) >= 40 && whole.len() == text.len(), "{whole:?}");
                let bytes = text.iter().flat_map(|byte| masker.push(vec![*byte].into(), false));
                let pieces = [Vec::from_iter(bytes), masker.push(Bytes::new(), true).into()];
                assert_eq!(pieces.concat(), whole);
            }
        }
    }

    #[tokio::test]
    async fn a_stream_masks_what_is_sent_to_its_host_while_it_lasts() {
        let masks = GateMasks::default();
        let mut stream = Masker::following(&masks, "a.test");
        assert_eq!(stream.push("one two\n".into(), false), "one two\n");
        for (host, value) in [("a.test", "one"), ("b.test", "two")] {
            masks.note(&(host.into(), 443), &[("NAME".into(), value.into())]).await.unwrap();
        }
        assert_eq!(stream.push("one two\n".into(), false), "*** two\n");
    }

    #[test]
    fn a_message_of_grpc_is_not_held_back() {
        let mut masker = masker(&["secret".into()]);
        let grpc = &mut Some(Messages::default());
        let mut push = |data: &'static [u8]| -> Vec<u8> {
            masker
                .frames(Some(Frame::data(data.into())), grpc)
                .flat_map(|frame| frame.into_data().unwrap())
                .collect()
        };
        assert_eq!(
            [push(b"\0\0\0\0\x07sec"), push(b"rets"), push(b"\0\0\0\0\x01s")],
            [&b"\0\0\0\0\x07"[..], b"******s", b"\0\0\0\0\x01s"]
        );
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, failure_persistence: None, ..Default::default() })]
            #[test]
            fn the_cuts_between_chunks_make_no_difference(secrets in vec("[ab]{1,5}", 1..3), chunks in vec("[abc ]{0,4}", 0..8)) {
    let text = chunks.concat();
    let masker = masker(&secrets);
                let is_covered = |at: usize| secrets.iter().any(|secret| {
                    (at.saturating_sub(secret.len() - 1)..=at).any(|start| text[start..].starts_with(secret))
                });
                let expected: Vec<_> = text.bytes().enumerate().map(|(at, byte)| if is_covered(at) { b'*' } else { byte }).collect();
                for mut masker in [from_fingerprints(&masker), masker] {
                    let mut masked: Vec<_> = chunks.iter().flat_map(|chunk| masker.push(chunk.clone().into(), false)).collect();
                    masked.extend(masker.push(Bytes::new(), true));
                    prop_assert_eq!(&masked, &expected);
                }
            }
        }
}
