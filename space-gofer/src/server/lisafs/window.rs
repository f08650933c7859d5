//! Memory that gVisor and the server share, and in which they take turns: a request, and then its reply.
//! gVisor calls this flipcall.

use std::{
    io,
    os::fd::OwnedFd,
    ptr::{self, NonNull},
    sync::atomic::{AtomicU32, Ordering},
};

use rustix::{
    fs::{MemfdFlags, SealFlags},
    mm::{MapFlags, ProtFlags},
    thread::futex,
};

use super::MAX_MESSAGE;

/// It has whose turn it is, and then the length of the packet.
const HEADER: usize = 16;
pub(super) const SIZE: usize = MAX_MESSAGE as usize + 4096;

const CLIENTS_TURN: u32 = 0;
const SERVERS_TURN: u32 = 1;

/// It is never unmapped, as gVisor keeps its few windows until it ends.
pub(super) struct Window(NonNull<u8>);

// SAFETY: the mapping belongs to the process, and not to a thread.
unsafe impl Send for Window {}

impl Window {
    /// Also returns the file that gVisor is to map.
    pub(super) fn new() -> io::Result<(Self, OwnedFd)> {
        let file = rustix::fs::memfd_create("window", MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, SIZE as u64)?;
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so the mapping replaces no other.
        let start =
            unsafe { rustix::mm::mmap(ptr::null_mut(), SIZE, access, MapFlags::SHARED, &file, 0) }?;
        Ok((Self(NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?), file))
    }

    fn word(&self, index: usize) -> &AtomicU32 {
        // SAFETY: the header is aligned, stays mapped, and is used only through atomics.
        unsafe { self.0.cast::<AtomicU32>().add(index).as_ref() }
    }

    /// Waits for a packet, and copies it, as gVisor could change it. Returns false once gVisor has hung up.
    pub(super) fn receive(&self, packet: &mut Vec<u8>) -> bool {
        let turn = self.word(0);
        while turn.load(Ordering::Acquire) == CLIENTS_TURN {
            let _ = futex::wait(turn, futex::Flags::empty(), CLIENTS_TURN, None);
        }
        let length = (self.word(1).load(Ordering::Relaxed) as usize).min(SIZE - HEADER);
        packet.clear();
        packet.reserve(length);
        // SAFETY: both have `length` bytes, and any value of those is valid.
        unsafe {
            self.0.add(HEADER).as_ptr().copy_to_nonoverlapping(packet.as_mut_ptr(), length);
            packet.set_len(length);
        }
        turn.load(Ordering::Relaxed) == SERVERS_TURN
    }

    pub(super) fn send(&self, packet: &[u8]) {
        let length = packet.len().min(SIZE - HEADER);
        // SAFETY: both have `length` bytes, and no reference to the window's exists.
        unsafe { self.0.add(HEADER).as_ptr().copy_from_nonoverlapping(packet.as_ptr(), length) };
        self.word(1).store(length.try_into().unwrap_or(0), Ordering::Relaxed);
        let turn = self.word(0);
        let _ =
            turn.compare_exchange(SERVERS_TURN, CLIENTS_TURN, Ordering::Release, Ordering::Relaxed);
        let _ = futex::wake(turn, futex::Flags::empty(), 1);
    }
}
