//! A call as seen from a thread of its own, which can change its user and block on a disk.

use std::{
    fs::File,
    io::{self, Read, Write},
};

use bytes::{Buf, BufMut};
use space_protocol::{
    message::Reply,
    packet::{self, CHUNK, Lane},
};
use tokio::{io::AsyncReadExt, runtime::Handle, sync::oneshot};

use crate::{Result, call::Call};

/// Reading gives the host's data, and writing sends data to it.
pub(crate) struct Blocking {
    pub(crate) call: Call,
    pub(crate) runtime: Handle,
}

impl Blocking {
    pub(crate) async fn serve(
        call: Call,
        perform: impl FnOnce(&mut Self) -> Result<Reply> + Send + 'static,
    ) {
        let runtime = Handle::current();
        let (give, take) = oneshot::channel();
        let thread = std::thread::Builder::new().spawn(move || {
            let Ok(call) = take.blocking_recv() else { return };
            let mut call = Self { call, runtime };
            let outcome = perform(&mut call);
            call.runtime.block_on(call.call.conclude(outcome));
        });
        match thread {
            Ok(_) => drop(give.send(call)),
            Err(error) => call.conclude(Err(error.into())).await,
        }
    }

    pub(crate) fn reply(&mut self, reply: Reply) -> io::Result<()> {
        self.runtime.block_on(self.call.reply(reply))
    }

    /// Sends up to `most` bytes of a file, which the kernel puts straight into the frames.
    pub(crate) fn send_file(&mut self, file: &File, mut most: u64) -> io::Result<()> {
        let mut read = |room: &mut dyn BufMut| {
            // SAFETY: `read` only writes to the room, so nothing in it becomes uninitialized.
            let spare = unsafe { room.chunk_mut().as_uninit_slice_mut() };
            let wanted = spare.len().min(most.try_into().unwrap_or(usize::MAX));
            let count = rustix::io::read(file, &mut spare[..wanted])?.0.len();
            // SAFETY: the kernel has just written this many bytes.
            unsafe { room.advance_mut(count) };
            most -= count as u64;
            Ok(())
        };
        while let Some(packet) = packet::prepare_data(Lane::Main, &mut read)? {
            self.runtime.block_on(self.call.0.send(packet))?;
        }
        Ok(())
    }

    /// Writes all of the host's data to a file, straight from the frames.
    pub(crate) fn receive_file(&mut self, mut file: &File) -> io::Result<()> {
        while let Some(mut data) = self.runtime.block_on(self.call.0.next_chunk())? {
            while data.has_remaining() {
                file.write_all(data.chunk())?;
                data.advance(data.chunk().len());
            }
        }
        Ok(())
    }
}

impl Read for Blocking {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.runtime.block_on(self.call.0.read(buffer))
    }
}

impl Write for Blocking {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let data = &data[..data.len().min(4 * CHUNK)];
        self.runtime.block_on(self.call.send(Lane::Main, data)).map(|()| data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
