//! The tools for files. Their doc comments are what a model reads.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use base64::prelude::*;
use rmcp::{handler::server::wrapper::Parameters, model::ContentBlock, tool, tool_router};
use schemars::JsonSchema;
use serde::Deserialize;
use space_core::lock;
use space_sandbox::{ErrorKind, FileKind, Files, SandboxId};
use tokio::{io::AsyncReadExt, sync::OwnedMutexGuard};

use super::{
    Tools, arguments,
    excerpt::{Excerpt, HALF, lines},
    failure::{Failure, Text},
};

const MAX_READ: usize = 2 * HALF;
/// Of a file that is edited, compared, or read by lines.
const MAX_TEXT: usize = 16 << 20;
/// In Base64 it is then within what the models' APIs take.
const MAX_IMAGE: usize = 3 << 20;
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

arguments! {
    struct Read {
        /// The name of the sandbox.
        sandbox: String,
        /// An absolute path, or one from the working directory.
        path: String,
        /// The byte to start at.
        #[serde(default)]
        offset: u64,
        /// The line to start at, in place of `offset`. The first is 1.
        start_line: Option<usize>,
        /// The most lines to give.
        line_count: Option<usize>,
    }

    struct Write {
        /// The name of the sandbox.
        sandbox: String,
        /// An absolute path, or one from the working directory.
        path: String,
        /// The whole text of the file.
        content: String,
    }

    struct Edit {
        /// The name of the sandbox.
        sandbox: String,
        /// An absolute path, or one from the working directory.
        path: String,
        /// The text to replace, exactly as the file has it, white space included.
        old_text: String,
        /// What takes its place.
        new_text: String,
        /// Replaces it wherever it occurs. Otherwise it must occur once.
        #[serde(default)]
        replace_all: bool,
    }

    struct List {
        /// The name of the sandbox.
        sandbox: String,
        /// An absolute path, or one from the working directory.
        path: String,
    }

    struct Compare {
        /// The name of the sandbox.
        sandbox: String,
        /// An absolute path, or one from the working directory.
        path: String,
        /// An id from `checkpoint` or `list_checkpoints`.
        checkpoint: String,
    }
}

/// A model sends several edits of a file at once, and none may undo another.
#[derive(Clone, Debug, Default)]
pub(super) struct WriteLocks(Arc<Mutex<HashMap<SandboxId, Weak<tokio::sync::Mutex<()>>>>>);

impl WriteLocks {
    fn lock(&self, sandbox: SandboxId) -> impl Future<Output = OwnedMutexGuard<()>> + use<> {
        let mut all = lock(&self.0);
        all.retain(|_, it| it.strong_count() > 0);
        let own = all.get(&sandbox).and_then(Weak::upgrade).unwrap_or_default();
        all.insert(sandbox, Arc::downgrade(&own));
        own.lock_owned()
    }
}

/// Up to one byte more than `most`.
async fn read(
    files: &Files,
    path: &str,
    offset: u64,
    most: usize,
) -> space_sandbox::Result<Vec<u8>> {
    let mut data = Vec::new();
    let range = offset..=offset.saturating_add(most as u64);
    files.open(path).range(range).await?.read_to_end(&mut data).await?;
    Ok(data)
}

fn not_text(path: &str) -> Failure {
    Failure::new(format!("{path} is not text in UTF-8"), "use `run_command`")
}

fn whole_text(path: &str, data: Vec<u8>) -> Text {
    if data.len() > MAX_TEXT {
        return Err(Failure::new(format!("{path} is over 16 MiB"), "use `run_command`"));
    }
    String::from_utf8(data).ok().filter(|it| !it.contains('\0')).ok_or_else(|| not_text(path))
}

fn image_type(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x89, b'P', b'N', b'G', ..] => Some("image/png"),
        [0xff, 0xd8, 0xff, ..] => Some("image/jpeg"),
        [b'G', b'I', b'F', b'8', b'7' | b'9', b'a', ..] => Some("image/gif"),
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => Some("image/webp"),
        _ => None,
    }
}

/// As much of `data`, which begins at `offset`, as one result has.
fn piece(data: &[u8], offset: u64) -> String {
    if data.len() <= MAX_READ {
        return String::from_utf8_lossy(data).into();
    }
    // No character is cut in two.
    let end = (MAX_READ - 3..=MAX_READ).rfind(|at| data[*at] & 0xc0 != 0x80).unwrap_or(MAX_READ);
    let text = String::from_utf8_lossy(&data[..end]);
    format!("{text}\n[There is more. Read on with offset={}.]", offset + end as u64)
}

fn range_of_lines(text: &str, start: usize, count: usize) -> Text {
    let lines = || text.split_inclusive('\n');
    let total = lines().count();
    if start > total.max(1) {
        return Err(Failure::new(format!("the file has {total} lines"), "start at an earlier one"));
    }
    let skipped = start.saturating_sub(1);
    let offset: usize = lines().take(skipped).map(str::len).sum();
    let length: usize = lines().skip(skipped).take(count).map(str::len).sum();
    Ok(piece(&text.as_bytes()[offset..][..length], offset as u64))
}

/// The new text, and the number of replacements.
fn replace(text: &str, edit: &Edit) -> Result<(String, usize), Failure> {
    // A model writes `\n` for the end of a line, whatever the file has.
    let has_crlf =
        text.contains("\r\n") && text.matches("\r\n").count() == text.matches('\n').count();
    let [old, new] = [&edit.old_text, &edit.new_text].map(|part| match has_crlf {
        true => part.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => part.clone(),
    });
    if old.is_empty() {
        return Err(Failure::new("`old_text` is empty", "use `write_file` for a whole file"));
    }
    let count = text.matches(&old).count();
    // Two places may overlap, and so count as one.
    let is_ambiguous = text.find(&old) != text.rfind(&old);
    if count == 0 {
        let advice = "read the file again, and copy the text exactly";
        Err(Failure::new(format!("{} does not have `old_text`", edit.path), advice))
    } else if is_ambiguous && !edit.replace_all {
        let advice = "give more of the text around it, or set `replace_all`";
        Err(Failure::new(format!("{} has `old_text` {} times", edit.path, count.max(2)), advice))
    } else if count.saturating_mul(new.len()) > MAX_TEXT {
        Err(Failure::new("that would add over 16 MiB", "use `run_command`"))
    } else {
        Ok((text.replace(&old, &new), count))
    }
}

#[tool_router(router = file_tools, vis = "pub(super)")]
impl Tools {
    /// Reads up to 16 KiB of a text file, or shows a PNG, JPEG, GIF or WebP image.
    #[tool(annotations(read_only_hint = true))]
    async fn read_file(
        &self,
        Parameters(request): Parameters<Read>,
    ) -> Result<ContentBlock, Failure> {
        let Read { sandbox, path, offset, start_line, line_count } = request;
        let files = self.find(&sandbox).await?.fs();
        if start_line.or(line_count).is_some() {
            if offset > 0 {
                return Err(Failure::new("`offset` is given with lines", "give one or the other"));
            }
            let text = whole_text(&path, read(&files, &path, 0, MAX_TEXT).await?)?;
            let count = line_count.unwrap_or(usize::MAX);
            return range_of_lines(&text, start_line.unwrap_or(1), count).map(ContentBlock::text);
        }
        let data = read(&files, &path, offset, MAX_READ).await?;
        if let Some(kind) = image_type(&data).filter(|_| offset == 0) {
            let image = read(&files, &path, 0, MAX_IMAGE).await?;
            return match image.len() > MAX_IMAGE {
                true => Err(Failure::new(format!("{path} is over 3 MiB"), "make a smaller copy")),
                false => Ok(ContentBlock::image(BASE64_STANDARD.encode(image), kind)),
            };
        }
        if data.contains(&0) {
            Err(not_text(&path))
        } else if str::from_utf8(&data).is_err_and(|error| error.error_len().is_some()) {
            let text = piece(&data, offset);
            Ok(ContentBlock::text(format!(
                "{text}\n[Each \u{fffd} stands for bytes that are not UTF-8.]"
            )))
        } else {
            Ok(ContentBlock::text(piece(&data, offset)))
        }
    }

    /// Replaces a file, and makes the directories that it lacks.
    #[tool]
    async fn write_file(
        &self,
        Parameters(Write { sandbox, path, content }): Parameters<Write>,
    ) -> Text {
        let sandbox = self.find(&sandbox).await?;
        let _writing = self.writes.lock(sandbox.id()).await;
        sandbox.fs().write(&path, &content).await?;
        Ok(format!("{path} has {} bytes.", content.len()))
    }

    /// Replaces one piece of text in a file. If that is not there, or not only once, nothing changes.
    #[tool]
    async fn edit_file(&self, Parameters(edit): Parameters<Edit>) -> Text {
        let sandbox = self.find(&edit.sandbox).await?;
        let _writing = self.writes.lock(sandbox.id()).await;
        let text = whole_text(&edit.path, read(&sandbox.fs(), &edit.path, 0, MAX_TEXT).await?)?;
        let (text, count) = replace(&text, &edit)?;
        sandbox.fs().write(&edit.path, text).await?;
        Ok(format!("Replacements in {}: {count}.", edit.path))
    }

    /// Lists a directory.
    #[tool(annotations(read_only_hint = true))]
    async fn list_files(&self, Parameters(List { sandbox, path }): Parameters<List>) -> Text {
        let files = self.find(&sandbox).await?.fs().list(path).await?;
        Ok(lines(files.iter().map(|file| match (file.kind, &file.target) {
            (FileKind::Directory, _) => format!("{}/", file.name.display()),
            (_, Some(target)) => format!("{} -> {}", file.name.display(), target.display()),
            _ => format!("{} ({} bytes)", file.name.display(), file.size),
        })))
    }

    /// Shows how a text file has changed since a checkpoint, as a unified diff.
    #[tool(annotations(read_only_hint = true))]
    async fn diff_file(&self, Parameters(compare): Parameters<Compare>) -> Text {
        let Compare { sandbox, path, checkpoint } = compare;
        let now = self.find(&sandbox).await?.fs();
        let path = &now.absolute(path).await?.to_string_lossy().into_owned();
        let then = self.runtime.checkpoints().browse(checkpoint.parse()?).await;
        let then =
            then.map_err(Failure::if_missing("`list_checkpoints` shows those of a sandbox"))?;
        let text = async |files| match read(files, path, 0, MAX_TEXT).await {
            Err(error) if error.kind() == ErrorKind::NotFound && error.is_from_guest() => Ok(None),
            data => whole_text(path, data?).map(Some),
        };
        let old = text(&then).await?;
        let new = text(&now).await?;
        if old == new {
            let neither = || Failure::new(format!("{path} is in neither"), "check the path");
            return old.map(|_| "It has not changed.".into()).ok_or_else(neither);
        }
        let [from, to] =
            [&old, &new].map(|it| if it.is_some() { path.clone() } else { "/dev/null".into() });
        let compare = move || {
            let [old, new] = [old, new].map(Option::unwrap_or_default);
            let diff = similar::TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
            Excerpt::of(format!("--- {from}\n+++ {to}\n{}", diff.unified_diff()))
        };
        Ok(space_core::blocking(compare).await)
    }
}
