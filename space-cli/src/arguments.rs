//! The command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};
use space_sandbox::{Backend, Runtime, RuntimeBuilder, Size};
use tracing_subscriber::filter::LevelFilter;

/// MicroVM sandboxes that can be checkpointed, forked and rewound
#[derive(Debug, Parser)]
#[command(name = "space", version)]
pub(crate) struct Arguments {
    /// Where everything is kept [default: $SPACE_HOME, or `space` in the user's data directory]
    #[arg(long, global = true, value_name = "DIR")]
    home: Option<PathBuf>,
    /// auto, firecracker or qemu
    #[arg(long, global = true, default_value_t)]
    backend: Backend,
    /// Print results and errors as JSON, on standard output
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// What to log on standard error: off, error, warn, info or debug
    #[arg(long, global = true, env = "SPACE_LOG", default_value = "warn", value_name = "LEVEL")]
    pub(crate) log: LevelFilter,
    #[command(subcommand)]
    pub(crate) action: Action,
}

impl Arguments {
    pub(crate) fn builder(&self) -> RuntimeBuilder {
        self.home.iter().fold(Runtime::builder().backend(self.backend), RuntimeBuilder::home)
    }
}

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    /// Say what this host lacks, and what to do about it
    Doctor,
    /// Get a guest kernel, and Firecracker where it can run
    Setup {
        /// Install this kernel: a Debian package, or a vmlinuz with its modules in ../lib/modules
        #[arg(long, value_name = "FILE")]
        kernel: Option<PathBuf>,
    },
    /// Run a command in a new sandbox, and remove the sandbox
    ///
    /// Exits with the command's status, 124 on a timeout, and 125 if SPACE itself fails.
    Run(Run),
}

#[derive(Debug, Args)]
pub(crate) struct Run {
    /// A template's name, a checkpoint's id, or tar:FILE
    pub(crate) source: String,
    #[command(flatten)]
    pub(crate) sizes: Sizes,
    /// Pass standard input to the command
    #[arg(short, long)]
    pub(crate) interactive: bool,
    /// Who runs the command: USER or USER:GROUP
    #[arg(short, long)]
    pub(crate) user: Option<String>,
    /// The command's working directory
    #[arg(long, value_name = "DIR")]
    pub(crate) cwd: Option<String>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    pub(crate) env: Vec<(String, String)>,
    /// Kill the command after this long, such as 5s or 2m
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) timeout: Option<Duration>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    pub(crate) command: Vec<OsString>,
}

#[derive(Debug, Args)]
pub(crate) struct Sizes {
    /// The number of processors
    #[arg(long, value_name = "N")]
    pub(crate) cpus: Option<u32>,
    /// The memory, such as 512M
    #[arg(long, value_name = "SIZE")]
    pub(crate) memory: Option<Size>,
    /// The writable disk, such as 4G
    #[arg(long, value_name = "SIZE")]
    pub(crate) disk: Option<Size>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}
