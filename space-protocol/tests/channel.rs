//! The channel over pipes that break, at any byte.
#![allow(clippy::unwrap_used)]

use std::{io, sync::Arc};

use bytes::{Buf, BufMut};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};
use space_protocol::channel::{Channel, Link, LinkError, Listener, Payload, Stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex},
    sync::mpsc,
    time::{Duration, timeout},
};

/// Runs on a paused clock, on which a deadlock reaches the timeout at once.
fn run<T>(test: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async { timeout(Duration::from_secs(3600), test).await.expect("deadlock") })
}

/// It takes turns between payloads of its own and plain writes.
async fn send_back(stream: Stream) -> io::Result<()> {
    let mut writer = &stream;
    while let Some(mut data) = stream.next_chunk().await? {
        while data.has_remaining() {
            let mut payload = Payload::default();
            let count = payload.room().remaining_mut();
            payload.room().put((&mut data).take(count));
            stream.send(payload).await?;
            writer.write_all_buf(&mut (&mut data).take(40_000)).await?;
        }
    }
    writer.shutdown().await
}

/// A guest that echoes every stream, on each transport that it is sent.
fn echoing_guest() -> mpsc::UnboundedSender<DuplexStream> {
    let (transports, mut next) = mpsc::unbounded_channel();
    let echo = |channel: Channel| {
        tokio::spawn(async move {
            while let Some(stream) = channel.accept().await {
                tokio::spawn(send_back(stream));
            }
        });
    };
    tokio::spawn(async move {
        let mut listener = Listener::default();
        while let Some(transport) = next.recv().await {
            let _ = listener.serve(transport, echo).await;
        }
    });
    transports
}

/// A pipe that breaks once it has carried `up` bytes to the guest or `down` bytes from it.
fn brittle(guest: &mpsc::UnboundedSender<DuplexStream>, up: u64, down: u64) -> DuplexStream {
    let (host_end, near) = duplex(8192);
    let (far, guest_end) = duplex(8192);
    guest.send(guest_end).unwrap();
    tokio::spawn(async move {
        let (near_in, mut near_out) = tokio::io::split(near);
        let (far_in, mut far_out) = tokio::io::split(far);
        let mut near_in = near_in.take(up);
        let mut far_in = far_in.take(down);
        tokio::select! {
            _ = tokio::io::copy(&mut near_in, &mut far_out) => {}
            _ = tokio::io::copy(&mut far_in, &mut near_out) => {}
        }
    });
    host_end
}

fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|at| (at ^ at >> 8 ^ at >> 16 ^ length).to_le_bytes()[0]).collect()
}

async fn echo(channel: &Channel, data: &[u8]) -> io::Result<Vec<u8>> {
    let (mut reader, mut writer) = tokio::io::split(channel.open()?);
    let mut echoed = Vec::new();
    let write = async { writer.write_all(data).await.and(writer.shutdown().await) };
    tokio::try_join!(write, reader.read_to_end(&mut echoed))?;
    Ok(echoed)
}

/// Echoes streams of these lengths at once, over one link for each cut and then a sound one.
/// Returns how many links were cut.
async fn echo_through(cuts: Vec<(u64, u64)>, lengths: Vec<usize>) -> usize {
    let guest = echoing_guest();
    let channel = Link::start(brittle(&guest, u64::MAX, u64::MAX)).await.unwrap().channel().clone();
    let mut echoes = tokio::task::JoinSet::new();
    for data in lengths.into_iter().map(pattern) {
        let channel = channel.clone();
        echoes.spawn(async move { assert!(echo(&channel, &data).await.unwrap() == data) });
    }
    let mut broken = 0;
    let links = async {
        for (up, down) in cuts.into_iter().chain([(u64::MAX, u64::MAX)]) {
            let error = match Link::resume(brittle(&guest, up, down), channel.clone()).await {
                Ok(link) => link.run().await,
                Err(error) => error,
            };
            assert!(error.is_resumable(), "{error}");
            broken += 1;
        }
    };
    tokio::select! {
        _ = echoes.join_all() => {}
        () = links => panic!("the sound link broke"),
    }
    broken
}

#[test]
fn a_short_exchange_survives_a_cut_at_every_byte() {
    for cut in 0..200 {
        assert_eq!(run(echo_through(vec![(cut, u64::MAX)], vec![40, 70])), 1);
        assert_eq!(run(echo_through(vec![(u64::MAX, cut)], vec![40, 70])), 1);
    }
}

#[test]
fn a_stream_that_is_not_read_holds_up_no_other() {
    run(async {
        let link = Link::start(brittle(&echoing_guest(), u64::MAX, u64::MAX)).await.unwrap();
        let channel = link.channel().clone();
        tokio::spawn(link.run());
        let mut stuck = channel.open().unwrap();
        let flood = pattern(8 << 20);
        assert!(timeout(Duration::from_secs(1), stuck.write_all(&flood)).await.is_err());
        assert!(echo(&channel, &flood).await.unwrap() == flood);
    });
}

#[test]
fn a_recall_ends_only_what_was_lent() {
    run(async {
        let link = Link::start(brittle(&echoing_guest(), u64::MAX, u64::MAX)).await.unwrap();
        let own = link.channel().clone();
        let lent = link.channel().lend();
        tokio::spawn(link.run());
        let mut kept = own.open().unwrap();
        let mut lost = lent.open().unwrap();
        own.recall(Arc::new(io::Error::other("recalled")));
        assert_eq!(lost.read_u8().await.unwrap_err().to_string(), "recalled");
        assert_eq!(lent.open().unwrap_err().to_string(), "recalled");
        drop(lost);
        kept.write_u8(7).await.unwrap();
        assert_eq!(kept.read_u8().await.unwrap(), 7);
        assert_eq!(echo(&own.lend(), b"anew").await.unwrap(), b"anew");
    });
}

#[test]
fn a_greeting_that_is_dropped_or_answered_late_is_made_good() {
    for (dropped, delay) in [(68, 0), (0, 5)] {
        run(async {
            let (host_end, mut near) = duplex(1 << 20);
            tokio::spawn(async move {
                near.read_exact(&mut vec![0; dropped]).await?;
                tokio::time::sleep(Duration::from_secs(delay)).await;
                let guest = echoing_guest();
                let mut far = brittle(&guest, u64::MAX, u64::MAX);
                tokio::io::copy_bidirectional(&mut near, &mut far).await
            });
            let link = Link::start(host_end).await.unwrap();
            let channel = link.channel().clone();
            tokio::spawn(link.run());
            assert_eq!(echo(&channel, b"heard").await.unwrap(), b"heard");
        });
    }
}

#[test]
fn a_new_session_ends_the_old_one() {
    run(async {
        let guest = echoing_guest();
        let sound = || brittle(&guest, u64::MAX, u64::MAX);
        let old = Link::start(sound()).await.unwrap().channel().clone();
        drop(Link::start(sound()).await.unwrap());
        let error = Link::resume(sound(), old.clone()).await.unwrap_err();
        assert!(matches!(error, LinkError::SessionEnded));

        let mut stream = old.open().unwrap();
        old.close(Arc::new(error));
        let error = stream.read_u8().await.unwrap_err();
        assert_eq!(error.to_string(), "the session has ended");
    });
}

#[test]
fn a_guest_of_another_version_is_named() {
    run(async {
        let (host, mut guest) = duplex(1024);
        tokio::spawn(async move {
            let mut greeting = [0; 68];
            guest.read_exact(&mut greeting).await?;
            greeting[16] = 9;
            guest.write_all(&greeting).await?;
            std::future::pending::<io::Result<()>>().await
        });
        assert!(matches!(Link::start(host).await, Err(LinkError::Version(9))));
    });
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn streams_arrive_whole_through_any_cuts(
        cuts in vec(prop_oneof![(0..300u64, 0..300u64), (0..400_000u64, 0..400_000u64)], 1..12),
        lengths in vec(prop_oneof![0..100usize, 0..1_500_000usize], 1..5),
    ) {
        run(echo_through(cuts, lengths));
    }

    /// A serial port has no connections. A restored guest has part of an old frame behind it, and
    /// the new host has the rest of the guest's old output before it.
    #[test]
    fn a_session_starts_on_a_port_cut_at_any_byte(
        up in prop_oneof![0..200u64, 0..200_000u64],
        down in prop_oneof![0..200u64, 0..200_000u64],
    ) {
        run(async {
            let (mut port, guest_end) = duplex(1 << 20);
            echoing_guest().send(guest_end).unwrap();

            let (old_end, near) = duplex(8192);
            let old_host = tokio::spawn(async move {
                let link = Link::start(old_end).await?;
let channel = link.channel().clone();
let data = pattern(300_000);
                tokio::spawn(async move { echo(&channel, &data).await });
                Err::<(), _>(link.run().await)
            });
let (near_in, mut near_out) = tokio::io::split(near);
let (port_in, mut port_out) = tokio::io::split(&mut port);
let mut near_in = near_in.take(up);
let mut port_in = port_in.take(down);
            tokio::select! {
                _ = tokio::io::copy(&mut near_in, &mut port_out) => {}
                _ = tokio::io::copy(&mut port_in, &mut near_out) => {}
            }
            old_host.abort();

            let link = Link::start(port).await.unwrap();
let channel = link.channel().clone();
let data = pattern(100_000);
            tokio::spawn(link.run());
            assert!(echo(&channel, &data).await.unwrap() == data);
        });
    }
}

#[test]
fn a_reader_yields_though_there_is_always_more() {
    run(async {
        let guest = echoing_guest();
        let link = Link::start(brittle(&guest, u64::MAX, u64::MAX)).await.unwrap();
        let mut stream = link.channel().open().unwrap();
        tokio::spawn(link.run());
        stream.write_all(&[0; 10_000]).await.unwrap();
        // The clock moves only once all of it is back.
        tokio::time::sleep(Duration::from_secs(1)).await;
        let other = tokio::spawn(async {});
        for _ in 0..10_000 {
            stream.read_u8().await.unwrap();
        }
        assert!(other.is_finished());
    });
}
