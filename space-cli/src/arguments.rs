//! The command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand};
use humantime::parse_duration as duration;
use space_sandbox::{CheckpointId, ProcessId, PullPolicy, RecoverFrom};
use tracing_subscriber::filter::LevelFilter;

use crate::{
    access::{Access, PolicyAction, SecretAction},
    agent::{AgentAction, Handoff},
    approvals::ApprovalAction,
    cluster::NodeAction,
    key::{KeyAction, Token},
    local,
    note::NoteAction,
    pool::PoolAction,
    sizes::Sizes,
    workspace::{Checkout, WorkAction, WorkspaceAction},
};

/// MicroVM sandboxes that can be checkpointed, forked and rewound
#[derive(Debug, Parser)]
#[command(name = "space", version, next_help_heading = "Global options")]
pub(crate) struct Arguments {
    #[command(flatten)]
    pub(crate) home: local::Home,
    /// The tenant whose templates, sandboxes and checkpoints are meant [default: `default`, or the key's]
    #[arg(long, global = true, env = "SPACE_NAMESPACE", value_name = "NAME")]
    pub(crate) namespace: Option<String>,
    /// Use the server at this URL, with the key in $SPACE_KEY, and not the home
    #[arg(long, global = true, env = "SPACE_URL")]
    pub(crate) url: Option<String>,
    /// Act as this agent, and not as the operator
    #[arg(long, global = true, env = "SPACE_AGENT", value_name = "NAME")]
    pub(crate) agent: Option<String>,
    /// Print results and errors as JSON, on standard output
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// What to log on standard error: off, error, warn, info or debug
    #[arg(long, global = true, env = "SPACE_LOG", default_value = "warn", value_name = "LEVEL")]
    pub(crate) log: LevelFilter,
    #[command(subcommand)]
    pub(crate) action: Action,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Action {
    #[command(flatten)]
    Local(local::Action),
    /// Print the OpenAPI document of the HTTP API
    Openapi,
    /// Suspend every sandbox, and end the runtime that serves the home
    Shutdown {
        /// Leave the sandboxes running, for the next runtime to adopt
        #[arg(long)]
        detach: bool,
    },
    /// Print the completions for a shell
    Completions {
        /// The shell to complete for
        shell: clap_complete::Shell,
    },
    #[command(flatten)]
    Request(Box<Request>),
}

/// What is asked of the runtime.
#[derive(Debug, Subcommand)]
pub(crate) enum Request {
    /// Run a command in a new sandbox, and remove that unless it has a name or the command is detached
    ///
    /// Exits with the command's status, 124 on a timeout, 125 if SPACE itself fails, 126 if the command cannot
    /// be run, and 127 if it is not found.
    Run {
        /// A template, a checkpoint or an image
        #[arg(help = SOURCE)]
        source: String,
        #[command(flatten)]
        create: Create,
        #[command(flatten)]
        exec: Exec,
    },
    /// Build and manage templates
    #[command(subcommand)]
    Template(TemplateAction),
    /// Make and revoke the API keys of the namespace
    #[command(subcommand)]
    Key(KeyAction),
    /// Print a URL path, with an access token, for reaching a sandbox's port through the server
    Token(Token),
    /// Serve MCP on the standard streams, as --agent or else as the agent `mcp`
    ///
    /// `space serve --listen` has the same tools at /mcp, over streamable HTTP.
    Mcp {
        /// The image of the template `default`, which is built when the model first needs it
        #[arg(long, default_value = "python:3.12")]
        image: String,
    },
    /// Keep VMs ready, so that sandboxes start at once
    #[command(subcommand)]
    Pool(PoolAction),
    /// List and drain the nodes of a cluster
    #[command(subcommand)]
    Node(NodeAction),
    /// Move a sandbox to another node of its cluster, with its processes
    Relocate {
        /// The sandbox's name or id
        name: String,
    },
    /// Start a sandbox that stays until it is removed
    Create {
        /// A template, a checkpoint or an image
        #[arg(help = SOURCE)]
        source: String,
        #[command(flatten)]
        create: Create,
    },
    /// Run a command in a sandbox
    ///
    /// Exits with the command's status, 124 on a timeout, 125 if SPACE itself fails, 126 if the command cannot
    /// be run, and 127 if it is not found.
    Exec {
        /// The sandbox's name or id
        name: String,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        exec: Exec,
    },
    /// List the processes that were started in a sandbox
    Ps {
        /// The sandbox's name or id
        name: String,
    },
    /// Show a process's output from its start, and exit with its status
    Attach {
        /// The sandbox's name or id
        name: String,
        /// The id that `space ps` shows
        process: ProcessId,
        #[command(flatten)]
        streams: Streams,
    },
    /// Copy a file or a directory to or from NAME:/path, or from CHECKPOINT:/path
    Cp {
        /// A path on this host, or NAME:PATH in a sandbox or a checkpoint
        from: OsString,
        /// A path on this host, or NAME:PATH in a sandbox
        to: OsString,
    },
    /// Forward a port of this host's loopback to a sandbox, until interrupted
    Forward {
        /// The sandbox's name or id
        name: String,
        /// PORT, or HOST_PORT:PORT, where 0 is any
        #[arg(value_parser = ports)]
        port: (u16, u16),
    },
    /// Print a secret address on this host's loopback that leads to a sandbox's browser, until interrupted
    Browser {
        /// The sandbox's name or id
        name: String,
    },
    /// List the sandboxes
    Ls {
        /// Only those with this label
        #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
        label: Vec<(String, String)>,
    },
    /// Print all that is known of a sandbox, as JSON
    Inspect {
        /// The sandbox's name or id
        name: String,
    },
    /// Change a sandbox's labels and policies, or the size of a stopped one
    Update {
        /// The sandbox's name or id
        name: String,
        #[command(flatten)]
        sizes: Sizes,
        #[command(flatten)]
        choices: Choices,
        /// Remove a label
        #[arg(long, value_name = "KEY")]
        remove_label: Vec<String>,
    },
    /// Remove sandboxes or checkpoints
    Rm {
        /// Their names or ids
        #[arg(required = true, value_name = "NAME | CHECKPOINT")]
        names: Vec<String>,
        /// Remove a sandbox even if the work in its checkout cannot be saved, and lose that
        #[arg(short, long)]
        force: bool,
    },
    /// Stop a sandbox's processors, and keep its memory
    Pause {
        /// The sandbox's name or id
        name: String,
    },
    /// Make a sandbox run, from any state
    Resume {
        /// The sandbox's name or id
        name: String,
    },
    /// Save a sandbox with its processes, and end its VM
    Suspend {
        /// The sandbox's name or id
        name: String,
    },
    /// Save a sandbox's disk alone, and end its VM
    Stop {
        /// The sandbox's name or id
        name: String,
    },
    /// Save a sandbox, and print the checkpoint's id
    Checkpoint {
        /// The sandbox's name or id
        name: String,
        /// Text to know it by
        #[arg(long)]
        label: Option<String>,
        /// Leave memory and processes out
        #[arg(long)]
        disk_only: bool,
    },
    /// Draw the checkpoints and forks of a sandbox, or of all
    Timeline {
        /// The sandbox's name or id
        name: Option<String>,
    },
    /// List the files that differ between two checkpoints
    Changes {
        /// The earlier checkpoint
        from: CheckpointId,
        /// The later checkpoint
        to: CheckpointId,
    },
    /// Rewind a sandbox to a checkpoint, and print the checkpoint that undoes the rewind
    Rewind {
        /// The sandbox's name or id
        name: String,
        /// The id that `space timeline` shows
        #[arg(required_unless_present = "ago", conflicts_with = "ago")]
        checkpoint: Option<CheckpointId>,
        /// Go to the last checkpoint that is this old, such as 10m
        #[arg(long, value_name = "TIME", value_parser = duration)]
        ago: Option<Duration>,
        /// Do not checkpoint the current state first
        #[arg(long)]
        discard: bool,
    },
    /// Create copies of a sandbox, from its current state or from a checkpoint
    Fork(Fork),
    /// Write a sandbox, with its processes and its image, to one file
    Export {
        /// The sandbox's name or id
        name: String,
        /// The archive to write
        file: PathBuf,
    },
    /// Start a sandbox from an exported one
    Import {
        /// An archive from `space export`
        file: PathBuf,
        #[command(flatten)]
        create: Create,
    },
    /// Upload a sandbox to a bucket, skipping data that is already there
    Push {
        /// The sandbox's name or id
        name: String,
        /// A directory, or s3://BUCKET/PREFIX
        #[arg(help = BUCKET)]
        bucket: String,
    },
    /// Start a sandbox from a pushed one
    Pull {
        /// The name that it was pushed under
        #[arg(value_name = "NAME")]
        pushed: String,
        /// A directory, or s3://BUCKET/PREFIX
        #[arg(help = BUCKET)]
        bucket: String,
        #[command(flatten)]
        create: Create,
    },
    /// Set, show or check what a sandbox may reach
    #[command(subcommand)]
    Policy(PolicyAction),
    /// Set, grant or revoke a sandbox's secrets
    #[command(subcommand)]
    Secret(SecretAction),
    /// Show the gateway's decisions on a sandbox, or on a template's builds
    Audit {
        /// A sandbox's name or id, or a template's name
        name: String,
        /// How many of the latest
        #[arg(long, value_name = "N", default_value_t = 1000)]
        last: usize,
    },
    /// Approve or deny requests held by `ask` rules. In a terminal, this waits and prompts for each
    Approvals {
        #[command(subcommand)]
        action: Option<ApprovalAction>,
    },
    /// Manage the Git repositories that sandboxes work on
    #[command(subcommand)]
    Workspace(WorkspaceAction),
    #[command(flatten)]
    Work(WorkAction),
    /// Write, read and search notes
    #[command(subcommand)]
    Note(NoteAction),
    /// Manage agents and their permissions
    #[command(subcommand)]
    Agent(AgentAction),
    /// Pass a sandbox to an agent, and print the grant and what was dropped
    Handoff(Handoff),
    /// Print what happens to sandboxes, as lines of JSON, until interrupted
    Events,
    /// Show the namespace's quota, or change it
    Quota(Quota),
}

impl Request {
    /// The variables that hold secrets, which a runtime that is started now must not inherit.
    pub(crate) fn secret_variables(&self) -> Vec<&str> {
        let access = match self {
            Self::Secret(SecretAction::Set { secret, .. }) => return vec![secret],
            Self::Run { create, .. }
            | Self::Create { create, .. }
            | Self::Import { create, .. }
            | Self::Pull { create, .. } => &create.access,
            Self::Workspace(action) => return Vec::from_iter(action.token()),
            Self::Fork(fork) => &fork.access,
            Self::Template(TemplateAction::Build(build)) => &build.access,
            _ => return Vec::new(),
        };
        access.secret_variables()
    }

    /// The sandboxes that it works on, whose notices its user is to see.
    pub(crate) fn sandboxes(&self) -> Vec<String> {
        use Request::*;
        match self {
            Exec { name, .. }
            | Attach { name, .. }
            | Ps { name }
            | Forward { name, .. }
            | Browser { name }
            | Pause { name }
            | Resume { name }
            | Suspend { name }
            | Stop { name }
            | Checkpoint { name, .. }
            | Rewind { name, .. }
            | Export { name, .. }
            | Push { name, .. }
            | Fork(self::Fork { original: name, .. }) => vec![name.clone()],
            Work(action) => vec![action.sandbox().into()],
            Cp { from, to } => {
                let name = |it: &OsString| Some(it.to_str()?.split_once(':')?.0.to_owned());
                [from, to].into_iter().filter_map(name).collect()
            }
            _ => Vec::new(),
        }
    }
}

const SOURCE: &str =
    "A template, a checkpoint's id, NAME:TAG, oci:DIR, docker-archive:FILE or tar:FILE";
const BUCKET: &str = "A directory, or s3://BUCKET/PREFIX with its settings in AWS_ variables";

#[derive(Debug, Subcommand)]
pub(crate) enum TemplateAction {
    /// Build a template, reusing the steps that have not changed
    Build(Box<Build>),
    /// List the templates
    Ls,
    /// Remove a template
    Rm {
        /// The template's name
        name: String,
    },
    /// Remove the cached images and build steps that nothing needs
    Prune,
}

#[derive(Debug, Args)]
pub(crate) struct Build {
    /// The template's name
    pub(crate) name: String,
    /// An image or a template. With --dockerfile it takes the place of FROM
    #[arg(long, value_name = "SOURCE", required_unless_present = "dockerfile")]
    pub(crate) from: Option<String>,
    /// A single-stage Dockerfile
    #[arg(long, value_name = "FILE")]
    pub(crate) dockerfile: Option<PathBuf>,
    /// When to ask the image's registry [default: as config.toml says, or always]
    #[arg(long, value_name = "always|missing|never")]
    pub(crate) pull: Option<PullPolicy>,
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
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) ready_timeout: Option<Duration>,
    /// A shell line that runs whenever a sandbox starts from saved memory
    #[arg(long, value_name = "CMD")]
    pub(crate) after_restore: Option<String>,
    /// Have headless Chromium running, for `space browser`
    #[arg(long, conflicts_with_all = ["start", "ready"])]
    pub(crate) browser: bool,
    #[command(flatten)]
    pub(crate) access: Access,
    #[command(flatten)]
    pub(crate) sizes: Sizes,
}

#[derive(Debug, Args)]
#[group(skip)]
pub(crate) struct Create {
    /// The new sandbox's name
    #[arg(long)]
    pub(crate) name: Option<String>,
    #[command(flatten)]
    pub(crate) sizes: Sizes,
    #[command(flatten)]
    pub(crate) settings: Settings,
    #[command(flatten)]
    pub(crate) choices: Choices,
    #[command(flatten)]
    pub(crate) access: Access,
    /// The most that it may ever do, as a TOML file
    #[arg(long, value_name = "FILE")]
    pub(crate) permissions: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) checkout: Checkout,
    /// When to ask the image's registry [default: as config.toml says, or always]
    #[arg(long, value_name = "always|missing|never")]
    pub(crate) pull: Option<PullPolicy>,
    /// Boot the saved disk, without memory and processes
    #[arg(long)]
    pub(crate) cold_boot: bool,
    /// Give the same sandbox if this command is repeated with this key
    #[arg(long, value_name = "KEY")]
    pub(crate) idempotency_key: Option<String>,
    /// How long to wait for room in the host's memory budget
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) wait: Option<Duration>,
}

#[derive(Debug, Args)]
pub(crate) struct Fork {
    /// The sandbox's name or id
    #[arg(value_name = "NAME")]
    pub(crate) original: String,
    /// The fork's name. With --count, each gets -1, -2 and so on
    #[arg(long, value_name = "NEW")]
    pub(crate) name: Option<String>,
    /// Go on from this checkpoint
    #[arg(long, value_name = "CHECKPOINT", conflicts_with = "ago")]
    pub(crate) from: Option<CheckpointId>,
    /// Go on from the last checkpoint that is this old
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) ago: Option<Duration>,
    /// How many
    #[arg(long, value_name = "N")]
    pub(crate) count: Option<usize>,
    /// How long to wait for room in the host's memory budget
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) wait: Option<Duration>,
    #[command(flatten)]
    pub(crate) access: Access,
    #[command(flatten)]
    pub(crate) choices: Choices,
}

/// `Duration::MAX` stands for never.
#[derive(Debug, Args)]
pub(crate) struct Choices {
    /// Set a label
    #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
    pub(crate) label: Vec<(String, String)>,
    /// How often memory and disk are saved, or never [default: 1m]
    #[arg(long, value_name = "TIME", value_parser = or_never)]
    pub(crate) checkpoint_every: Option<Duration>,
    /// How often the disk alone is saved, or never [default: 20s]
    #[arg(long, value_name = "TIME", value_parser = or_never)]
    pub(crate) checkpoint_disk_every: Option<Duration>,
    /// How far back those checkpoints reach [default: 7d]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) reach: Option<Duration>,
    /// What to recover from if its VM dies: its disk, or its last checkpoint with memory [default: disk]
    #[arg(long, value_name = "disk|memory", value_parser = recover_from)]
    pub(crate) recover_from: Option<RecoverFrom>,
    /// Pause it when it has been idle this long, or never
    #[arg(long, value_name = "TIME", value_parser = or_never)]
    pub(crate) pause_after: Option<Duration>,
    /// Suspend it when it has been idle this long, or never
    #[arg(long, value_name = "TIME", value_parser = or_never)]
    pub(crate) suspend_after: Option<Duration>,
    /// Remove it when it has been idle this long, or never
    #[arg(long, value_name = "TIME", value_parser = or_never)]
    pub(crate) remove_after: Option<Duration>,
    /// Remove it this long from now, or never
    #[arg(long, value_name = "TIME", value_parser = or_never)]
    pub(crate) lifetime: Option<Duration>,
}

#[derive(Debug, Args)]
pub(crate) struct Quota {
    /// Lift every limit that is not given here
    #[arg(long)]
    pub(crate) reset: bool,
    /// The most sandboxes
    #[arg(long, value_name = "N")]
    pub(crate) sandboxes: Option<u32>,
    /// The maximum number of manual checkpoints
    #[arg(long, value_name = "N")]
    pub(crate) checkpoints: Option<u32>,
    #[command(flatten)]
    pub(crate) sizes: Sizes,
}

#[derive(Debug, Default, Args)]
pub(crate) struct Settings {
    /// Who runs commands: USER or USER:GROUP
    #[arg(short, long)]
    pub(crate) user: Option<String>,
    /// The working directory
    #[arg(long, value_name = "DIR")]
    pub(crate) cwd: Option<String>,
    /// Set a variable
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = variable)]
    pub(crate) env: Vec<(String, String)>,
}

#[derive(Clone, Copy, Debug, Args)]
pub(crate) struct Streams {
    /// Pass standard input to the command
    #[arg(short, long)]
    pub(crate) interactive: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    pub(crate) tty: bool,
}

#[derive(Debug, Args)]
#[group(skip)]
pub(crate) struct Exec {
    #[command(flatten)]
    pub(crate) streams: Streams,
    /// Print the process's id, and leave it running
    #[arg(short, long)]
    pub(crate) detach: bool,
    /// Keep the sandbox from being idle while the command runs
    #[arg(long)]
    pub(crate) keep_awake: bool,
    /// Kill the command after this long, such as 5s or 2m
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) timeout: Option<Duration>,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    pub(crate) command: Vec<OsString>,
}

fn variable(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) = text.split_once('=').ok_or("write NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

fn recover_from(text: &str) -> serde_json::Result<RecoverFrom> {
    serde_json::from_value(text.to_lowercase().into())
}

fn or_never(text: &str) -> Result<Duration, humantime::DurationError> {
    if text.eq_ignore_ascii_case("never") { Ok(Duration::MAX) } else { duration(text) }
}

fn ports(text: &str) -> Result<(u16, u16), std::num::ParseIntError> {
    let (host, guest) = text.split_once(':').unwrap_or((text, text));
    Ok((host.parse()?, guest.parse()?))
}
