//! The `space` command.

mod arguments;
mod host;
mod progress;
mod run;
mod template;
mod terminal;

use std::{io::Write, process::ExitCode, time::Duration};

use clap::Parser;
use serde_json::json;
use space_sandbox::{Error, Result, Runtime};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    arguments::{Action, Arguments},
    progress::Reporter,
};

/// Kept apart from any status that a sandbox's command is likely to have.
const OWN_FAILURE: u8 = 125;

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { OWN_FAILURE } else { 0 });
        }
    };
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(arguments.log).init();
    let json = arguments.json;
    let outcome = tokio::runtime::Runtime::new().map_err(Error::from).and_then(|tokio| {
        let outcome = tokio.block_on(perform(arguments));
        // A read of standard input cannot be cancelled.
        tokio.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        report(&error, json);
        OWN_FAILURE
    }))
}

async fn perform(arguments: Arguments) -> Result<u8> {
    let reporter = Reporter::default();
    let (builder, json) = (reporter.watch(arguments.builder()), arguments.json);
    match arguments.action {
        Action::Doctor => host::doctor(&builder, json).await,
        Action::Setup { kernel } => host::setup(builder, kernel, &reporter, json).await,
        Action::Run(options) => run::run(builder, options, &reporter, json).await,
        Action::Template(action) => template::perform(builder, action, &reporter, json).await,
    }
}

/// Does `work` unless a signal ends it, and then closes the runtime.
async fn interruptible(runtime: Runtime, work: impl Future<Output = Result<u8>>) -> Result<u8> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let code = tokio::select! {
        code = work => return runtime.close().await.and(code),
        _ = interrupt.recv() => 128 + 2,
        _ = terminate.recv() => 128 + 15,
    };
    // An import may take long to finish. The next runtime collects whatever is left.
    let _ = tokio::time::timeout(Duration::from_secs(2), runtime.close()).await;
    Ok(code)
}

fn report(error: &Error, json: bool) {
    if json {
        let details = json!({
            "kind": format!("{:?}", error.kind()),
            "message": error.message(),
            "remedy": error.remedy(),
            "console": error.console(),
        });
        print(json!({ "error": details }));
    } else {
        let _ = writeln!(std::io::stderr(), "space: {error}");
    }
}

/// Prints a result. A reader that has gone, as `head` does, is no failure.
fn print(line: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}
