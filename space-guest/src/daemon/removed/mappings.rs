//! Replaces mappings of removed files. A private one keeps what its process has written.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
};

use super::{Replacements, Tracee, is_removed};

const PAGE: usize = 4096;

pub(super) struct Mapping {
    addresses: Range<u64>,
    /// As `r-xp`.
    access: String,
    offset: u64,
    inode: u64,
    has_own_pages: bool,
}

fn parse(line: &str, device: u64) -> Option<Mapping> {
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let mut fields = line.split_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let access = fields.next()?.into();
    let offset = hex(fields.next()?)?;
    let (major, minor) = fields.next()?.split_once(':')?;
    let own_device =
        rustix::fs::makedev(hex(major)?.try_into().ok()?, hex(minor)?.try_into().ok()?);
    let inode = fields.next()?.parse().ok()?;
    let mapping =
        Mapping { addresses: hex(start)?..hex(end)?, access, offset, inode, has_own_pages: true };
    let path = Path::new(&line[line.find(" /")? + 1..]);
    (own_device == device && is_removed(path, inode)).then_some(mapping)
}

/// Those of the process at `process` in `/proc` whose files were removed from `device`.
pub(super) fn removed(process: &Path, device: u64) -> Vec<Mapping> {
    let maps = fs::read(process.join("smaps")).unwrap_or_default();
    let mut all = Vec::new();
    let mut current = None;
    for line in String::from_utf8_lossy(&maps).lines() {
        match line.strip_prefix("Anonymous:") {
            Some(size) => all.extend(current.take().map(|mapping: Mapping| {
                let has_own_pages = size.trim() != "0 kB" && mapping.access.ends_with('p');
                Mapping { has_own_pages, ..mapping }
            })),
            None => current = current.or_else(|| parse(line, device)),
        }
    }
    all
}

pub(super) fn replace(tracee: &mut Tracee, replacements: &Replacements) -> io::Result<()> {
    for mapping in removed(&tracee.path, replacements.device) {
        let Mapping { addresses, access, offset, .. } = &mapping;
        let is_shared = access.ends_with('s');
        let file =
            File::options().read(true).write(is_shared).open(replacements.file(mapping.inode)?)?;
        let own =
            if mapping.has_own_pages { own_words(tracee, &mapping, &file)? } else { Vec::new() };
        let rights = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
        let rights: i32 = rights.iter().filter(|it| access.contains(it.0)).map(|it| it.1).sum();
        let flags = libc::MAP_FIXED | if is_shared { libc::MAP_SHARED } else { libc::MAP_PRIVATE };
        let [rights, flags] = [rights, flags].map(|it| it.cast_unsigned().into());
        let length = addresses.end - addresses.start;
        tracee.with_file(&file, |it, file| {
            it.call(libc::SYS_mmap, &[addresses.start, length, rights, flags, file, *offset])
        })?;
        own.iter().try_for_each(|(at, word)| tracee.write(*at, *word))?;
    }
    Ok(())
}

/// The address and the content of each word that differs from the file.
fn own_words(tracee: &Tracee, mapping: &Mapping, file: &File) -> io::Result<Vec<(u64, u64)>> {
    let size = file.metadata()?.len();
    let mut own = Vec::new();
    let offsets = (mapping.offset..size).step_by(PAGE);
    for (address, offset) in mapping.addresses.clone().step_by(PAGE).zip(offsets) {
        let [mut mapped, mut stored] = [[0; PAGE]; 2];
        tracee.memory.read_exact_at(&mut mapped, address)?;
        let length = usize::try_from(size - offset).unwrap_or(PAGE).min(PAGE);
        file.read_exact_at(&mut stored[..length], offset)?;
        let words =
            mapped.as_chunks().0.iter().zip(stored.as_chunks::<8>().0).zip((address..).step_by(8));
        let changed = words.filter(|((mapped, stored), _)| mapped != stored);
        own.extend(changed.map(|((mapped, _), at)| (at, u64::from_ne_bytes(*mapped))));
    }
    Ok(own)
}
