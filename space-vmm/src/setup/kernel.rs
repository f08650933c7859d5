//! Installs a guest kernel: from a Debian package, or from an image with its modules beside it.

use std::{
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, RenameFlags};
use sha2::{Digest, Sha256};
use space_core::{Error, ErrorKind, Result};

use super::debian;
use crate::kernel::{DIGEST, IMAGE, MODULES};

/// The packages that name Debian's current kernel for VMs, the best first.
const APT_NAMES: [&str; 2] = ["linux-image-6.12-cloud-amd64", "linux-image-cloud-amd64"];

/// Has apt download, into `scratch`, a kernel package that it checks against its signed index.
pub(super) fn from_apt(scratch: &Path) -> Result<PathBuf> {
    let listing = debian::apt("apt-cache", &[&["depends"], &APT_NAMES[..]].concat(), scratch)?;
    let package =
        listing.lines().find_map(|line| line.trim().strip_prefix("Depends: linux-image-"));
    let package = package.ok_or_else(|| io::Error::other("apt knows no cloud kernel"))?;
    Ok(debian::download(&format!("linux-image-{package}"), scratch)?)
}

/// Replaces the kernel in `directory` in one step. `draft` is an empty directory beside it.
pub(super) fn install(source: &Path, draft: &Path, directory: &Path) -> Result<()> {
    let modules = draft.join(MODULES);
    fs::create_dir(&modules)?;
    let mut image = fs::read(source)?;
    if image.starts_with(b"!<arch>\n") {
        image = unpack_package(&image, &modules)?;
    } else if let Some(tree) = modules_beside(source) {
        copy_modules(&tree, &modules)?;
    }
    let banner = b"Linux version ";
    let image = elf(image)
        .filter(|elf| elf.windows(banner.len()).any(|text| text == banner))
        .ok_or_else(|| {
            Error::new(ErrorKind::InvalidInput, "it is not a Linux kernel")
                .with_remedy("give a Debian kernel package, a vmlinuz or a vmlinux")
        })?;
    fs::write(draft.join(IMAGE), &image)?;
    fs::write(draft.join(DIGEST), hex::encode(Sha256::digest(&image)))?;
    rustix::fs::syncfs(File::open(draft)?).map_err(io::Error::from)?;
    fs::create_dir_all(directory)?;
    Ok(rustix::fs::renameat_with(CWD, draft, CWD, directory, RenameFlags::EXCHANGE)
        .map_err(io::Error::from)?)
}

/// Returns the kernel image.
fn unpack_package(package: &[u8], modules: &Path) -> io::Result<Vec<u8>> {
    let mut image = Vec::new();
    debian::unpack(package, |path, content| {
        if let Some(name) = module_name(path) {
            io::copy(content, &mut File::create(modules.join(name))?)?;
        } else if image.is_empty() && file_name(path).starts_with("vmlinuz") {
            content.read_to_end(&mut image)?;
        }
        Ok(())
    })?;
    Ok(image)
}

/// For `ROOT/boot/vmlinuz-VERSION`, that version's modules under `ROOT`.
fn modules_beside(image: &Path) -> Option<PathBuf> {
    let (_, version) = file_name(image).split_once('-')?;
    let trees = ["../lib/modules", "../usr/lib/modules"];
    let trees = trees
        .iter()
        .filter_map(|tree| Some(image.parent()?.join(tree).join(version).join("kernel")));
    trees.into_iter().find(|tree| tree.is_dir())
}

fn copy_modules(tree: &Path, modules: &Path) -> io::Result<()> {
    for entry in fs::read_dir(tree)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            copy_modules(&entry.path(), modules)?;
        } else if let Some(name) = module_name(&entry.path()) {
            fs::copy(entry.path(), modules.join(name))?;
        }
    }
    Ok(())
}

fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn module_name(path: &Path) -> Option<String> {
    let (name, extension) = file_name(path).split_once('.')?;
    matches!(extension, "ko" | "ko.xz" | "ko.zst" | "ko.gz").then(|| name.replace('-', "_"))
}

/// The ELF image itself, or the one that a bzImage holds, found as the x86 boot protocol says.
fn elf(image: Vec<u8>) -> Option<Vec<u8>> {
    if image.starts_with(b"\x7fELF") {
        return Some(image);
    }
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    image.get(0x202..0x206).filter(|magic| magic == b"HdrS")?;
    let start = (usize::from(image[0x1f1]) + 1) * 512 + word(0x248)?;
    let end = start + word(0x24c)?;
    // The payload ends with the length of what it holds.
    let mut elf = vec![0; word(end - 4)?];
    niffler::get_reader(Box::new(image.get(start..end)?)).ok()?.0.read_exact(&mut elf).ok()?;
    elf.starts_with(b"\x7fELF").then_some(elf)
}
