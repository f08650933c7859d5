//! A handle's connections to guests that are in another process.

use std::sync::Mutex;

use space_core::{Result, Transport, lock};
use space_protocol::channel::Channel;

use super::relay;

/// A handle's channels: to the VM that its sandbox has, and to earlier ones until they end.
#[derive(Debug, Default)]
pub struct Connections {
    open: Mutex<Vec<(String, Channel, tokio_util::sync::DropGuard)>>,
    dialing: tokio::sync::Mutex<()>,
}

impl Connections {
    /// The channel to `vm`, or else to the VM that `dial` leads to.
    pub async fn channel<T: Transport + 'static>(
        &self,
        vm: &str,
        dial: impl Future<Output = Result<(String, T)>>,
    ) -> Result<Channel> {
        let _dialing = self.dialing.lock().await;
        {
            let mut open = lock(&self.open);
            open.retain(|(_, channel, _)| !channel.is_closed());
            if let Some((_, channel, _)) = open.iter().find(|(id, ..)| id == vm) {
                return Ok(channel.clone());
            }
        }
        let (vm, connection) = dial.await?;
        let (channel, guard) = relay::dial(connection).await?;
        lock(&self.open).push((vm, channel.clone(), guard));
        Ok(channel)
    }
}
