//! The `space` command.

mod access;
mod agent;
mod approvals;
mod arguments;
mod cluster;
mod copy;
mod create;
mod help;
mod key;
#[cfg_attr(not(target_os = "linux"), path = "local/unsupported.rs")]
mod local;
mod mcp;
mod note;
mod output;
mod pool;
mod process;
mod progress;
mod remote;
mod requests;
mod run;
mod signals;
mod sizes;
mod template;
mod terminal;
mod tree;
mod workspace;

use std::{process::ExitCode, time::Duration};

use clap::FromArgMatches;
use space_sandbox::{Error, Result, Runtime};

use crate::{
    access::PolicyAction,
    arguments::{Action, Arguments, Request},
    output::Output,
    signals::Signals,
};

/// Kept apart from any status that a sandbox's command is likely to have.
const OWN_FAILURE: u8 = 125;

fn main() -> ExitCode {
    let arguments =
        match help::command().try_get_matches().and_then(|it| Arguments::from_arg_matches(&it)) {
            Ok(arguments) => arguments,
            Err(error) => {
                let _ = error.print();
                return ExitCode::from(if error.use_stderr() { OWN_FAILURE } else { 0 });
            }
        };
    // A failure to write the log would otherwise be reported there too, which panics.
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    log.with_max_level(arguments.log).init();
    let output = Output { json: arguments.json, reporter: Default::default() };
    // Client commands take milliseconds, so a multi-threaded runtime would add noticeable overhead.
    let mut tokio = match &arguments.action {
        Action::Local(action) if action.is_server() => tokio::runtime::Builder::new_multi_thread(),
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = tokio.enable_all().build().map_err(Error::from).and_then(|tokio| {
        let outcome = tokio.block_on(perform(arguments, &output));
        // A read of standard input cannot be cancelled.
        tokio.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        output.error(&error);
        OWN_FAILURE
    }))
}

async fn perform(arguments: Arguments, output: &Output) -> Result<u8> {
    match arguments.action {
        Action::Local(action) => return arguments.home.perform(action, output).await,
        Action::Shutdown { detach } => match &arguments.url {
            Some(url) => remote::end(remote::connect(url, output).await?, detach).await?,
            None => arguments.home.shutdown(detach, output).await?,
        },
        Action::Openapi => output::print(space_server::Api::openapi()),
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut help::command(), "space", &mut script);
            output::print(String::from_utf8_lossy(&script));
        }
        Action::Request(ref request)
            if let Request::Policy(PolicyAction::Check { file }) = &**request =>
        {
            access::check(file, output)?
        }
        Action::Request(request) => {
            let runtime = match &arguments.url {
                Some(url) => remote::connect(url, output).await?,
                None => arguments.home.connect(&request.secret_variables(), output).await?,
            };
            let runtime =
                arguments.namespace.iter().try_fold(runtime, |it, name| it.namespace(name))?;
            return interruptible(runtime, arguments.agent.as_deref(), *request, output).await;
        }
    }
    Ok(0)
}

/// Performs a request unless a signal ends it, and then closes the runtime.
async fn interruptible(
    operator: Runtime,
    agent: Option<&str>,
    request: Request,
    output: &Output,
) -> Result<u8> {
    let runtime = agent.into_iter().try_fold(operator.clone(), |it, agent| it.agent(agent))?;
    let mut signals = Signals::catch()?;
    let code = match request {
        Request::Run { source, create, exec } => {
            run::run(&runtime, source, create, exec, output, &mut signals).await
        }
        Request::Mcp { image } => {
            let serve = async { mcp::serve(&operator, &runtime, image).await.map(|()| 0) };
            signals.interrupt(serve).await.unwrap_or_else(Ok)
        }
        request => {
            signals.interrupt(requests::perform(&runtime, request, output)).await.unwrap_or_else(Ok)
        }
    };
    // The runtime removes what is left when we hang up, so this cannot change the result.
    let limit = if signals.has_interrupted() { Duration::from_secs(2) } else { Duration::MAX };
    let _ = signals.interrupt(tokio::time::timeout(limit, runtime.close())).await;
    code
}
