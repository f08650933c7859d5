//! A cluster on loopback, to try things on.

use anyhow::Result;
use signal_hook::{
    consts::{SIGHUP, SIGINT, SIGTERM},
    iterator::Signals,
};
use space_testbed::Cluster;
use xshell::Shell;

use crate::build::Programs;

/// Passes the fixtures on to the testbed, which reads this process's own environment.
pub(crate) fn name_servers(sh: &Shell) -> Result<()> {
    for name in ["SPACE_TOOLS", "SPACE_TEST_POSTGRES", "SPACE_TEST_WEED"] {
        // SAFETY: this program has no other thread.
        unsafe { std::env::set_var(name, sh.var(name)?) };
    }
    Ok(())
}

/// Runs until it is interrupted, and leaves nothing.
pub(crate) fn run(sh: &Shell, programs: &Programs) -> Result<()> {
    name_servers(sh)?;
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let space = programs.path("space")?;
    let mut cluster = Cluster::start(space, "30s")?;
    cluster.grow(2, 3, &[])?;
    let key = cluster.admin_key(&cluster.controls[0])?;
    let [first, second] = [0, 1].map(|n| &cluster.controls[n].url);
    println!("export SPACE_URL={first} SPACE_KEY={key} # or {second}");
    println!("{} run tar:{} -- uname -a", space.display(), sh.var("SPACE_TEST_ROOT")?);
    println!("The homes and the logs are in {}. Ctrl-C ends it all.", cluster.home("").display());
    signals.forever().next();
    Ok(())
}
