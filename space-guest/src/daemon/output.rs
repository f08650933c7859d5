//! One output of a process: its latest bytes, and the readers that follow it by offset.
//!
//! The process waits for its fastest reader, as it would on a pipe, and for any that is lossless.
//! Another reader, or one that comes late, is told how much it missed. With no reader the process
//! runs on. A spooled output is kept on the disk too, and waits for nobody while that has room.

use std::{
    collections::{HashMap, VecDeque},
    fs::File,
    io,
    os::unix::fs::FileExt,
};

use bytes::Bytes;
use space_protocol::packet::CHUNK;
use tokio::sync::watch;

use crate::fd::Fd;

/// How much of each output is kept.
const CAPACITY: usize = 1 << 20;
/// More than the kernel holds for a terminal.
const TERMINAL_BUFFERS: u64 = 256 << 10;
/// Stands for the reader that the host is about to attach.
const EXPECTED: u64 = 0;

#[derive(Default)]
struct State {
    kept: VecDeque<u8>,
    end: u64,
    ended: bool,
    closed: bool,
    /// Where each reader is, and whether it is lossless.
    readers: HashMap<u64, (u64, bool)>,
    last_reader: u64,
    spool: Option<File>,
    /// How much the spool has. It stops for good when a write fails.
    spooled: u64,
}

impl State {
    fn has_room(&self) -> bool {
        let near = |at: u64| self.end.saturating_sub(at) <= (CAPACITY - CHUNK) as u64;
        let readers = || self.readers.values();
        self.spool.is_some() && self.spooled == self.end
            || readers().map(|(at, _)| *at).max().is_none_or(near)
                && readers().all(|(at, lossless)| !lossless || near(*at))
    }

    fn append(&mut self, data: &[u8]) {
        let spool = self.spool.as_ref().filter(|_| self.spooled == self.end);
        if spool.is_some_and(|spool| spool.write_all_at(data, self.end).is_ok()) {
            self.spooled += data.len() as u64;
        }
        self.kept.drain(..(self.kept.len() + data.len()).saturating_sub(CAPACITY));
        self.kept.extend(data);
        self.end += data.len() as u64;
    }

    fn read_spool(&self, offset: u64) -> Option<Piece> {
        let length = self.spooled.checked_sub(offset).filter(|length| *length > 0)?;
        let mut data = vec![0; usize::try_from(length).map_or(CHUNK, |length| length.min(CHUNK))];
        self.spool.as_ref()?.read_exact_at(&mut data, offset).ok()?;
        Some(Piece::Data(data.into()))
    }

    fn read(&self, offset: u64) -> Option<Piece> {
        let behind = self.end.checked_sub(offset).filter(|behind| *behind > 0)?;
        let Some(start) = self.kept.len().checked_sub(behind.try_into().ok()?) else {
            return self.read_spool(offset).or(Some(Piece::Gap(behind - self.kept.len() as u64)));
        };
        let (front, back) = self.kept.as_slices();
        let rest = if start < front.len() { &front[start..] } else { &back[start - front.len()..] };
        Some(Piece::Data(Bytes::copy_from_slice(&rest[..rest.len().min(CHUNK)])))
    }
}

pub(crate) enum Piece {
    Data(Bytes),
    Gap(u64),
}

#[derive(Clone)]
pub(crate) struct Output(watch::Sender<State>);

impl Output {
    pub(crate) fn written(&self) -> u64 {
        self.0.borrow().end
    }

    /// Collects from `source` until `exited`. With `expect_reader`, nothing is overwritten before
    /// the first reader comes or [`Self::expect_no_reader`] is called.
    pub(crate) fn collect(
        source: Option<Fd>,
        spool: Option<File>,
        expect_reader: bool,
        exited: impl Future<Output = ()> + Send + 'static,
    ) -> Self {
        let readers = expect_reader.then_some((EXPECTED, (0, true))).into_iter().collect();
        let state = State { ended: source.is_none(), readers, spool, ..State::default() };
        let output = Self(watch::Sender::new(state));
        if let Some(source) = source {
            tokio::spawn(output.clone().pump(source, exited));
        }
        output
    }

    async fn pump(self, mut source: Fd, exited: impl Future<Output = ()>) {
        let mut changes = self.0.subscribe();
        let open = tokio::select! {
            () = async { _ = changes.wait_for(|state| state.closed).await } => false,
            () = async { while self.take(&source, true).await.is_some() {} } => false,
            () = exited => true,
        };
        // A background job may hold the other end and keep writing. The process's own output is
        // what the kernel has buffered by now.
        let mut left = match open {
            // A terminal counts only the first of its buffers.
            true if rustix::termios::isatty(&source) => TERMINAL_BUFFERS,
            true => rustix::io::ioctl_fionread(&source).unwrap_or(0),
            false => 0,
        };
        while left > 0 {
            let Some(count) = self.take(&source, false).await else { break };
            left = left.saturating_sub(count as u64);
        }
        self.0.send_modify(|state| state.ended = true);
        drop((self, changes));
        if open {
            // Closing would kill that job with SIGPIPE.
            let _ = tokio::io::copy(&mut source, &mut tokio::io::sink()).await;
        }
    }

    /// Moves one chunk from `source`. `None` means that it has ended or, without `wait`, is empty.
    async fn take(&self, source: &Fd, wait: bool) -> Option<usize> {
        thread_local! {
            static BUFFER: std::cell::RefCell<Vec<u8>> = vec![0; CHUNK].into();
        }
        loop {
            tokio::task::coop::consume_budget().await;
            if wait {
                source.readable().await.ok()?;
            }
            self.0.subscribe().wait_for(State::has_room).await.ok()?;
            let read = BUFFER.with_borrow_mut(|buffer| {
                let count = match wait {
                    true => source.try_read(buffer)?,
                    false => rustix::io::read(source, &mut buffer[..])?,
                };
                self.0.send_modify(|state| state.append(&buffer[..count]));
                io::Result::Ok(count)
            });
            match read {
                Err(error) if wait && error.kind() == io::ErrorKind::WouldBlock => {}
                read => return read.ok().filter(|count| *count > 0),
            }
        }
    }

    pub(crate) fn expect_no_reader(&self) {
        self.0.send_if_modified(|state| state.readers.remove(&EXPECTED).is_some());
    }

    pub(crate) fn close(&self) {
        self.0.send_modify(|state| state.closed = true);
    }

    /// The memory that this output holds.
    pub(crate) fn kept(&self) -> usize {
        self.0.borrow().kept.len()
    }

    pub(crate) fn reader(&self, offset: u64, lossless: bool) -> Reader {
        let mut id = 0;
        self.0.send_modify(|state| {
            state.last_reader += 1;
            id = state.last_reader;
            state.readers.remove(&EXPECTED);
            state.readers.insert(id, (offset, lossless));
        });
        Reader { output: self.clone(), id, offset }
    }
}

pub(crate) struct Reader {
    output: Output,
    id: u64,
    offset: u64,
}

impl Reader {
    /// The next piece, or `None` at the end. Nothing is lost if the future is dropped.
    pub(crate) async fn next(&mut self) -> Option<Piece> {
        let mut changes = self.output.0.subscribe();
        let ready = changes.wait_for(|state| state.ended || state.end > self.offset);
        let piece = ready.await.ok()?.read(self.offset)?;
        self.offset += match &piece {
            Piece::Data(data) => data.len() as u64,
            Piece::Gap(bytes) => *bytes,
        };
        self.output.0.send_modify(|state| {
            _ = state.readers.entry(self.id).and_modify(|reader| reader.0 = self.offset)
        });
        Some(piece)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.output.0.send_modify(|state| _ = state.readers.remove(&self.id));
    }
}
