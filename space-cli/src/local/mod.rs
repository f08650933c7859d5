//! The commands and flags that need a runtime on this host, which must be Linux.

mod background;
mod doctor;
mod membership;
mod serve;

use std::path::PathBuf;

use clap::{Args, Subcommand};
use space_sandbox::{Backend, Result, Runtime, RuntimeBuilder};

use self::serve::Serve;
use crate::output::Output;

#[derive(Debug, Args)]
pub(crate) struct Home {
    /// Where everything is kept [default: $SPACE_HOME, or `space` in the user's data directory]
    #[arg(long, global = true, value_name = "DIR")]
    home: Option<PathBuf>,
    /// auto, firecracker, qemu or gvisor
    #[arg(long, global = true, default_value_t)]
    backend: Backend,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Say what this host lacks, and what to do about it
    Doctor,
    /// Get gVisor on a host with no KVM, and otherwise a guest kernel, and Firecracker where it can run
    Setup {
        /// Install this kernel: a Debian package, or a vmlinuz with its modules in ../lib/modules
        #[arg(long, value_name = "FILE")]
        kernel: Option<PathBuf>,
        /// Do not go on to `doctor`, as when this builds an image for other hosts
        #[arg(long)]
        no_check: bool,
    },
    /// Serve the home on its socket, and with --listen on TCP, in the foreground
    ///
    /// SIGTERM and SIGINT suspend the sandboxes. SIGHUP leaves them running for the next runtime.
    /// A node moves them to other nodes, in place of suspending them.
    Serve(Box<Serve>),
    /// Start the home's runtime if need be, print its URL, and keep it running until standard input ends
    Connect,
}

impl Action {
    pub(crate) fn is_server(&self) -> bool {
        matches!(self, Self::Serve(_))
    }
}

impl Home {
    fn builder(&self, output: &Output) -> RuntimeBuilder {
        let builder = Runtime::builder().backend(self.backend).progress(output.reporter.listener());
        self.home.iter().fold(builder, RuntimeBuilder::home)
    }

    /// Connects to its runtime. One that must be started does not get the `hidden` variables.
    pub(crate) async fn connect(&self, hidden: &[&str], output: &Output) -> Result<Runtime> {
        background::connect(self.builder(output), self.backend, hidden).await
    }

    pub(crate) async fn shutdown(&self, detach: bool, output: &Output) -> Result<()> {
        background::shutdown(self.builder(output), self.backend, detach).await
    }

    /// Returns the exit status.
    pub(crate) async fn perform(&self, action: Action, output: &Output) -> Result<u8> {
        let builder = self.builder(output);
        match action {
            Action::Doctor => doctor::doctor(&builder, output.json).await,
            Action::Setup { kernel, no_check } => {
                let builder =
                    kernel.into_iter().fold(builder, RuntimeBuilder::kernel).setup().await?;
                output.reporter.clear();
                if no_check { Ok(0) } else { doctor::doctor(&builder, output.json).await }
            }
            Action::Serve(options) => serve::serve(builder, *options, output).await.map(|()| 0),
            Action::Connect => {
                let socket = std::path::absolute(builder.home_path()?.join("socket"))?;
                let runtime = self.connect(&[], output).await?;
                let url = format!("unix:{}", socket.display());
                output.show(&serde_json::json!({ "url": url }), &url);
                tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await?;
                runtime.close().await.map(|()| 0)
            }
        }
    }
}
