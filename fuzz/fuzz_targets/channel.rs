//! Sits between the host's and the guest's end of a channel. However the transport is delayed and
//! cut, each stream delivers all its bytes in order. Whatever is forged, the host holds a window at most.
#![no_main]
#![allow(clippy::unwrap_used)]

use std::{
    cell::RefCell,
    io,
    pin::pin,
    sync::{Arc, LazyLock},
};

use arbitrary::Arbitrary;
use futures::FutureExt;
use space_fuzz::TOKIO;
use space_protocol::channel::{Channel, Link, LinkError, Listener, Stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    sync::mpsc::{UnboundedReceiver, unbounded_channel},
};

const WINDOW: usize = 512 << 10;
const HOST: usize = 0;
const GUEST: usize = 1;
const PERIOD: usize = 251;
static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| (0..251).cycle().take(2 * WINDOW).collect());

#[derive(Arbitrary, Debug)]
enum Step<'a> {
    Open { by_guest: bool },
    Write { pipe: u8, length: u16 },
    Read { pipe: u8, length: u16 },
    Move { from_guest: bool, length: u16 },
    Cut,
    Probe,
    // After any of the rest, bytes may be lost.
    Drop { pipe: u8 },
    Recall,
    Forge { kind: u8, stream: u8, payload: &'a [u8], repeats: u8 },
    Flood { stream: u8, length: u16, repeats: u8 },
    Noise(&'a [u8]),
}

struct Pipe {
    stream: Stream,
    written: usize,
    read: usize,
}

type Ends = RefCell<[Option<Channel>; 2]>;

async fn host(mut transports: UnboundedReceiver<DuplexStream>, ends: &Ends) {
    let mut link = Link::start(transports.recv().await.unwrap()).await;
    let channel = link.as_ref().unwrap().channel().clone();
    channel.admit(8);
    ends.borrow_mut()[HOST] = Some(channel.clone());
    loop {
        let error = match link {
            Ok(link) => link.run().await,
            Err(error) => error,
        };
        if !error.is_resumable() {
            channel.close(Arc::new(error));
            return std::future::pending().await;
        }
        link = Link::resume(transports.recv().await.unwrap(), channel.clone()).await;
    }
}

async fn guest(mut transports: UnboundedReceiver<DuplexStream>, ends: &Ends) {
    let mut listener = Listener::default();
    while let Some(transport) = transports.recv().await {
        _ = listener.serve(transport, |channel| ends.borrow_mut()[GUEST] = Some(channel)).await;
    }
}

/// Moves up to `length` bytes away from one side, and returns them.
fn carry(wires: &mut [DuplexStream; 2], from: usize, length: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(length);
    _ = wires[from].read_buf(&mut bytes).now_or_never();
    _ = wires[1 - from].write_all(&bytes).now_or_never();
    bytes
}

impl Pipe {
    fn read(&mut self, length: usize, is_honest: bool) -> usize {
        let mut bytes = Vec::with_capacity(length);
        let outcome = self.stream.read_buf(&mut bytes).now_or_never();
        assert!(bytes.len() <= WINDOW);
        if is_honest {
            outcome.transpose().unwrap();
            assert!(bytes == PATTERN[self.read % PERIOD..][..bytes.len()]);
        }
        self.read += bytes.len();
        bytes.len()
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step<'_>>| {
    let _context = TOKIO.enter();
    let ends = Ends::default();
    let [(to_host, hosts), (to_guest, guests)] = [unbounded_channel(), unbounded_channel()];
    let connect = || {
        [&to_host, &to_guest].map(|side| {
            let (ours, theirs) = duplex(64 << 20);
            _ = side.send(theirs);
            ours
        })
    };
    let mut both = pin!(futures::future::join(host(hosts, &ends), guest(guests, &ends)));
    let mut turn = || assert!((&mut both).now_or_never().is_none());
    let mut wires = connect();
    let [_, answer] = [HOST, GUEST].map(|side| (turn(), carry(&mut wires, side, 100)).1);
    turn();
    let tag = &answer[52..60];
    let channels = ends.take().map(Option::unwrap);
    let frame = |kind: u8, stream: u8, payload: &[u8]| {
        let length = u32::try_from(payload.len()).unwrap().to_le_bytes();
        [&[kind % 9, stream, 0, 0, 0][..], &length, payload, tag].concat()
    };

    let mut pipes = Vec::<Pipe>::new();
    let mut is_honest = true;
    let mut guests = 0;
    let accept = |pipes: &mut Vec<Pipe>| {
        for channel in &channels {
            while let Some(Some(stream)) = channel.accept().now_or_never() {
                pipes.push(Pipe { stream, written: 0, read: 0 });
            }
        }
    };
    for step in steps.into_iter().take(400) {
        let count = pipes.len().max(1);
        let mut forged = Vec::new();
        match step {
            Step::Open { by_guest } => {
                guests += usize::from(by_guest);
                is_honest &= guests <= 8;
                let opened = channels[usize::from(by_guest)].lend().open();
                pipes.extend(opened.ok().map(|stream| Pipe { stream, written: 0, read: 0 }));
            }
            Step::Write { pipe, length } => {
                if let Some(pipe) = pipes.get_mut(usize::from(pipe) % count) {
                    let data = &PATTERN[pipe.written % PERIOD..][..length.into()];
                    let written = pipe.stream.write(data).now_or_never().and_then(io::Result::ok);
                    pipe.written += written.unwrap_or(0);
                }
            }
            Step::Read { pipe, length } => {
                let pipe = pipes.get_mut(usize::from(pipe) % count);
                _ = pipe.map(|pipe| pipe.read(usize::from(length) + 1, is_honest));
            }
            Step::Move { from_guest, length } => {
                _ = carry(&mut wires, from_guest.into(), usize::from(length) + 1);
            }
            Step::Cut => wires = connect(),
            Step::Probe => _ = channels[HOST].probe_silence(),
            Step::Drop { pipe } => {
                is_honest = false;
                _ = (!pipes.is_empty()).then(|| pipes.remove(usize::from(pipe) % count));
            }
            Step::Recall => {
                is_honest = false;
                channels[HOST].recall(Arc::new(LinkError::SessionEnded));
            }
            Step::Forge { kind, stream, payload, repeats } => {
                forged = frame(kind, stream, payload).repeat(usize::from(repeats) + 1);
            }
            Step::Flood { stream, length, repeats } => {
                forged = frame(2, stream, &PATTERN[..length.into()]).repeat((repeats % 16).into());
            }
            Step::Noise(bytes) => forged = bytes.to_vec(),
        }
        is_honest &= forged.is_empty();
        _ = wires[HOST].write_all(&forged).now_or_never();
        turn();
        accept(&mut pipes);
    }
    loop {
        let read: usize = pipes.iter_mut().map(|pipe| pipe.read(WINDOW + 1, is_honest)).sum();
        let moved = [HOST, GUEST].map(|side| (turn(), carry(&mut wires, side, WINDOW).len()).1);
        turn();
        accept(&mut pipes);
        if read == 0 && moved == [0, 0] {
            break;
        }
    }
    let total = |count: fn(&Pipe) -> usize| pipes.iter().map(count).sum::<usize>();
    assert!(!is_honest || total(|pipe| pipe.written) == total(|pipe| pipe.read));
});
