//! Submits from two sandboxes in turn, so that each submission is merged, into 5,000 files.

use std::{fs, time::Instant};

use anyhow::{Result, ensure};
use space_sandbox::Submission;

use crate::{Bench, replay::git, samples};

pub(crate) async fn run(bench: &Bench) -> Result<()> {
    let project = bench.home.join("project");
    for n in 0..5000 {
        let directory = project.join(format!("part{}/module{}", n % 10, n % 250));
        fs::create_dir_all(&directory)?;
        let lines: String = (0..100).map(|line| format!("value_{line} = {n}\n")).collect();
        fs::write(directory.join(format!("file{n}.py")), lines)?;
    }
    for words in ["init -q", "add --all", "commit -qm first"] {
        git(&project, words).await?;
    }
    bench.runtime.workspaces().create("large").upstream(project.to_string_lossy()).await?;
    let began = Instant::now();
    let first = bench.runtime.sandboxes().create(&bench.template).workspace("large").await?;
    let checkout = began.elapsed();
    let sandboxes = [first.fork().await?, first];

    let mut submits = Vec::new();
    let mut syncs = Vec::new();
    for (n, sandbox) in (0..bench.samples).zip(sandboxes.iter().cycle()) {
        let file = |n| format!("part{}/module{}/file{}.py", n % 10, n % 250, n % 5000);
        let files = [0, 1, 2].map(|k| file(3 * n + k)).join(" ");
        ensure!(
            sandbox.shell(format!("echo {n} | tee -a {files}")).output().await?.status.success()
        );
        let began = Instant::now();
        let submission = sandbox.submit(format!("Change {n}")).await?;
        submits.push(began.elapsed());
        ensure!(matches!(submission, Submission::Landed { merged, .. } if merged == (n > 0)));
        let began = Instant::now();
        ensure!(sandbox.sync().await?.conflicts.is_empty());
        syncs.push(began.elapsed());
    }
    samples::heading();
    samples::row("Submit of 3 files in 5,000", submits);
    samples::row("Sync", syncs);
    println!("\nCreating a sandbox with that checkout took {checkout:.1?}.");
    Ok(())
}
