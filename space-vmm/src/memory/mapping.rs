//! A guest's memory in its VMM's process: where that is, which pages are touched, and their content.

use std::{
    fs::{self, File},
    io,
    ops::{ControlFlow, Range},
    os::unix::fs::FileExt,
};

use rustix::thread::CapabilitySet;

use super::{Changes, Image, PAGE, PageNumber, Pages, offset_of, pages_in, runs};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FROM_FILE: u64 = 1 << 61;
/// How many pages are looked up at once.
const STRIDE: PageNumber = 1 << 13;

/// Whether Yama lets this process write to the memory of one that it has started.
pub(crate) fn may_write_to_children() -> bool {
    let can_trace =
        |it: rustix::thread::CapabilitySets| it.effective.contains(CapabilitySet::SYS_PTRACE);
    match fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default().trim() {
        "3" => false,
        "2" => rustix::thread::capabilities(None).is_ok_and(can_trace),
        _ => true,
    }
}

/// The most memory that the process `pid` has had at one time, in bytes.
pub(crate) fn peak_resident(pid: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    Some(line.split_whitespace().next()?.parse::<u64>().ok()? << 10)
}

/// A private mapping of part of a base.
#[derive(Clone, Debug)]
struct Mapping {
    address: u64,
    pages: Range<PageNumber>,
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let (range, rest) = line.split_once(" rw-p ")?;
        let (start, end) = range.split_once('-')?;
        let (offset, _) = rest.split_once(' ')?;
        let [start, end, offset] =
            [start, end, offset].map(|hex| u64::from_str_radix(hex, 16).ok());
        let pages = pages_in(offset?)..pages_in(offset?.checked_add(end? - start?)?);
        line.trim_end_matches(" (deleted)")
            .ends_with("/memory")
            .then_some(Self { address: start?, pages })
    }

    fn address_of(&self, page: PageNumber) -> u64 {
        self.address + offset_of(page - self.pages.start)
    }
}

/// A page that the process has in its page table, or in swap.
#[derive(Clone, Copy, Debug)]
pub(super) struct Touched {
    pub(super) page: PageNumber,
    /// Whether the process has a copy of its own.
    pub(super) is_written: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct GuestMemory {
    pid: u32,
    size: u64,
    /// In the order of their pages.
    mappings: Vec<Mapping>,
}

impl GuestMemory {
    /// What the process `pid` has mapped of a base of `size` bytes. This blocks.
    pub(crate) fn of(pid: u32, size: u64) -> io::Result<Self> {
        let maps = fs::read(format!("/proc/{pid}/maps"))?;
        let mut mappings =
            Vec::from_iter(String::from_utf8_lossy(&maps).lines().filter_map(Mapping::parse));
        mappings.retain(|it| it.pages.end <= pages_in(size));
        mappings.sort_by_key(|it| it.pages.start);
        Ok(Self { pid, size, mappings })
    }

    /// The same, unless a page is not mapped exactly once.
    pub(crate) fn whole(pid: u32, size: u64) -> io::Result<Self> {
        let memory = Self::of(pid, size)?;
        let follow = |end, it: &Mapping| (it.pages.start == end).then_some(it.pages.end);
        match memory.mappings.iter().try_fold(0, follow) == Some(pages_in(size)) {
            true => Ok(memory),
            false => Err(io::Error::other("the VMM has not mapped the guest's memory")),
        }
    }

    pub(crate) fn all_pages(&self) -> Vec<PageNumber> {
        (0..pages_in(self.size)).collect()
    }

    /// The pages of which the process has its own copy, in order. This blocks.
    pub(crate) fn written_pages(&self) -> io::Result<Vec<PageNumber>> {
        let mut pages = Vec::new();
        self.scan(|it| {
            pages.extend(it.is_written.then_some(it.page));
            ControlFlow::Continue(())
        })?;
        Ok(pages)
    }

    /// Visits the pages that have been touched, in order. This blocks.
    pub(super) fn scan(&self, mut visit: impl FnMut(Touched) -> ControlFlow<()>) -> io::Result<()> {
        let table = File::open(format!("/proc/{}/pagemap", self.pid))?;
        let mut entries = vec![0; STRIDE as usize * 8];
        for mapping in &self.mappings {
            for first in mapping.pages.clone().step_by(STRIDE as usize) {
                let entries = &mut entries[..(mapping.pages.end - first).min(STRIDE) as usize * 8];
                table.read_exact_at(entries, mapping.address_of(first) / PAGE as u64 * 8)?;
                for (entry, page) in entries.as_chunks().0.iter().zip(first..) {
                    let entry = u64::from_ne_bytes(*entry);
                    let touched = Touched { page, is_written: entry & FROM_FILE == 0 };
                    if entry & (PRESENT | SWAPPED) != 0 && visit(touched).is_break() {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    /// Writes the log of `image`, but for the pages in `except`, and shows `written` what that was.
    /// This blocks.
    pub(crate) fn write_log(
        &self,
        image: &Image,
        except: &Range<PageNumber>,
        mut written: impl FnMut(&[PageNumber], &[u8]),
    ) -> io::Result<()> {
        image.for_each_logged(|pages, mut content| {
            for pages in pages.chunk_by(|a, b| except.contains(a) == except.contains(b)) {
                let (part, rest) = content.split_at(pages.len() * PAGE);
                content = rest;
                if !except.contains(&pages[0]) {
                    self.write(pages, part).map(|()| written(pages, part))?;
                }
            }
            Ok(())
        })
    }

    /// The same for all of `changes`.
    pub(crate) fn write_changes(
        &self,
        changes: &Changes,
        mut written: impl FnMut(&[PageNumber], &[u8]),
    ) -> io::Result<()> {
        changes.for_each_batch(&changes.list()?, |pages, content| {
            self.write(pages, content).map(|()| written(pages, content))
        })
    }

    fn write(&self, pages: &[PageNumber], content: &[u8]) -> io::Result<()> {
        let theirs = self.ranges(pages)?;
        let ours =
            libc::iovec { iov_base: content.as_ptr().cast_mut().cast(), iov_len: content.len() };
        let pid = self.pid.cast_signed();
        // SAFETY: the call only reads `content`, and the other addresses are not this process's.
        let count = unsafe {
            libc::process_vm_writev(pid, &ours, 1, theirs.as_ptr(), theirs.len() as u64, 0)
        };
        check_copied(count, content.len())
    }

    /// Where `pages` are in the process.
    fn ranges(&self, pages: &[PageNumber]) -> io::Result<Vec<libc::iovec>> {
        let mut ranges = Vec::new();
        for mut run in runs(pages) {
            while let [first, ..] = *run {
                let mapping = self.mappings.iter().find(|it| it.pages.contains(&first));
                let mapping = mapping.ok_or(io::ErrorKind::AddrNotAvailable)?;
                let count = run.len().min((mapping.pages.end - first) as usize);
                let iov_base = mapping.address_of(first) as *mut _;
                ranges.push(libc::iovec { iov_base, iov_len: count * PAGE });
                run = &run[count..];
            }
        }
        Ok(ranges)
    }
}

/// `/proc/PID/mem` would copy twice.
impl Pages for GuestMemory {
    fn read(&self, pages: &[PageNumber], buffer: &mut [u8]) -> io::Result<()> {
        let theirs = self.ranges(pages)?;
        let ours = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
        let pid = self.pid.cast_signed();
        // SAFETY: the call writes only to `buffer`, and the other addresses are not this process's.
        let count = unsafe {
            libc::process_vm_readv(pid, &ours, 1, theirs.as_ptr(), theirs.len() as u64, 0)
        };
        check_copied(count, buffer.len())
    }
}

fn check_copied(count: isize, wanted: usize) -> io::Result<()> {
    match usize::try_from(count) {
        Ok(count) if count == wanted => Ok(()),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}
