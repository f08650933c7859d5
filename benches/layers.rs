//! What a checkpoint costs without reflinks, where it has to look for what has changed on the disk.

use std::time::Instant;

use anyhow::Result;
use space_sandbox::{Runtime, Size, Timeline};

use crate::{
    Bench, TRUE, shell,
    table::{self, Row},
};

const WRITE: &str = "dd if=/dev/urandom of=/data bs=1M count=1 conv=notrunc,fsync seek=";
const KEEP_WRITING: &str = "import os, time
file = os.open('/busy', os.O_WRONLY | os.O_CREAT | os.O_DSYNC)
while True: os.pwrite(file, os.urandom(4096), 0), time.sleep(0.05)";

pub(crate) async fn run(bench: &Bench, image: &str) -> Result<()> {
    let home = tempfile::tempdir()?;
    std::fs::create_dir(home.path().join("storage"))?;
    let storage = space_store::open(home.path())?;
    if storage.info().reflinks {
        println!("Layers were not measured: the temporary directory has reflinks.");
        return Ok(());
    }
    let builder = Runtime::builder().home(home.path()).backend(bench.backend);
    let runtime = builder.storage(storage.clone()).setup().await?.open().await?;
    table::heading();
    for data in [Size::mib(1), bench.held] {
        let sandbox = runtime.sandboxes().create(image).timeline(Timeline::off()).await?;
        shell(&sandbox, &format!("yes | head -c {} > /data", data.as_bytes())).await?;
        sandbox.checkpoint().await?;
        for state in ["at rest", "writing"] {
            if state == "writing" {
                sandbox
                    .command("python3")
                    .args(["-c", KEEP_WRITING])
                    .detached(true)
                    .spawn()
                    .await?;
            }
            let [mut total, mut pause] = [Row::default(), Row::default()];
            let before = storage.used().await?;
            for count in 0..bench.samples {
                shell(&sandbox, &format!("{WRITE}{}", u64::from(count) % data.as_mib())).await?;
                let began = Instant::now();
                pause.add(TRUE, sandbox.checkpoint().await?.pause());
                total.add(TRUE, began.elapsed());
            }
            let added = storage.used().await?.as_mib().saturating_sub(before.as_mib());
            total.print(&format!("{data} on disk, {state}: checkpoint"));
            pause.print(&format!("{data} on disk, {state}: the pause"));
            let each = added as f64 / f64::from(bench.samples);
            table::value(&format!("{data} on disk, {state}: MiB for each"), each);
        }
        sandbox.remove().await?;
    }
    Ok(runtime.close().await?)
}
