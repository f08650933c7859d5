//! `space` against microsandbox's `msb`, in turns: the same image and memory, and homes on one Btrfs.

use std::{
    cell::Cell,
    io::Read,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use rustix::{
    mount::{MountPropagationFlags, mount_change},
    thread::UnshareFlags,
};
use space_sandbox::Size;

use crate::{
    PYTHON, TRUE,
    search::{Tree, search},
    table::Row,
};

const OPERATIONS: [&str; 4] = ["create", "checkpoint", "fork", "restore"];

pub(crate) struct Contest {
    pub(crate) msb: PathBuf,
    /// An OCI layout with the tag `python`.
    pub(crate) layout: PathBuf,
    pub(crate) memory: Size,
    /// What a loaded guest holds. It has twice as much memory.
    pub(crate) held: Size,
    pub(crate) rounds: u32,
    /// Those of the tree search.
    pub(crate) steps: u32,
}

struct Cli {
    program: PathBuf,
    home: (&'static str, PathBuf),
    /// How many nodes its searches have made.
    nodes: Cell<u32>,
}

impl Cli {
    fn run(&self, line: &str) -> Result<String> {
        let mut command = Command::new(&self.program);
        output(command.env(self.home.0, &self.home.1).args(line.split(' ')))
    }

    /// Has the sandbox `first` hold `size` in a file in its memory.
    fn load(&self, size: Size) -> Result<()> {
        // The image has no `mount`, and `/dev/shm` holds too little.
        let mount = "__import__('ctypes').CDLL(None).mount(b'data',b'/mnt',b'tmpfs',0,b'size=90%')";
        self.run(&format!("exec first -- python3 -c exit({mount})"))?;
        let write = format!(
            "open('/mnt/data','wb').writelines([__import__('os').urandom(2**20)]*{})",
            size.as_mib()
        );
        self.run(&format!("exec first -- python3 -c {write}")).map(drop)
    }

    /// Searches from the sandbox `first`, and removes every node.
    fn search(&self, steps: u32) -> Result<Row> {
        let (row, nodes) =
            search(self, "first".into(), steps).now_or_never().expect("it never waits")?;
        self.run(&format!("rm --force {}", nodes.join(" "))).map(|_| row)
    }

    /// Returns once it listens.
    fn serve(&self) -> Result<Child> {
        let mut command = Command::new(&self.program);
        let mut server =
            command.env(self.home.0, &self.home.1).arg("serve").stdout(Stdio::piped()).spawn()?;
        server.stdout.as_mut().context("it has no output")?.read_exact(&mut [0])?;
        Ok(server)
    }

    /// Times `line`, and `argv` in the sandbox `name`. Returns what `line` printed.
    fn time(&self, row: &mut Row, line: &str, name: &str, argv: &[&str]) -> Result<String> {
        // Neither pays for what the other has left unwritten.
        rustix::fs::syncfs(std::fs::File::open(".")?)?;
        let start = Instant::now();
        let printed = self.run(line)?;
        self.run(&format!("exec {name} -- {}", argv.join(" ")))?;
        row.add(argv, start.elapsed());
        Ok(printed)
    }
}

impl Tree for Cli {
    type Node = String;

    async fn expand(&self, parent: &String, argv: &[&str]) -> Result<String> {
        let name = format!("node-{}", self.nodes.replace(self.nodes.get() + 1));
        self.run(&format!("fork {parent} --name {name}"))?;
        self.run(&format!("exec {name} -- {}", argv.join(" "))).map(|_| name)
    }

    async fn remove(&self, node: String) -> Result<()> {
        self.run(&format!("rm --force {node}")).map(drop)
    }
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output().with_context(|| format!("{command:?}"))?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().into())
}

impl Contest {
    /// The calling thread must be its own. It gets a mount namespace, so that the mount goes with it.
    pub(crate) fn run(&self, scratch: &Path) -> Result<()> {
        // SAFETY: the threads go on sharing their descriptors.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
        mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
        let prepare = r#"truncate -s 24G btrfs.img; mkfs.btrfs -q btrfs.img; mkdir m
            mount -t btrfs -o loop,noatime btrfs.img m; tar -C "$0" -cf m/image.tar ."#;
        output(Command::new("sh").args(["-ec", prepare]).arg(&self.layout).current_dir(scratch))?;
        std::env::set_current_dir(scratch.join("m"))?;
        let space = std::env::current_exe()?.with_file_name("space");
        let space =
            Cli { program: space, home: ("SPACE_HOME", scratch.join("m/space")), nodes: 0.into() };
        let msb = Cli {
            program: self.msb.clone(),
            home: ("MSB_HOME", scratch.join("m/msb")),
            nodes: 0.into(),
        };
        let outcome = self.compare(&space, &msb).and_then(|()| self.compare_loaded(&space, &msb));
        let _ = msb.run("rm --force first fork restored");
        space.run("shutdown").and(outcome)
    }

    /// After `compare`, which has given both their image.
    fn compare_loaded(&self, space: &Cli, msb: &Cli) -> Result<()> {
        let memory = format!("--memory {}M", 2 * self.held.as_mib());
        let mut server = space.serve()?;
        let [mut ours, mut theirs]: [[Row; 4]; 2] = Default::default();
        let mut second_fork = Row::default();
        for round in 1..=self.rounds {
            let [checkpoint, fork, restore, step] = &mut ours;
            space.run(&format!("create python --name first {memory}"))?;
            space.load(self.held)?;
            // The first has all the data to write, for both.
            let first = space.run("checkpoint first")?;
            let id = space.time(checkpoint, "checkpoint first", "first", TRUE)?;
            space.time(fork, "fork first --name fork", "fork", TRUE)?;
            space.time(restore, &format!("create {id} --name restored"), "restored", TRUE)?;
            space.run(&format!("rm fork restored {first} {id}"))?;
            // The first has read the new base into the page cache.
            space.time(&mut second_fork, "fork first --name fork", "fork", TRUE)?;
            space.run("rm fork")?;
            let steps = if round == self.rounds { self.steps } else { 0 };
            *step = space.search(steps)?;

            let [checkpoint, fork, restore, step] = &mut theirs;
            msb.run(&format!("create python --name first --cpus 1 {memory} --pull never"))?;
            msb.load(self.held)?;
            msb.run(&format!("snapshot create first{round} --sandbox first --full"))?;
            let line = format!("snapshot create loaded{round} --sandbox first --full");
            msb.time(checkpoint, &line, "first", TRUE)?;
            msb.time(fork, "fork first --name fork", "fork", TRUE)?;
            let line = format!("restore first:loaded{round} --name restored --cow-mem");
            msb.time(restore, &line, "restored", TRUE)?;
            msb.run("rm --force fork restored")?;
            *step = msb.search(steps)?;
        }
        space.run("shutdown")?;
        ensure!(server.wait()?.success(), "the runtime failed");
        let operations = ["checkpoint", "fork", "restore", "a step of a search"];
        for ((operation, ours), theirs) in operations.iter().zip(&ours).zip(&theirs) {
            ours.print(&format!("Loaded: space: {operation}"));
            theirs.print_over(&format!("Loaded: msb: {operation}"), ours, "space");
        }
        second_fork.print("Loaded: space: a second fork");
        Ok(())
    }

    fn compare(&self, space: &Cli, msb: &Cli) -> Result<()> {
        let memory = format!("--memory {}M", self.memory.as_mib());
        std::os::unix::fs::symlink(&self.layout, "layout")?;
        space.run(&format!("template build python --from oci:layout:python {memory}"))?;
        msb.run("load --input image.tar")?;
        let [mut ours, mut theirs]: [[Row; 4]; 2] = Default::default();
        let [mut pooled, mut cold, mut clients]: [Row; 3] = Default::default();
        let commands = std::iter::repeat_n(TRUE, self.rounds as usize).chain([PYTHON]);
        for (round, argv) in commands.enumerate() {
            space.run("shutdown")?;
            space.time(&mut cold, "create python --name first", "first", argv)?;
            space.time(&mut clients, "inspect first", "first", argv)?;
            space.run("rm first")?;
            // The background runtime ends with its last sandbox, and this one stays.
            space.run("shutdown")?;
            let mut server = space.serve()?;
            let [create, checkpoint, fork, restore] = &mut ours;
            space.time(create, "create python --name first", "first", argv)?;
            let id = space.time(checkpoint, "checkpoint first", "first", argv)?;
            space.time(fork, "fork first --name fork", "fork", argv)?;
            space.time(restore, &format!("create {id} --name restored"), "restored", argv)?;
            space.run(&format!("rm first fork restored {id}"))?;
            space.run("pool set python --size 1")?;
            space.time(&mut pooled, "create python --name first", "first", argv)?;
            space.run("pool rm python")?;
            space.run("rm first")?;
            space.run("shutdown")?;
            ensure!(server.wait()?.success(), "the runtime failed");

            let [create, checkpoint, fork, restore] = &mut theirs;
            let line = format!("create python --name first --cpus 1 {memory} --pull never");
            msb.time(create, &line, "first", argv)?;
            let line = format!("snapshot create s{round} --sandbox first --full");
            msb.time(checkpoint, &line, "first", argv)?;
            msb.time(fork, "fork first --name fork", "fork", argv)?;
            let line = format!("restore first:s{round} --name restored --cow-mem");
            msb.time(restore, &line, "restored", argv)?;
            msb.run("rm --force first fork restored")?;
        }
        let version = msb.run("--version")?;
        for ((operation, ours), theirs) in OPERATIONS.iter().zip(&ours).zip(&theirs) {
            ours.print(&format!("space: {operation}"));
            theirs.print_over(&format!("{version}: {operation}"), ours, "space");
        }
        cold.print("space: create, starting the runtime too");
        theirs[0].print_over(&format!("{version}: create"), &cold, "space, starting");
        clients.print("space: inspect, for the clients' own time");
        pooled.print("space: create, from a pool");
        theirs[0].print_over(&format!("{version}: create"), &pooled, "space, from a pool");
        Ok(())
    }
}
