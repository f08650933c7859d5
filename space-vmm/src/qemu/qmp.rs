//! QEMU's machine protocol: one JSON object on each line.

use std::{io, path::Path};

use serde_json::{Value, json};
use space_core::{Error, ErrorKind, Result};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

const MAX_LINE: u64 = 1 << 20;

#[derive(Debug)]
pub(super) struct Qmp {
    stream: BufReader<UnixStream>,
    /// The status in the latest `MIGRATION` event.
    migration: Value,
}

impl Qmp {
    pub(super) async fn connect(socket: &Path) -> Result<Self> {
        let stream = BufReader::new(UnixStream::connect(socket).await?);
        let mut qmp = Self { stream, migration: Value::Null };
        qmp.execute("qmp_capabilities", json!({})).await.map(|()| qmp)
    }

    async fn next(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        (&mut self.stream).take(MAX_LINE).read_until(b'\n', &mut line).await?;
        let mut message: Value = serde_json::from_slice(&line)?;
        if message["event"] == "MIGRATION" {
            self.migration = message["data"]["status"].take();
        }
        Ok(message)
    }

    pub(super) async fn execute(&mut self, command: &str, arguments: Value) -> Result<()> {
        self.query(command, arguments).await.map(drop)
    }

    pub(super) async fn query(&mut self, command: &str, arguments: Value) -> Result<Value> {
        // Use a random id, because a reply meant for a previous runtime may still be in the socket.
        let id = u32::from_ne_bytes(space_core::random());
        let request = json!({ "execute": command, "arguments": arguments, "id": id });
        self.stream.write_all(format!("{request}\n").as_bytes()).await?;
        loop {
            let message = self.next().await?;
            if message["id"] != id {
                continue;
            } else if let Some(fault) = message["error"]["desc"].as_str() {
                return Err(Error::new(
                    ErrorKind::VmFailed,
                    format!("QEMU refused {command}: {fault}"),
                ));
            } else if let Some(answer) = message.get("return") {
                return Ok(answer.clone());
            }
        }
    }

    /// Loads device state. QEMU ends if it cannot.
    pub(super) async fn load(&mut self, path: &str) -> Result<()> {
        let events = json!({ "capabilities": [{ "capability": "events", "state": true }] });
        self.execute("migrate-set-capabilities", events).await?;
        self.execute("migrate-incoming", json!({ "uri": format!("file:{path}") })).await?;
        while self.migration != "completed" {
            self.next().await?;
        }
        Ok(())
    }
}
