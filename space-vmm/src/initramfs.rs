//! The initramfs of a cold boot: the daemon, and the kernel modules that a guest may need.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read, Write},
    path::Path,
};

use space_guest::{DAEMON, modules};

use crate::memory::file_in_ram;

/// What the daemon needs. A module that has no file is taken to be built in.
const AT_BOOT: &str = "virtio_mmio virtio_blk virtio_console virtio_rng \
    vmw_vsock_virtio_transport erofs ext4 overlay";

/// What the kernel loads when a program asks for it: mostly a container runtime. They stay
/// compressed until then, and take about 3 MiB of memory that forks share.
const ON_DEMAND: &str = "binfmt_misc btrfs fuse loop squashfs kvm_amd \
    br_netfilter bridge dummy tun veth inet_diag tcp_diag udp_diag unix_diag \
    nf_conntrack_netlink nft_chain_nat nft_compat nft_ct nft_fib_inet nft_limit nft_log nft_masq \
    nft_nat nft_redir nft_reject_inet iptable_filter iptable_mangle iptable_nat iptable_raw \
    ip6table_filter ip6table_nat ipt_REJECT xt_MASQUERADE xt_REDIRECT xt_addrtype xt_comment \
    xt_conntrack xt_mark xt_multiport xt_nat xt_tcpudp";

struct Module {
    content: Vec<u8>,
    aliases: Vec<String>,
    /// What it depends on and then itself, in the order of loading.
    chain: Vec<String>,
}

/// `directory` has the modules under their names. The `extra` ones are loaded at boot too.
pub(crate) fn make(directory: &Path, extra: &[String]) -> io::Result<File> {
    let mut found = BTreeMap::new();
    let mut boot = Vec::new();
    for name in extra.iter().map(String::as_str).chain(AT_BOOT.split_whitespace()) {
        // Decompressing is slow in an emulated guest, and not every kernel can.
        boot.extend(gather(directory, name, true, &mut found)?);
    }
    gather(directory, modules::BALLOON, true, &mut found)?;
    for name in ON_DEMAND.split_whitespace() {
        gather(directory, name, false, &mut found)?;
    }
    let mut index = format!("{} {}\n", modules::BOOT, boot.join(" "));
    for (name, module) in &found {
        for alias in module.aliases.iter().chain([name]) {
            index += &format!("{} {}\n", alias.replace('-', "_"), module.chain.join(" "));
        }
    }

    let mut archive = file_in_ram("initramfs")?;
    let mut add = |name: &str, mode, data: &[u8]| {
        let size = u32::try_from(data.len()).map_err(io::Error::other)?;
        let mut entry = cpio::NewcBuilder::new(name).mode(mode).write(&mut archive, size);
        entry.write_all(data)?;
        entry.finish().map(drop)
    };
    add("init", 0o100_755, DAEMON)?;
    add(modules::DIRECTORY, 0o040_700, &[])?;
    let files = found.iter().map(|(name, module)| (name.as_str(), &module.content[..]));
    for (name, content) in files.chain([(modules::INDEX, index.as_bytes())]) {
        add(&format!("{}/{name}", modules::DIRECTORY), 0o100_600, content)?;
    }
    let archive = cpio::newc::trailer(archive)?;
    // QEMU's `microvm` loads it at the top of memory, and its firmware has the ACPI tables in the
    // last page. Only an archive of whole pages stays out of that one.
    archive.set_len(archive.metadata()?.len().next_multiple_of(4096)).map(|()| archive)
}

/// Adds a module and what it depends on to `found`, and returns its chain.
fn gather(
    directory: &Path,
    name: &str,
    decompress: bool,
    found: &mut BTreeMap<String, Module>,
) -> io::Result<Vec<String>> {
    let path = directory.join(name);
    if found.contains_key(name) || !path.exists() {
        return Ok(found.get(name).map(|module| module.chain.clone()).unwrap_or_default());
    }
    let packed = fs::read(path)?;
    let mut plain = Vec::new();
    niffler::get_reader(Box::new(&packed[..]))
        .map_err(io::Error::other)?
        .0
        .read_to_end(&mut plain)?;
    let field = |key: &'static [u8]| {
        let values = plain.split(|byte| *byte == 0).filter_map(move |text| text.strip_prefix(key));
        values.map(|value| String::from_utf8_lossy(value).into_owned())
    };
    let mut chain = Vec::new();
    for other in field(b"depends=").next().unwrap_or_default().split_terminator(',') {
        chain.extend(gather(directory, &other.replace('-', "_"), decompress, found)?);
    }
    chain.push(name.to_owned());
    let aliases = field(b"alias=").filter(|alias| !alias.contains([' ', '*'])).collect();
    let content = if decompress { plain } else { packed };
    found.insert(name.to_owned(), Module { content, aliases, chain: chain.clone() });
    Ok(chain)
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_is_a_whole_number_of_pages() {
        let archive = super::make(tempfile::tempdir().unwrap().path(), &[]).unwrap();
        let length = archive.metadata().unwrap().len();
        assert!(length > 0 && length.is_multiple_of(4096), "{length}");
    }
}
