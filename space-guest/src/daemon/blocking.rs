//! A call as seen from a thread of its own, which can change its user and block on a disk.

use std::io::{self, Read, Write};

use space_protocol::{
    message::Reply,
    packet::{CHUNK, Lane},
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

/// Copies in pieces large enough that changing threads costs little.
pub(crate) fn copy(from: impl Read, mut to: impl Write) -> io::Result<()> {
    io::copy(&mut io::BufReader::with_capacity(4 * CHUNK, from), &mut to).map(drop)
}
