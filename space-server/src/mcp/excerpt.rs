//! Output of any length, cut down to what a model can take in.

/// How many bytes are kept of the start, and as many of the end.
pub(super) const HALF: usize = 8 << 10;

#[derive(Debug, Default)]
pub(super) struct Excerpt {
    kept: Vec<u8>,
    left_out: usize,
}

impl Excerpt {
    pub(super) fn of(text: impl AsRef<[u8]>) -> String {
        let mut excerpt = Self::default();
        excerpt.add(text.as_ref());
        excerpt.text()
    }

    pub(super) fn add(&mut self, data: &[u8]) {
        self.kept.extend_from_slice(data);
        if self.kept.len() > 2 * HALF {
            self.left_out += self.kept.drain(HALF..self.kept.len() - HALF).len();
        }
    }

    pub(super) fn text(&self) -> String {
        if self.left_out == 0 {
            return String::from_utf8_lossy(&self.kept).into();
        }
        let [start, end] = [&self.kept[..HALF], &self.kept[HALF..]].map(String::from_utf8_lossy);
        format!(
            "{start}\n[{} bytes are left out here. Ask for less at once.]\n{end}",
            self.left_out
        )
    }
}

pub(super) fn lines(lines: impl IntoIterator<Item = String>) -> String {
    let text = Vec::from_iter(lines).join("\n");
    if text.is_empty() { "(none)".into() } else { Excerpt::of(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_both_ends_however_the_data_is_cut() {
        let whole = String::from_iter((0..10_000).map(|n| format!("{n}\n")));
        for size in [1, 1000, HALF, whole.len()] {
            let mut excerpt = Excerpt::default();
            whole.as_bytes().chunks(size).for_each(|piece| excerpt.add(piece));
            let text = excerpt.text();
            let gap = format!("[{} bytes", whole.len() - 2 * HALF);
            assert!(
                text.starts_with(&whole[..HALF]) && text.ends_with(&whole[whole.len() - HALF..])
            );
            assert!(text.contains(&gap) && text.len() < 2 * HALF + 100);
        }
        assert_eq!(Excerpt::of(&whole[..2 * HALF]), whole[..2 * HALF]);
    }
}
