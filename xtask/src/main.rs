//! `cargo xtask`: prepares this machine, then runs the demo, the tests or the benchmarks.

mod api;
mod build;
mod clients;
mod cluster;
mod deploy;
mod fixtures;
mod fuzz;
mod lab;
mod package;
mod rootless;
mod sdk;
mod structure;
mod suite;
mod system;
mod upgrade;

use std::process::ExitCode;

use anyhow::{Result, bail};
use xshell::{Shell, cmd};

use crate::{build::Programs, lab::Lab};

const USAGE: &str = "usage: cargo xtask TASK
  demo                    run examples/quickstart.rs
  examples                run the examples
  test [--slow]           run the tests, and the short lab if there is a Firecracker
  clients [ARGS]          run pytest on the E2B SDKs, the MCP client and Schemathesis
  sdk [ARGS]              install the Python and TypeScript SDKs, and run pytest and mypy on them and the adapters
  pack-sdks               make the wheel and the npm package, with a release build of `space` in each
  cluster                 run PostgreSQL, SeaweedFS, two control planes and three nodes, until Ctrl-C
  lint                    check the crates' structure, the Python, the JavaScript, the licences and the workflow
  api                     compare the public API with the first release's, and check the client for macOS
  lab [--short | FILTER]  run the conformance suite and the demo on Firecracker and Btrfs
  bench [--lab] [ARGS]    run the benchmarks, with --lab on Firecracker
  bench-sdks              measure what the Python and TypeScript SDKs add to a command
  rootless                run the conformance suite and a chaos run on gVisor, as a user with no rights
  chaos [--lab] [ARGS]    kill runtimes and VMMs and fill the disk, with --lab on Firecracker and with power cuts
  chaos hostile | soak    run guests that misbehave, or 2000 lives in one runtime
  fuzz [TARGET] [ARGS]    run each fuzz target for ten minutes, or one with libFuzzer's ARGS
  upgrade                 build the first release, and take over a home that it has left
  deploy [systemd | image]  run the unit under systemd in a VM, and a node from the Containerfile
  package                 check each feature alone, and build and run from the packages and from Git";

/// The cause of a failure is the last line.
fn main() -> ExitCode {
    run()
        .inspect_err(|error| eprintln!("{error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
    let sh = Shell::new()?;
    sh.change_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    match arguments[..] {
        ["demo"] => demo(&sh),
        ["deploy", ref parts @ ..] => deploy::test(&sh, &prepare(&sh, "dev")?, parts),
        ["test"] => suite::run(&sh, &prepare(&sh, "dev")?, suite::QUICK),
        ["test", "--slow"] => {
            sh.set_var("SPACE_TEST_SLOW", "1");
            suite::run(&sh, &prepare(&sh, "dev")?, suite::SLOW)
        }
        ["chaos", "--lab", ref rest @ ..] => Lab::new(&sh, &prepare(&sh, "dev")?)?.chaos(rest),
        ["chaos", ref rest @ ..] => chaos(&sh, &prepare(&sh, "dev")?, rest),
        ["clients", ref rest @ ..] => clients::test(&sh, &prepare(&sh, "dev")?, rest),
        ["sdk", ref rest @ ..] => sdk::test(&sh, &prepare(&sh, "dev")?, rest),
        ["pack-sdks"] => sdk::release(&sh, &prepare(&sh, "release")?),
        ["examples"] => examples(&sh, &prepare(&sh, "dev")?),
        ["rootless"] => rootless::test(&sh, &prepare(&sh, "dev")?),
        ["cluster"] => cluster::run(&sh, &prepare(&sh, "dev")?),
        ["fuzz", ref rest @ ..] => install_all(&sh).and_then(|()| fuzz::run(&sh, rest)),
        ["lint"] => clients::lint(&sh).and_then(|()| lint(&sh)),
        ["api"] => install_all(&sh)
            .and_then(|()| api::check_against_release(&sh))
            .and_then(|()| api::check_macos(&sh)),
        ["lab", "--short"] => Lab::new(&sh, &prepare(&sh, "dev")?)?.short_test(),
        ["lab", ref filter @ ..] => Lab::new(&sh, &prepare(&sh, "dev")?)?.test(filter),
        ["bench", "--lab", ref rest @ ..] => Lab::new(&sh, &prepare(&sh, "release")?)?.bench(rest),
        ["bench", ref rest @ ..] => bench(&sh, &prepare(&sh, "release")?, rest),
        ["bench-sdks"] => sdk::bench(&sh, &prepare(&sh, "release")?),
        ["upgrade"] => upgrade::test(&sh, &prepare(&sh, "dev")?),
        ["package"] => prepare(&sh, "dev").and_then(|_| package::check(&sh)),
        _ => bail!("{USAGE}"),
    }
}

/// Installs and builds no more than the quickstart needs, and makes its root meanwhile.
fn demo(sh: &Shell) -> Result<()> {
    system::install(sh, system::FOR_THE_DEMO)?;
    let builder = sh.clone();
    let build = std::thread::spawn(move || Programs::build_demo(&builder));
    let made = fixtures::make_for_demo(sh);
    let programs = build.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    made.and_then(|_| example(sh, &programs, "quickstart"))
}

fn install_all(sh: &Shell) -> Result<()> {
    system::install(sh, &[system::FOR_THE_DEMO, system::FOR_TESTS].concat())
}

/// Installs and builds what the other tasks need, and names the fixtures in the environment.
fn prepare(sh: &Shell, profile: &str) -> Result<Programs> {
    install_all(sh)?;
    let programs = Programs::build(sh, profile)?;
    fixtures::make(sh, &programs)?;
    fixtures::find_servers(sh)?;
    Ok(programs)
}

fn example(sh: &Shell, programs: &Programs, name: &str) -> Result<()> {
    let example = programs.path(name)?;
    let home = tempfile::tempdir()?;
    let root = sh.var("SPACE_TEST_ROOT")?;
    Ok(cmd!(sh, "{example} tar:{root}").env("SPACE_HOME", home.path()).run()?)
}

fn lint(sh: &Shell) -> Result<()> {
    structure::check(sh)?;
    api::check_client_is_small(sh)?;
    let Some(bin) = fixtures::from_conda(sh, "linters", &["actionlint", "cargo-deny"])? else {
        println!("cargo-deny and actionlint will not run: there is no micromamba.");
        return Ok(());
    };
    cmd!(sh, "{bin}/cargo-deny check licenses sources").run()?;
    Ok(cmd!(sh, "{bin}/actionlint").run()?)
}

fn bench(sh: &Shell, programs: &Programs, arguments: &[&str]) -> Result<()> {
    if arguments.contains(&"gvisor") {
        fixtures::make_compiler(sh)?;
    }
    Ok(sh.cmd(programs.path("space-bench")?).args(arguments).run()?)
}

fn chaos(sh: &Shell, programs: &Programs, arguments: &[&str]) -> Result<()> {
    Ok(sh.cmd(programs.path("space-chaos")?).args(arguments).run()?)
}

fn examples(sh: &Shell, programs: &Programs) -> Result<()> {
    example(sh, programs, "quickstart")?;
    example(sh, programs, "teammates")?;
    example(sh, programs, "own_storage")?;
    // It runs the whole conformance suite.
    if sh.var_os("SPACE_TEST_SLOW").is_some() {
        example(sh, programs, "own_isolation")?;
    }
    let interpreter = programs.path("code_interpreter")?;
    let home = tempfile::tempdir()?;
    let layout = sh.var("SPACE_TEST_OCI")?;
    let run = cmd!(sh, "{interpreter} oci:{layout}:python").arg(home.path().join("squares.csv"));
    Ok(run.env("SPACE_HOME", home.path()).run()?)
}
