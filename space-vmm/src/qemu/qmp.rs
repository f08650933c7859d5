//! QEMU's machine protocol: one JSON object on each line.

use std::io;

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
    pub(super) fn new(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), migration: Value::Null }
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
        let request = json!({ "execute": command, "arguments": arguments });
        self.stream.write_all(format!("{request}\n").as_bytes()).await?;
        loop {
            let message = self.next().await?;
            if let Some(fault) = message["error"]["desc"].as_str() {
                return Err(Error::new(
                    ErrorKind::VmFailed,
                    format!("QEMU refused {command}: {fault}"),
                ));
            } else if message.get("return").is_some() {
                return Ok(());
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
