//! How long a guest stands still when it moves between two nodes, loaded and empty.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use space_sandbox::{Runtime, Size, Timeline};
use space_testbed::Cluster;
use tokio::task::block_in_place;

use crate::{
    Bench, TRUE, shell,
    table::{self, Row},
};

/// Holds data that neither compresses nor repeats, and notes its longest wait for the next tick. The
/// guest's clock is set when it is restored. A new file `longest` begins the next measurement.
const PROGRAM: &str = "
import os, random, sys, time
data = [random.randbytes(1 << 20) for _ in range(int(sys.argv[1]) >> 20)]
last = time.time()
while True:
    time.sleep(0.01)
    now = time.time()
    if not os.path.exists('/dev/shm/longest'):
        longest = 0
    if now - last > longest:
        longest = now - last
        open('/dev/shm/next', 'w').write(f'{longest}')
        os.rename('/dev/shm/next', '/dev/shm/longest')
    last = now
";
const AWAIT_TICK: &str = "until [ -e /dev/shm/longest ]; do sleep 0.1; done";

/// Moves a new sandbox. Returns its longest standstill, and how long the whole move took.
async fn sample(runtime: &Runtime, held: Size) -> Result<[Duration; 2]> {
    let sandbox = runtime.sandboxes().create("moving").timeline(Timeline::off()).await?;
    let mut python = sandbox.command("python3");
    python.args(["-c", PROGRAM, &held.as_bytes().to_string()]).detached(true).spawn().await?;
    shell(&sandbox, &format!("{AWAIT_TICK}; rm /dev/shm/longest; {AWAIT_TICK}")).await?;
    let (node, began) = (sandbox.inspect().await?.node, Instant::now());
    sandbox.relocate().await?;
    sandbox.resume().await?;
    let whole = began.elapsed();
    ensure!(sandbox.inspect().await?.node != node, "it has not moved");
    let longest = shell(&sandbox, "sleep 0.5; cat /dev/shm/longest").await?.parse()?;
    sandbox.remove().await?;
    Ok([Duration::from_secs_f64(longest), whole])
}

pub(crate) async fn run(bench: &Bench, image: &str) -> Result<()> {
    let space = std::env::current_exe()?.with_file_name("space");
    let mut cluster = block_in_place(|| Cluster::start(&space, "30s"))?;
    block_in_place(|| cluster.grow(1, 2, &[&format!("--backend={}", bench.backend)]))?;
    let key = cluster.admin_key(&cluster.controls[0])?;
    let runtime = Runtime::connect(&cluster.controls[0].url).key(&*key).await?;
    let memory = Size::bytes(2 * bench.held.as_bytes());
    runtime.templates().build("moving").image(image).memory(memory).await?;

    let mut rows: [[Row; 2]; 2] = Default::default();
    for _ in 0..bench.samples.div_ceil(10) {
        for (held, rows) in [Size::bytes(0), bench.held].into_iter().zip(&mut rows) {
            let times = sample(&runtime, held).await?;
            rows.iter_mut().zip(times).for_each(|(row, time)| row.add(TRUE, time));
        }
    }
    let [[still, whole], [loaded_still, loaded_whole]] = rows;
    table::heading();
    still.print("Move, empty: the standstill");
    loaded_still.print_over("Move, loaded: the standstill", &still, "empty");
    whole.print("Move, empty: from start to end");
    loaded_whole.print("Move, loaded: from start to end");
    Ok(())
}
