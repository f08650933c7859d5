//! What a stream can carry to the host. A message that is understood is sent on as the same message.
#![no_main]
#![allow(clippy::unwrap_used)]

use futures::FutureExt;
use serde::{Serialize, de::DeserializeOwned};
use space_protocol::{
    message::{Outbound, Reply, Request},
    packet::{self, Packet},
};

fn check<M: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug>(body: &[u8]) {
    let framed = [&[0][..], &u32::try_from(body.len()).unwrap().to_le_bytes(), body].concat();
    for mut stream in [body, &framed] {
        while let Ok(packet) = packet::receive::<M>(&mut stream).now_or_never().unwrap() {
            let Packet::Message(message) = &packet else { continue };
            let mut again = Vec::new();
            packet::send(&mut again, message).now_or_never().unwrap().unwrap();
            assert_eq!(packet::receive(&mut &again[..]).now_or_never().unwrap().unwrap(), packet);
        }
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    check::<Reply>(data);
    check::<Outbound>(data);
    // A server reads these from its clients.
    check::<Request>(data);
    if let Ok((updates, _)) = space_git::updates(&mut &*data).now_or_never().unwrap() {
        // A commit goes on Git's command line.
        assert!(updates.iter().all(|(_, commit)| hex::decode(commit.as_str()).is_ok()));
    }
});
