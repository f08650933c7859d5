//! What Btrfs says of its space, and the calls that change which part of its device it uses. Each
//! takes an open directory of the filesystem, and blocks. All but [`room`] need root.

use std::{
    fs, fs::File, io, ops::Range, os::fd::AsRawFd, path::PathBuf, sync::mpsc, thread,
    time::Duration,
};

use space_core::{Room, Size};

const RESIZE: libc::Ioctl = 0x5000_9403;
const SYNC: libc::Ioctl = 0x9408;
const TREE_SEARCH: libc::Ioctl = 0xd000_9411;
const FS_INFO: libc::Ioctl = 0x8400_941f;
const BALANCE: libc::Ioctl = 0xc400_9420;
const BALANCE_CONTROL: libc::Ioctl = 0x4004_9421;
const CANCEL: libc::c_ulong = 2;
const FITRIM: libc::Ioctl = 0xc018_5879;

const ROOT_TREE: u64 = 1;
const CHUNK_TREE: u64 = 3;
/// The object and the type of the items that describe chunks, and deleted subvolumes.
const CHUNKS: (u64, u32) = (256, 228);
const ORPHANS: (u64, u32) = (5u64.wrapping_neg(), 48);
/// The flags of data and metadata, in a chunk's type and in a balance.
const DATA: u64 = 1;
const METADATA: u64 = 4;

/// A part of the device that Btrfs has taken, and may write anywhere in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Chunk {
    pub(crate) place: Range<u64>,
    pub(crate) has_data: bool,
}

/// `argument` must be as large as `request` says.
fn call(root: &File, request: libc::Ioctl, argument: &mut [u8]) -> io::Result<()> {
    assert_eq!(argument.len() as u64, request >> 16 & 0x3fff);
    // SAFETY: none of these arguments holds a pointer, and the kernel keeps to the size in the request.
    match unsafe { libc::ioctl(root.as_raw_fd(), request, argument.as_mut_ptr()) } {
        0.. => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn put(bytes: &mut [u8], at: usize, value: u64) {
    bytes[at..at + 8].copy_from_slice(&value.to_le_bytes());
}

/// The little-endian number of `width` bytes at `at`.
fn get(bytes: &[u8], at: usize, width: usize) -> u64 {
    bytes.iter().skip(at).take(width).rfold(0, |value, byte| value << 8 | u64::from(*byte))
}

/// The content of each item of one object and type in a tree.
fn search(root: &File, tree: u64, (object, kind): (u64, u32)) -> io::Result<Vec<Vec<u8>>> {
    let mut items = Vec::new();
    let mut from = 0;
    loop {
        // A `btrfs_ioctl_search_key`, and then a `btrfs_ioctl_search_header` before each item.
        let mut buffer = [0; 4096];
        let kinds = u64::from(kind) << 32 | u64::from(kind);
        let key = [tree, object, object, from, u64::MAX, 0, u64::MAX, kinds, 4096];
        key.into_iter().enumerate().for_each(|(n, value)| put(&mut buffer, 8 * n, value));
        call(root, TREE_SEARCH, &mut buffer)?;
        let count = get(&buffer, 64, 4);
        let mut rest = &buffer[104..];
        if count == 0 {
            return Ok(items);
        }
        for _ in 0..count {
            let length = usize::try_from(get(rest, 28, 4)).map_err(io::Error::other)?;
            from = get(rest, 16, 8) + 1;
            items.push(rest[32..32 + length].to_vec());
            rest = &rest[32 + length..];
        }
    }
}

/// In the order in which they lie on the device.
pub(crate) fn chunks(root: &File) -> io::Result<Vec<Chunk>> {
    let mut chunks = Vec::new();
    for item in search(root, CHUNK_TREE, CHUNKS)? {
        // A `btrfs_chunk` of 48 bytes, and a `btrfs_stripe` of 32 for each copy.
        let length = get(&item, 0, 8);
        let has_data = get(&item, 24, 8) & DATA != 0;
        let starts = item.get(48..).unwrap_or_default().chunks(32).map(|stripe| get(stripe, 8, 8));
        chunks.extend(starts.map(|start| Chunk { place: start..start + length, has_data }));
    }
    chunks.sort_by_key(|chunk| chunk.place.start);
    Ok(chunks)
}

/// How many deleted subvolumes still have their blocks.
pub(crate) fn uncleaned(root: &File) -> io::Result<usize> {
    Ok(search(root, ROOT_TREE, ORPHANS)?.len())
}

/// Commits, and wakes the thread that frees the blocks of deleted subvolumes.
pub(crate) fn commit(root: &File) -> io::Result<()> {
    call(root, SYNC, &mut [])
}

/// Has it use this much of its device, or with `None` all.
pub(crate) fn resize(root: &File, size: Option<u64>) -> io::Result<()> {
    let mut argument = [0; 4096];
    let size = size.map_or("max".into(), |size| size.to_string());
    argument[8..8 + size.len()].copy_from_slice(size.as_bytes());
    call(root, RESIZE, &mut argument)
}

/// Moves the data out of a chunk that is less than half full. Snapshots may have to wait for that,
/// and Btrfs can take minutes over it, so it is cancelled after `time_limit`.
pub(crate) fn compact(root: &File, time_limit: Duration) -> io::Result<()> {
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        scope.spawn(move || {
            while ended.recv_timeout(time_limit) == Err(mpsc::RecvTimeoutError::Timeout) {
                // SAFETY: the argument is a number.
                unsafe { libc::ioctl(root.as_raw_fd(), BALANCE_CONTROL, CANCEL) };
            }
        });
        let _running = running;
        balance_data(root, 50, 1)
    })
}

/// Btrfs does this by itself only some time later.
pub(crate) fn remove_empty_chunks(root: &File) -> io::Result<()> {
    balance_data(root, 0, u64::MAX)
}

/// Moves all metadata to a new chunk of the usual size.
pub(crate) fn move_metadata(root: &File) -> io::Result<()> {
    let mut argument = [0; 1024];
    put(&mut argument, 0, METADATA);
    call(root, BALANCE, &mut argument)
}

/// Empties and removes up to `limit` chunks of data that are less than `percent` full.
fn balance_data(root: &File, percent: u64, limit: u64) -> io::Result<()> {
    const BY_USAGE_AND_LIMIT: u64 = 1 << 1 | 1 << 5;
    // The flags, and of the `btrfs_balance_args` for data its `usage`, `flags` and `limit`.
    let mut argument = [0; 1024];
    for (at, value) in [(0, DATA), (24, percent), (80, BY_USAGE_AND_LIMIT), (88, limit)] {
        put(&mut argument, at, value);
    }
    call(root, BALANCE, &mut argument)
}

/// Discards the parts of the device that no chunk has, and if told to, the free space in chunks.
pub(crate) fn trim(root: &File, within_chunks: bool) -> io::Result<()> {
    // The range selects chunks, and none is in the first block.
    let mut range = [0; 24];
    put(&mut range, 8, if within_chunks { u64::MAX } else { 4096 });
    call(root, FITRIM, &mut range)
}

/// Its directory in sysfs.
pub(crate) fn settings(root: &File) -> io::Result<PathBuf> {
    let mut info = [0; 1024];
    call(root, FS_INFO, &mut info)?;
    let id = [16..20, 20..22, 22..24, 24..26, 26..32].map(|part| hex::encode(&info[part]));
    Ok(format!("/sys/fs/btrfs/{}", id.join("-")).into())
}

/// Reads a counter from `allocation/data` in sysfs, or 0 if that is unavailable.
fn figure(root: &File, name: &str) -> u64 {
    let read = || fs::read_to_string(settings(root).ok()?.join("allocation/data").join(name)).ok();
    read().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

/// The size of its data chunks.
pub(crate) fn data_capacity(root: &File) -> u64 {
    figure(root, "total_bytes")
}

/// The free space in its data chunks.
pub(crate) fn slack(root: &File) -> u64 {
    let taken = figure(root, "bytes_used") + figure(root, "bytes_may_use");
    data_capacity(root).saturating_sub(taken)
}

/// `statvfs` counts as free what has been written and is still in the page cache.
pub(crate) fn room(root: &File) -> io::Result<Room> {
    let mut room = crate::room_of(root)?;
    room.free = Size::bytes(room.free.as_bytes().saturating_sub(figure(root, "bytes_may_use")));
    Ok(room)
}
