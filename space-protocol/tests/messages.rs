//! Released daemons live on in checkpoints, so these messages must be understood for good.
#![allow(clippy::unwrap_used)]

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;
use space_protocol::{
    message::{Outbound, Reply, Request},
    packet::{self, Lane, Packet},
};

const REQUESTS: &str = r#"
{"Awaken": {"time": {"secs": 1, "nanos": 2}, "entropy": [3], "hostname": "h", "machine_id": "m"}}
{"CatchUp": {"secs": 1, "nanos": 2}}
"Sync"
"FreeRanges"
"Activity"
{"Awaken": {"time": {"secs": 1, "nanos": 2}, "entropy": [3], "hostname": "h", "machine_id": "m", "frozen": true}}
{"Awaken": {"time": {"secs": 1, "nanos": 2}, "entropy": [3], "hostname": "h", "machine_id": "m", "trust": {"own": "o", "public": "p"}}}
{"Spawn": {"keep_awake": true}}
{"File": {"actor": {}, "path": [47], "call": "Survey"}}
{"Spawn": {"argv": [[97]], "env": [[[75], [86]]], "actor": {"user": "u", "cwd": [47]}, "stdin": true,
    "stdout": true, "stderr": true, "collect": true, "detached": true, "timeout": {"secs": 1, "nanos": 2}}}
{"Follow": {"id": 1, "from": {"stdout": 2, "stderr": 3}}}
{"Input": {"id": 1, "close_on_drop": true}}
{"Send": {"id": 1}}
{"Spawn": {"kill_on_drop": true, "terminal": {"rows": 1, "columns": 2}, "spool": true}}
{"Follow": {"id": 1, "from": {}, "lossless": true}}
{"Resize": {"id": 1, "window": {"rows": 1, "columns": 2}}}
{"CloseOutput": {"id": 1, "lane": "Main"}}
"Processes"
{"Connect": 80}
{"File": {"actor": {}, "path": [47], "call": {"Stat": {"follow": true}}}}
{"File": {"actor": {}, "path": [47], "call": "List"}}
{"File": {"actor": {}, "path": [47], "call": {"MakeDirectory": {"owner": "u"}}}}
{"File": {"actor": {}, "path": [47], "call": {"Rename": [47]}}}
{"File": {"actor": {}, "path": [47], "call": {"Remove": {"recursive": true}}}}
{"File": {"actor": {}, "path": [47], "call": {"Symlink": [47]}}}
{"File": {"actor": {}, "path": [47], "call": {"SetMode": 420}}}
{"File": {"actor": {}, "path": [47], "call": "Pack"}}
{"File": {"actor": {}, "path": [47], "call": {"Unpack": {"owner": "u", "mode": 420}}}}
{"File": {"actor": {}, "path": [47], "call": {"Watch": {"recursive": true}}}}
{"Signal": {"id": 1, "signal": 9}}
{"File": {"actor": {}, "path": [47], "call": {"Read": {"offset": 1, "length": 2}}}}
{"File": {"actor": {}, "path": [47], "call": {"Write": {"mode": 420}}}}
"#;

const REPLIES: &str = r#"
"Done"
"Ready"
{"Ranges": [[4096, 8192]]}
{"Activity": {"cpu": {"secs": 1, "nanos": 2}, "keep_awake": true}}
{"Failed": {"errno": 2, "message": "m"}}
{"Started": {"id": 1, "pid": 2}}
{"Gap": {"lane": "Stderr", "bytes": 1}}
{"Ended": "Main"}
{"Process": {"id": 1, "pid": 2, "argv": [[97]], "exit": {"status": 0}, "written": [3, 4], "terminal": false}}
{"Entries": [{"name": [97], "mode": 1, "size": 2, "owner": [3, 4], "modified": [5, 6], "changed": [7, 8], "target": [98]}]}
{"Changed": {"change": "Created", "path": [47]}}
{"Changed": {"change": "Modified", "path": [47]}}
{"Changed": {"change": "Removed", "path": [47]}}
{"Changed": {"change": "Overflow", "path": [47]}}
{"Exited": {"status": 9, "timed_out": true, "out_of_memory": true}}
"#;

/// Whether `now` has all that `then` had. It may have more fields.
fn keeps(now: &Value, then: &Value) -> bool {
    match then {
        Value::Object(fields) => fields.iter().all(|(name, then)| keeps(&now[name], then)),
        _ => now == then,
    }
}

fn check<M: Serialize + DeserializeOwned>(frozen: &str) {
    for then in serde_json::Deserializer::from_str(frozen).into_iter::<Value>().map(Result::unwrap)
    {
        let now = serde_json::to_value(serde_json::from_value::<M>(then.clone()).unwrap()).unwrap();
        assert!(keeps(&now, &then), "{then} has become {now}");
    }
}

#[test]
fn names_and_types_are_frozen() {
    check::<Request>(REQUESTS);
    check::<Reply>(REPLIES);
    check::<Outbound>(r#"{"host": "h", "port": 1}"#);
}

#[tokio::test]
async fn the_packet_layout_is_frozen() {
    let request = Request::Signal { id: 1, signal: 9 };
    let mut wire = Vec::new();
    packet::send(&mut wire, &request).await.unwrap();
    packet::send_data(&mut wire, Lane::Stderr, b"hi").await.unwrap();
    assert_eq!(wire, b"\0\x15\0\0\0\xa1\x66Signal\xa2\x62id\x01\x66signal\x09\x02\x02\0\0\0hi");
    assert_eq!(packet::receive(&mut &wire[..]).await.unwrap(), Packet::Message(request));
}

#[tokio::test]
async fn a_packet_that_is_huge_deep_or_unknown_is_refused() {
    let deep = [&b"\0\0\0\x01\0\xa1\x66Exited\xa1\x61x"[..], &[0x81; 1 << 16]].concat();
    for wire in [&b"\x01\xff\xff\xff\xff"[..], b"\x07\0\0\0\0", b"\0\x02\0\0\0\x61x", &deep] {
        let error = packet::receive::<Reply>(&mut &wire[..]).await.unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::InvalidData, "{error}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_failure_has_the_kind_that_linux_gives_its_number() {
    use std::io::{Error, ErrorKind};
    let kind = |errno| space_protocol::message::Failure::new(errno, "").kind();
    assert_eq!(kind(libc::ECONNREFUSED), ErrorKind::ConnectionRefused);
    for errno in (1..134).filter(|errno| kind(*errno) != ErrorKind::Other) {
        assert_eq!(kind(errno), Error::from_raw_os_error(errno).kind(), "{errno}");
    }
}
