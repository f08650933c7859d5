//! The parts of a response that could have a token.

use crate::fingerprint::is_in_token;

/// The long runs of a token's characters in some data, with a space after each.
pub(super) struct LongWords {
    text: Vec<u8>,
    /// Where each begins in `text`, and where in the data.
    starts: Vec<(usize, usize)>,
}

impl LongWords {
    pub(super) fn of(data: &[u8], min_length: usize) -> Self {
        let mut words = Self { text: Vec::new(), starts: Vec::new() };
        let mut start = 0;
        for word in data.split(|byte| !is_in_token(*byte)) {
            if word.len() >= min_length {
                words.starts.push((words.text.len(), start));
                words.text.extend_from_slice(word);
                words.text.push(b' ');
            }
            start += word.len() + 1;
        }
        words
    }

    /// Has `find` add the spans of tokens in the words, and gives their places in the data.
    pub(super) fn search(
        &self,
        find: impl FnOnce(&[u8], &mut Vec<(usize, usize)>),
    ) -> impl Iterator<Item = (usize, usize)> {
        let mut spans = Vec::new();
        find(&self.text, &mut spans);
        spans.into_iter().map(|(start, end)| {
            let word = self.starts.partition_point(|(in_text, _)| *in_text <= start) - 1;
            let (in_text, in_data) = self.starts[word];
            (start - in_text + in_data, end - in_text + in_data)
        })
    }
}
