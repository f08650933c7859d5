//! A directory on the machine under test, and a sandbox whose work is applied to it.
//!
//! Each edit writes one number into many files, and adds a file. The directory must have all of an
//! edit or none of it, and must never lose a file that it has had.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::{Result, ensure};
use space_sandbox::{Runtime, Size};

use crate::ledger;

pub(crate) const WORKER: &str = "worker";
/// Enough that a blow can fall between two of them.
const FILES: usize = 200;

/// The content of each file.
pub(crate) type Listing = BTreeMap<String, String>;

/// Reads the directory, which is made if it is not there.
pub(crate) fn list(directory: &Path) -> Result<Listing> {
    if fs::create_dir(directory).is_ok() {
        (1..=FILES).try_for_each(|n| fs::write(directory.join(format!("same-{n}")), "0\n"))?;
        rustix::fs::syncfs(fs::File::open(directory)?)?;
    }
    let read = |entry: std::io::Result<fs::DirEntry>| {
        let entry = entry?;
        let content = fs::read_to_string(entry.path()).unwrap_or("not a file".into());
        Ok((entry.file_name().to_string_lossy().into(), content.trim().into()))
    };
    fs::read_dir(directory)?.map(read).collect()
}

/// Whether an apply is still to be undone or tidied up.
pub(crate) fn has_stage(listing: &Listing) -> bool {
    listing.keys().any(|name| name.starts_with(".space-apply-"))
}

/// `root` must have Git.
pub(crate) async fn start(runtime: &Runtime, directory: &Path, root: &str) -> Result<()> {
    runtime.workspaces().create(WORKER).directory(directory).await?;
    let create = runtime.sandboxes().create(format!("tar:{root}")).memory(Size::mib(256));
    create.name(WORKER).workspace(WORKER).timeline(ledger::timeline()).await?;
    Ok(())
}

/// It is not synced, so a crash may take any part of it from the sandbox. An apply refuses a file that
/// a crash may have torn until that is accepted.
pub(crate) async fn edit(runtime: &Runtime, number: u64) -> Result<()> {
    let edit = format!(
        "set -e; for n in $(seq {FILES}); do echo {number} > same-$n; done; : > added-{number}; rm -f .git/space-torn"
    );
    let edited = runtime.sandboxes().get(WORKER).await?.shell(edit).output().await?;
    ensure!(edited.status.success(), "{edited:?}");
    Ok(())
}

/// What the directory has been seen to have.
#[derive(Debug, Default)]
pub(crate) struct Project {
    number: u64,
    added: BTreeSet<String>,
    /// How many edits have come.
    pub(crate) applied: usize,
}

impl Project {
    /// `attempt` is the edit that was being applied, if any, and whether that was acknowledged.
    pub(crate) fn check(&mut self, listing: Listing, attempt: Option<(u64, bool)>) -> Result<()> {
        let (same, added): (Listing, Listing) =
            listing.into_iter().partition(|(name, _)| name.starts_with("same-"));
        let numbers: BTreeSet<_> = same.values().collect();
        ensure!(same.len() == FILES && numbers.len() == 1, "{} files have {numbers:?}", same.len());
        let number = same["same-1"].parse()?;
        let added = BTreeSet::from_iter(added.into_keys());
        ensure!(added.iter().all(|name| name.starts_with("added-")), "it has {added:?}");
        ensure!(added.is_superset(&self.added), "{:?} are lost", self.added.difference(&added));
        match attempt {
            Some((edit, is_acknowledged)) if is_acknowledged || number == edit => {
                ensure!(
                    number == edit && added.contains(&format!("added-{edit}")),
                    "it lacks {edit}"
                );
                self.applied += 1;
            }
            _ => {
                ensure!(number == self.number && added == self.added, "it has changed to {number}")
            }
        }
        (self.number, self.added) = (number, added);
        Ok(())
    }
}
