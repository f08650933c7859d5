//! LISAFS, the protocol in which gVisor asks for files. Its definition is `pkg/lisafs` in gVisor's source.
//!
//! Requests come on a socket, and in the windows that gVisor asks for there. Each of those has a thread.

mod calls;
mod handles;
mod window;
mod wire;

use std::{
    io::{self, IoSlice, Read, Write},
    mem::MaybeUninit,
    os::{fd::AsFd, unix::net::UnixStream},
    thread,
};

use bytes::BufMut;
use rustix::{
    io::Errno,
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags},
};

pub(crate) use self::calls::Server;
use self::window::Window;
use crate::{fields::Fields, shared::Shared};

const MAX_MESSAGE: u32 = 1 << 20;
const MAX_WINDOWS: usize = 4;
const ERROR: u16 = 0;

/// On the socket, a message follows its length, its number and two zeros. In a window it lacks the length.
const SOCKET_HEADER: usize = 8;
const WINDOW_HEADER: usize = 4;

/// Appends the reply's number, two zeros and the reply.
fn answer(shared: &Shared, call: u16, request: &[u8], reply: &mut Vec<u8>) {
    let start = reply.len();
    reply.put_u32_le(call.into());
    if call == calls::SYNC {
        if shared.with(|server| server.needs_commit(request)) {
            shared.commit();
        }
        return;
    }
    let mut outcome = shared.with(|server| server.answer(call, request, reply));
    // Other requests hold a lock of gVisor's, without which it closes nothing.
    let can_wait = matches!(call, calls::WRITE | calls::ALLOCATE);
    if outcome == Err(Errno::NOSPC) && can_wait {
        shared.wait_for_closes();
        outcome = shared.with(|server| {
            server.wants_closes = false;
            server.answer(call, request, reply)
        });
    }
    if let Err(errno) = outcome {
        reply.truncate(start);
        reply.put_u32_le(ERROR.into());
        reply.put_i32_le(errno.raw_os_error());
    }
}

/// Serves gVisor until it ends.
pub(crate) fn serve(mut socket: UnixStream, shared: &'static Shared) -> io::Result<()> {
    let mut request = Vec::new();
    let mut reply = Vec::new();
    let mut windows = 0;
    loop {
        let mut header = [0; SOCKET_HEADER];
        socket.read_exact(&mut header)?;
        let call = header.u16_at(4);
        request.resize(header.u32_at(0).min(MAX_MESSAGE) as usize, 0);
        socket.read_exact(&mut request)?;
        if call == calls::CHANNEL && windows < MAX_WINDOWS {
            windows += 1;
            open_window(&socket, shared)?;
            continue;
        }
        reply.clear();
        reply.put_u32_le(0);
        answer(shared, call, &request, &mut reply);
        let length = u32::try_from(reply.len() - SOCKET_HEADER).map_err(io::Error::other)?;
        reply.set_u32(0, length);
        socket.write_all(&reply)?;
    }
}

fn open_window(socket: &UnixStream, shared: &'static Shared) -> io::Result<()> {
    let (window, file) = Window::new()?;
    // gVisor wants a socket on which replies could bring descriptors. None does.
    let (unused, _) = UnixStream::pair()?;
    let mut reply = Vec::new();
    reply.put_u32_le(16);
    reply.put_u32_le(calls::CHANNEL.into());
    reply.put_u64_le(0);
    reply.put_u64_le(window::SIZE as u64);
    let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut ancillary = SendAncillaryBuffer::new(&mut room);
    let descriptors = [file.as_fd(), unused.as_fd()];
    ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(&reply)], &mut ancillary, SendFlags::empty())?;
    thread::Builder::new().spawn(move || serve_window(&window, shared)).map(drop)
}

fn serve_window(window: &Window, shared: &Shared) {
    let mut request = Vec::new();
    let mut reply = Vec::new();
    // Each side begins with its options, of which there are none.
    window.receive(&mut request);
    window.send(b"{}\n");
    while window.receive(&mut request) && request.len() >= WINDOW_HEADER {
        reply.clear();
        answer(shared, request.u16_at(0), &request[WINDOW_HEADER..], &mut reply);
        window.send(&reply);
    }
}
