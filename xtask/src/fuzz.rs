//! Builds and runs the targets in `fuzz/`, with `cargo fuzz`.

use anyhow::Result;
use xshell::{Cmd, Shell, cmd};

const TOOLS: &str = "target/fixtures/cargo-fuzz";

/// Our parsers are safe Rust, where a sanitizer finds nothing. Without one, stable Rust will do.
fn fuzz<'a>(sh: &'a Shell, verb: &str) -> Result<Cmd<'a>> {
    if !sh.path_exists(format!("{TOOLS}/bin/cargo-fuzz")) {
        cmd!(sh, "cargo install --debug --locked --root {TOOLS} cargo-fuzz").run()?;
    }
    let options = ["--sanitizer=none", "--debug-assertions", "--codegen-units=16"];
    let command = cmd!(sh, "{TOOLS}/bin/cargo-fuzz {verb} {options...}");
    Ok(command.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "1").env("CARGO_INCREMENTAL", "0"))
}

pub(crate) fn build(sh: &Shell) -> Result<()> {
    Ok(fuzz(sh, "build")?.run()?)
}

pub(crate) fn run(sh: &Shell, arguments: &[&str]) -> Result<()> {
    let (wanted, arguments) = arguments.split_first().unzip();
    let files = sh.read_dir("fuzz/fuzz_targets")?;
    let all = files.iter().filter_map(|file| file.file_stem()?.to_str());
    for target in wanted.map_or_else(|| all.collect(), |wanted| vec![*wanted]) {
        let corpus = sh.create_dir(format!("fuzz/corpus/{target}"))?;
        let seeds = Some(format!("fuzz/seeds/{target}")).filter(|path| sh.path_exists(path));
        let limits =
            ["--", "-max_total_time=600", "-len_control=0", "-timeout=20", "-rss_limit_mb=1024"];
        let run = fuzz(sh, "run")?.arg(target).arg(corpus).args(seeds).args(limits);
        run.args(arguments.unwrap_or_default()).run()?;
    }
    Ok(())
}
