//! Random lines of checkpoint, fork, rewind and removal, in which each checkpoint must have the very
//! bytes that its VMM has. A page that an earlier restore got wrong would differ from then on.

use std::{collections::HashMap, fs, os::unix::fs::FileExt, path::Path};

use space_sandbox::{Checkpoint, Result, Sandbox};

use crate::{
    Fixture,
    catalog::{apply, vm_test},
    files_of, process_of, sh,
};

const PAGE: usize = 4096;
const STRIDE: usize = 256 * PAGE;

/// The address, the offset and the length of each part of its memory file that a VMM maps. Firecracker
/// has unmapped what its guest has freed.
fn mappings(process: &Path) -> Vec<[u64; 3]> {
    let maps = fs::read_to_string(process.join("maps")).unwrap();
    let parse = |line: &str| {
        let numbers = Vec::from_iter(
            line.replace(" rw-p ", "-")
                .split(['-', ' '])
                .take(3)
                .map(|hex| u64::from_str_radix(hex, 16).unwrap()),
        );
        [numbers[0], numbers[2], numbers[1] - numbers[0]]
    };
    maps.lines()
        .filter(|it| it.trim_end_matches(" (deleted)").ends_with("/memory"))
        .map(parse)
        .collect()
}

/// Reads the files as docs/formats.md describes them. Returns how many bytes it has compared.
fn compare(process: &Path, checkpoint: &Path) -> u64 {
    let read = |name: String| fs::read(checkpoint.join(name)).ok();
    let index = read("pages.index".into()).unwrap_or_default();
    let segments = ["pages".into()].into_iter().chain((1..).map(|n| format!("pages.{n}")));
    let pages = Vec::from_iter(segments.map_while(read)).concat();
    let offsets =
        index.as_chunks().0.iter().map(|it| u64::from(u32::from_le_bytes(*it)) * PAGE as u64);
    let logged: HashMap<_, _> = offsets.zip(pages.chunks(PAGE)).collect();
    let [live, base] =
        [process.join("mem"), checkpoint.join("memory")].map(|it| fs::File::open(it).unwrap());
    let [mut found, mut stored] = [vec![0; STRIDE], vec![0; STRIDE]];
    let mut compared = 0;
    for [address, offset, length] in mappings(process) {
        for at in (0..length).step_by(STRIDE) {
            let count = usize::try_from(length - at).unwrap().min(STRIDE);
            live.read_exact_at(&mut found[..count], address + at).unwrap();
            base.read_exact_at(&mut stored[..count], offset + at).unwrap();
            let pages = found[..count].chunks(PAGE).zip(stored.chunks(PAGE));
            for (offset, (found, stored)) in (offset + at..).step_by(PAGE).zip(pages) {
                assert!(
                    found == logged.get(&offset).copied().unwrap_or(stored),
                    "{offset:#x} differs"
                );
            }
        }
        compared += length;
    }
    compared
}

async fn check(fixture: &Fixture, sandbox: &Sandbox) -> Result<Checkpoint> {
    sandbox.pause().await?;
    let checkpoint = sandbox.checkpoint().await?;
    let files = files_of(&*fixture.storage, checkpoint.id()).await?;
    let process = process_of(sandbox).await?;
    let compared = tokio::task::spawn_blocking(move || compare(&process, &files)).await.unwrap();
    assert!(compared >= 32 << 20, "only {compared} bytes are mapped");
    sandbox.resume().await.map(|()| checkpoint)
}

async fn follow(fixture: &Fixture, seed: u64) -> Result<()> {
    let mut dice = fastrand::Rng::with_seed(seed);
    let mut sandbox = fixture.sandbox().await?;
    let mut checkpoints = vec![sandbox.checkpoint().await?];
    // The log, a new base, and on QEMU a new process.
    let mut writes = [1, 3, 20, 1, 80, 2, 8];
    dice.shuffle(&mut writes);
    for (turn, mib) in writes.into_iter().enumerate() {
        let place =
            format!("bs=1M count={mib} seek={} iflag=fullblock conv=notrunc", dice.u8(..10));
        sh(&sandbox, &format!("yes {seed} {turn} | dd of=/dev/shm/data {place}")).await?;
        checkpoints.push(sandbox.checkpoint().await?);
        match dice.u8(..5) {
            0 => {}
            1 => _ = sandbox.rewind(dice.choice(&checkpoints).unwrap()).discard().await?,
            2 => sandbox.suspend().await?,
            _ => {
                let fork = sandbox.fork().await?;
                std::mem::replace(&mut sandbox, fork).remove().await?;
            }
        }
        let removed = checkpoints.swap_remove(dice.usize(..checkpoints.len()));
        fixture.runtime.checkpoints().remove(removed.id()).await?;
        sh(&sandbox, "true").await?;
        checkpoints.push(check(fixture, &sandbox).await?);
    }
    for checkpoint in checkpoints {
        fixture.runtime.checkpoints().remove(checkpoint.id()).await?;
    }
    sandbox.remove().await
}

#[apply(vm_test!)]
#[also(InLab)]
#[needs(Vm)]
async fn each_checkpoint_has_the_memory_of_its_vm_byte_for_byte(fixture: Fixture) -> Result<()> {
    let lines = if std::env::var_os("SPACE_TEST_SLOW").is_some() { 6 } else { 1 };
    for seed in 0..lines {
        follow(&fixture, seed).await?;
    }
    Ok(())
}

#[apply(vm_test!)]
#[needs(Root, Vm)]
async fn so_has_each_checkpoint_where_there_are_no_reflinks(_: Fixture) -> Result<()> {
    let (fixture, _home) = Fixture::without_reflinks().await?;
    follow(&fixture, 7).await?;
    fixture.runtime.close().await
}
