//! Takes the place of this module on a host that cannot run sandboxes.

use clap::{Args, Subcommand};
use space_sandbox::{Error, ErrorKind, Result, Runtime};

use crate::output::Output;

#[derive(Debug, Args)]
pub(crate) struct Home {}

#[derive(Debug, Subcommand)]
pub(crate) enum Action {}

impl Action {
    pub(crate) fn is_server(&self) -> bool {
        match *self {}
    }
}

fn needs_url() -> Error {
    Error::new(ErrorKind::Unsupported, "sandboxes run only on Linux")
        .with_remedy("name a server with --url or SPACE_URL, and give its key in SPACE_KEY")
}

impl Home {
    pub(crate) async fn connect(&self, _hidden: &[&str], _: &Output) -> Result<Runtime> {
        Err(needs_url())
    }

    pub(crate) async fn shutdown(&self, _detach: bool, _: &Output) -> Result<()> {
        Err(needs_url())
    }

    pub(crate) async fn perform(&self, action: Action, _: &Output) -> Result<u8> {
        match action {}
    }
}
