//! `space note`.

use clap::Subcommand;
use serde_json::json;
use space_sandbox::{Note, Notes, PutNote, Result, SearchNotes};
use tokio::io::AsyncReadExt;

use crate::output::{Output, date, plain_lines, table};

/// One more than a note may have, so that the runtime refuses a longer one.
const MOST_READ: u64 = (1 << 20) + 1;

#[derive(Debug, Subcommand)]
pub(crate) enum NoteAction {
    /// Write the next version of a note, and print its number
    Put {
        /// The notebook's name
        notebook: String,
        /// The note's key
        key: String,
        /// By default standard input
        text: Option<String>,
        /// A tag to find it by
        #[arg(long)]
        tag: Vec<String>,
        /// Fail unless this is the latest version, where 0 is none
        #[arg(long, value_name = "N")]
        if_version: Option<u64>,
    },
    /// Print a note
    Get {
        /// The notebook's name
        notebook: String,
        /// The note's key
        key: String,
    },
    /// List the versions of a note
    Versions {
        /// The notebook's name
        notebook: String,
        /// The note's key
        key: String,
    },
    /// List the notes that best match some words, or else the latest
    Search {
        /// The words to look for
        words: Vec<String>,
        /// Only in this notebook
        #[arg(long)]
        notebook: Vec<String>,
        /// Only those with this tag
        #[arg(long)]
        tag: Vec<String>,
        /// The most notes to print
        #[arg(long, value_name = "N", default_value_t = 20)]
        limit: u32,
    },
    /// Remove all versions of a note
    Rm {
        /// The notebook's name
        notebook: String,
        /// The note's key
        key: String,
    },
}

fn list(notes: &Vec<Note>, output: &Output) {
    let row = |it: &Note| {
        let start = it.text.trim().lines().next().unwrap_or_default().chars().take(60).collect();
        let version = it.version.to_string();
        let author = it.author.clone().unwrap_or_default();
        [
            it.notebook.clone(),
            it.key.clone(),
            version,
            date(it.time),
            author,
            it.tags.join(" "),
            start,
        ]
    };
    let heads = ["NOTEBOOK", "KEY", "VERSION", "TIME", "AUTHOR", "TAGS", "TEXT"];
    output.show(notes, table(heads, notes.iter().map(row)));
}

pub(crate) async fn perform(notes: &Notes, action: NoteAction, output: &Output) -> Result<()> {
    match action {
        NoteAction::Put { notebook, key, text, tag, if_version } => {
            let is_piped = text.is_none();
            let mut text = text.unwrap_or_default();
            if is_piped {
                tokio::io::stdin().take(MOST_READ).read_to_string(&mut text).await?;
            }
            let put = tag.into_iter().fold(notes.put(&notebook, &key, text), PutNote::tag);
            let version = if_version.into_iter().fold(put, PutNote::if_version).await?;
            output.show(&json!({ "version": version }), version);
        }
        NoteAction::Get { notebook, key } => {
            let note = notes.get(&notebook, &key).await?;
            output.show(&note, plain_lines(note.text.trim_end()));
        }
        NoteAction::Versions { notebook, key } => {
            list(&notes.versions(&notebook, &key).await?, output)
        }
        NoteAction::Search { words, notebook, tag, limit } => {
            let search =
                notebook.into_iter().fold(notes.search(words.join(" ")), SearchNotes::notebook);
            list(&tag.into_iter().fold(search, SearchNotes::tag).limit(limit).await?, output);
        }
        NoteAction::Rm { notebook, key } => {
            notes.remove(&notebook, &key).await?;
            output.show(&json!({ "removed": key }), "");
        }
    }
    Ok(())
}
