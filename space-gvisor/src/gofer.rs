//! The process of a sandbox's file server.

use std::{fs::File, os::unix::net::UnixStream, sync::Arc, time::Duration};

use space_core::{Context, Launch, Result};
use space_gofer::Command;
use space_vmm::kit::{Process, Program, Role, Slot, Walls};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::directory::Directory;

pub(crate) const NAME: &str = "space-gofer";
const SOCKET: &str = "gofer.sock";
/// A commit waits for all that the guest has written.
const TIMEOUT: Duration = Duration::from_secs(600);
const STALL_CHECK: Duration = Duration::from_millis(130);

#[derive(Debug)]
pub(crate) struct Gofer {
    pub(crate) process: Process,
    pub(crate) directory: Arc<Directory>,
}

impl Gofer {
    /// Starts one that serves the other end of `socket`.
    pub(crate) async fn spawn(
        walls: &Walls,
        program: &Program,
        launch: &Launch,
        directory: Arc<Directory>,
        socket: UnixStream,
    ) -> Result<Self> {
        let mut launcher =
            walls.launcher(NAME, program, Role::Helper, &launch.dir, launch.resources)?;
        let image = File::open(&launch.base).context(|| "cannot open the image")?;
        let disk = File::options().read(true).write(true).open(&launch.disk);
        launcher.share_disk(disk.context(|| "cannot open the disk")?)?;
        let descriptors = [
            launcher.pass(image),
            Slot::Disk.fd(),
            launcher.pass(socket),
            launcher.pass(directory.listen(SOCKET)?),
        ];
        Ok(Self {
            process: launcher.spawn(&descriptors.map(|it| it.to_string())).await?,
            directory,
        })
    }

    /// Returns whether it was done.
    pub(crate) async fn obey(&self, command: Command) -> Result<bool> {
        let exchange = async {
            let mut socket = self.directory.connect(SOCKET).await?;
            socket.write_u8(command as u8).await?;
            Ok(socket.read_u8().await? == 1)
        };
        self.process.within(TIMEOUT, exchange).await
    }

    /// Gives `work` up if the server has to wait for room on the host meanwhile, and leaves that
    /// [stalled](Command::Stall).
    pub(crate) async fn unless_stalled<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        let stalled = async {
            tokio::time::sleep(STALL_CHECK).await;
            while !self.obey(Command::Stall).await? {
                tokio::time::sleep(STALL_CHECK).await;
            }
            Ok(None)
        };
        tokio::select! {
            biased;
            outcome = work => outcome.map(Some),
            outcome = stalled => outcome,
        }
    }
}
