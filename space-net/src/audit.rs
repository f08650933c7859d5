//! The log of one sandbox's decisions: a line of JSON for each, in a file that only grows.

use std::{
    collections::VecDeque,
    fs::{self, DirBuilder, File},
    io::{self, BufRead, BufReader, Write},
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
    sync::Mutex,
    time::Duration,
};

use serde::{Deserialize, Serialize};
use space_core::{
    Attempt, Error, ErrorKind, Result,
    audit::{self, Decision, Outcome},
    lock,
};

const FORMAT: u64 = 1;
/// Size at which the log is rotated. Only one previous file is kept.
const ROTATION: u64 = if cfg!(test) { 4096 } else { 64 << 20 };
const MAX_TOOLS: usize = 64;

#[derive(Serialize, Deserialize)]
struct Line<T> {
    format: u64,
    #[serde(flatten)]
    content: T,
}

/// A decision as a log has it, on one line.
pub fn encode(decision: &Decision) -> io::Result<String> {
    Ok(serde_json::to_string(&Line { format: FORMAT, content: decision })?)
}

/// Undoes [`encode`]. A line that is torn gives `None`.
pub fn decode(line: &[u8]) -> Option<Result<Decision>> {
    match serde_json::from_slice::<Line<()>>(line).ok()?.format {
        FORMAT => serde_json::from_slice(line).ok().map(|line: Line<_>| Ok(line.content)),
        other => {
            let message =
                format!("the audit log has format {other}, and this release reads {FORMAT}");
            let error = Error::new(ErrorKind::Incompatible, message);
            Some(Err(error.with_remedy("use a newer release")))
        }
    }
}

fn shorten(text: &mut String, limit: usize) {
    if text.len() > limit {
        text.replace_range(text.floor_char_boundary(limit).., "…");
    }
}

/// Builds a log entry, with the query string removed and long fields truncated.
pub(crate) fn decision(attempt: &Attempt, outcome: Outcome, mut reason: String) -> Decision {
    let mut attempt = attempt.clone();
    attempt.query = None;
    if attempt.tools.len() > MAX_TOOLS {
        attempt.tools.splice(MAX_TOOLS.., ["…".into()]);
    }
    attempt.method.iter_mut().chain(&mut attempt.tools).for_each(|text| shorten(text, 128));
    attempt.path.iter_mut().chain(&mut attempt.action).for_each(|path| shorten(path, 8192));
    shorten(&mut reason, 1024);
    audit::decision(attempt, outcome, reason)
}

#[derive(Debug)]
pub(crate) struct Log {
    path: PathBuf,
    turn: Mutex<()>,
}

fn older(path: &Path) -> PathBuf {
    path.with_added_extension("1")
}

impl Log {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, turn: Mutex::default() }
    }

    /// This writes to the page cache, which takes less time than handing the line to another thread.
    pub(crate) fn append(&self, decision: &Decision) -> io::Result<()> {
        let line = encode(decision)? + "\n";
        let _turn = lock(&self.turn);
        let (mut file, length) = self.open()?;
        if length >= ROTATION {
            fs::rename(&self.path, older(&self.path))?;
            file = self.open()?.0;
        }
        file.write_all(line.as_bytes())
    }

    /// Also gives its length.
    fn open(&self) -> io::Result<(File, u64)> {
        let open = || File::options().read(true).append(true).create(true).open(&self.path);
        let make_directory =
            |_| DirBuilder::new().recursive(true).mode(0o700).create(self.path.with_file_name(""));
        let mut file = open().or_else(|error| make_directory(error).and_then(|()| open()))?;
        let length = file.metadata()?.len();
        let mut last = *b"\n";
        file.read_at(&mut last, length.saturating_sub(1))?;
        // A full disk or a power cut has left half a line.
        if last != *b"\n" {
            file.write_all(b"\n")?;
        }
        Ok((file, length))
    }
}

/// Removes the logs below `root` that have not been written for `age`, unless their name is `kept`.
/// This blocks.
pub(crate) fn sweep(root: &Path, age: Duration, is_kept: impl Fn(&str) -> bool) {
    let children = |path: PathBuf| {
        fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    for path in children(root.into()).flat_map(children) {
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jsonl"));
        let is_old = || {
            path.metadata()
                .and_then(|it| it.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|it| it > age))
        };
        if name.is_some_and(|name| !is_kept(name)) && is_old() {
            let _ = [older(&path), path].map(fs::remove_file);
        }
    }
}

/// The `last` entries, the oldest first, or `None` if there is no log. This blocks.
pub(crate) fn read(path: &Path, last: usize) -> Result<Option<Vec<Decision>>> {
    let mut lines = VecDeque::new();
    let mut exists = false;
    for path in [older(path), path.into()] {
        let file = match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            file => file?,
        };
        exists = true;
        for line in BufReader::new(file).split(b'\n') {
            lines.push_back(line?);
            lines.drain(..lines.len().saturating_sub(last));
        }
    }
    exists.then(|| lines.iter().filter_map(|line| decode(line)).collect()).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_is_bounded_outlives_a_torn_line_and_refuses_a_newer_format() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("tenant/log.jsonl");
        let entry = |n: usize| decision(&Attempt::default(), Outcome::Cut, n.to_string());
        let reasons = |last| -> Vec<usize> {
            read(&path, last)
                .unwrap()
                .unwrap()
                .iter()
                .map(|it| it.reason.parse().unwrap())
                .collect()
        };
        assert_eq!(read(&path, 1).unwrap(), None);
        let log = Log::new(path.clone());
        (0..500).for_each(|n| log.append(&entry(n)).unwrap());
        let kept = reasons(1000);
        assert!((30..90).contains(&kept.len()) && kept == Vec::from_iter(500 - kept.len()..500));

        let mut file = File::options().append(true).open(&path).unwrap();
        file.write_all(b"{\"format\":1,\"ti").unwrap();
        Log::new(path.clone()).append(&entry(500)).unwrap();
        assert_eq!(reasons(3), [499, 500]);
        fs::write(&path, "{\"format\":2,\"other\":1}\n").unwrap();
        assert_eq!(read(&path, 1).unwrap_err().kind(), ErrorKind::Incompatible);

        File::open(&path)
            .unwrap()
            .set_modified(std::time::SystemTime::now() - Duration::from_secs(100))
            .unwrap();
        for (age, is_kept, stays) in [(200, false, true), (50, true, true), (50, false, false)] {
            sweep(directory.path(), Duration::from_secs(age), |name| is_kept && name == "log");
            assert_eq!([path.exists(), older(&path).exists()], [stays; 2]);
        }
    }
}
