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
    /// Build and manage templates
    #[command(subcommand)]
    Template(TemplateAction),
}

#[derive(Debug, Subcommand)]
pub(crate) enum TemplateAction {
    /// Build a template, reusing the steps that have not changed
    Build(Box<Build>),
    /// List the templates
    Ls,
    /// Remove a template
    Rm { name: String },
    /// Remove the cached images and build steps that nothing needs
    Prune,
}

#[derive(Debug, Args)]
pub(crate) struct Build {
    pub(crate) name: String,
    /// An image or a template. With --dockerfile it takes the place of FROM
    #[arg(long, value_name = "SOURCE", required_unless_present = "dockerfile")]
    pub(crate) from: Option<String>,
    /// A single-stage Dockerfile
    #[arg(long, value_name = "FILE")]
    pub(crate) dockerfile: Option<PathBuf>,
    /// The directory that the Dockerfile copies from [default: the one that holds it]
    #[arg(long, value_name = "DIR", requires = "dockerfile")]
    pub(crate) context: Option<PathBuf>,
    /// The value of one of the Dockerfile's ARGs
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable, requires = "dockerfile")]
    pub(crate) build_arg: Vec<(String, String)>,
    /// A shell line to run as a step
    #[arg(long, value_name = "CMD")]
    pub(crate) run: Vec<String>,
    /// A shell line that is running in every sandbox
    #[arg(long, value_name = "CMD")]
    pub(crate) start: Option<String>,
    /// A shell line that must succeed before the template is saved
    #[arg(long, value_name = "CMD")]
    pub(crate) ready: Option<String>,
    /// How long to wait for that [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub(crate) ready_timeout: Option<Duration>,
    #[command(flatten)]
    pub(crate) sizes: Sizes,
}

#[derive(Debug, Args)]
pub(crate) struct Run {
    /// A template, a checkpoint's id, NAME:TAG, oci:DIR, docker-archive:FILE or tar:FILE
    pub(crate) source: String,
    #[command(flatten)]
    pub(crate) sizes: Sizes,
    /// Pass standard input to the command
    #[arg(short, long)]
    pub(crate) interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    pub(crate) tty: bool,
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
