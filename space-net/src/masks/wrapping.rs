//! Finds the line breaks in Base64 that is wrapped, as MIME, PEM and the `base64` command do it.

use std::ops::Range;

/// The shortest line of wrapped Base64 that is usual.
pub(super) const LINE: usize = 60;
/// As they are, and in a string of JSON.
const BREAKS: [&[u8]; 4] = [b"\r\n", b"\n", br"\r\n", br"\n"];

/// Each break that follows a whole line. The last may be cut short by the end of `data`.
pub(super) fn breaks(data: &[u8]) -> Vec<Range<usize>> {
    let is_base64 = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
    let mut found = Vec::new();
    let mut at = 0;
    while at < data.len() {
        let line = data[at..].iter().take_while(is_base64).count();
        at += line;
        let rest = &data[at..];
        let is_next = |it: &&&[u8]| rest.starts_with(it) || it.starts_with(rest);
        let next =
            if line >= LINE && !rest.is_empty() { BREAKS.iter().find(is_next) } else { None };
        let length = next.map(|it| it.len().min(rest.len()));
        found.extend(length.map(|length| at..at + length));
        at += length.unwrap_or(1);
    }
    found
}

/// Has `find` search `data` without its `breaks`, and gives what that finds as places in `data`.
pub(super) fn find_across(
    data: &[u8],
    breaks: &[Range<usize>],
    find: impl Fn(&[u8]) -> Vec<(usize, usize)>,
) -> Vec<(usize, usize)> {
    // Where each line after the first starts, without the breaks and with them.
    let mut joined = Vec::new();
    let mut starts = Vec::new();
    let mut from = 0;
    for gap in breaks {
        joined.extend_from_slice(&data[from..gap.start]);
        starts.push((joined.len(), gap.end));
        from = gap.end;
    }
    joined.extend_from_slice(&data[from..]);
    let place = |at: usize| {
        let line = starts[..starts.partition_point(|(start, _)| *start <= at)].last();
        line.map_or(at, |(start, original)| original + (at - start))
    };
    find(&joined).into_iter().map(|(start, end)| (place(start), place(end - 1) + 1)).collect()
}
