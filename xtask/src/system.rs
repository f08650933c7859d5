//! The system packages that building and testing need, on Debian and Ubuntu.

use std::path::PathBuf;

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

/// What it takes to build SPACE, and to run it on a Debian root.
pub(crate) const FOR_THE_DEMO: &[&str] = &[
    "btrfs-progs",
    "build-essential",
    "ca-certificates",
    "debian-archive-keyring",
    "e2fsprogs",
    "libbtrfsutil-dev",
    "libclang-dev",
    "mmdebstrap",
    "pkg-config",
];

/// What the tests need as well.
pub(crate) const FOR_TESTS: &[&str] = &[
    "busybox-static",
    "curl",
    "docker-registry",
    "erofs-utils",
    "git",
    "git-lfs",
    "openssl",
    "patchelf",
    "pgbouncer",
    "postgresql",
    "python3-venv",
    "skopeo",
    "umoci",
];

/// The packages whose servers Debian starts, now and at each boot. The tests start their own.
/// With each is the package that has its unit, which is the user's own if it is there already.
const SERVERS: [(&str, &str); 3] = [
    ("docker-registry", "docker-registry"),
    ("pgbouncer", "pgbouncer"),
    ("postgresql", "postgresql-common"),
];

const BACKPORTS: &str = "bookworm-backports";

/// Installs QEMU, and those `packages` that are missing.
pub(crate) fn install(sh: &Shell, packages: &[&str]) -> Result<()> {
    let installed =
        cmd!(sh, "dpkg-query --show --showformat").arg("${db:Status-Status} ${Package}\n").read();
    let Ok(installed) = installed else {
        println!("Without apt, install QEMU 8.2 or later and the likes of: {}", packages.join(" "));
        return Ok(());
    };
    let has = |package: &str| {
        installed.lines().any(|line| line.strip_prefix("installed ") == Some(package))
    };
    let mut missing: Vec<_> =
        packages.iter().filter(|package| !has(package)).map(|p| p.to_string()).collect();
    let needs_qemu = qemu_version(sh) < Some((8, 2));
    if missing.is_empty() && !needs_qemu {
        return Ok(());
    }
    let qemu = needs_qemu.then_some("qemu-system-x86");
    println!(
        "These system packages are needed, and will be installed: {} {}",
        missing.join(" "),
        qemu.unwrap_or("")
    );

    // One source that cannot be reached does not keep the others from being used.
    let update = || as_root(sh).args(["apt-get", "update", "-qq"]).ignore_status().run();
    let install = || as_root(sh).args(["apt-get", "install", "-qqy", "--no-install-recommends"]);
    update()?;
    if needs_qemu && sh.read_file("/etc/os-release")?.contains("VERSION_CODENAME=bookworm") {
        add_backports(sh)?;
        update()?;
        install().args(["--target-release", BACKPORTS]).args(qemu).run()?;
    } else {
        missing.extend(qemu.map(String::from));
    }
    let is_new = |(name, owner): &(&str, &str)| missing.iter().any(|it| it == name) && !has(owner);
    let units: Vec<_> = SERVERS.into_iter().filter(is_new).map(|(name, _)| name).collect();
    if units.is_empty() || find(sh, "systemctl").is_none() {
        return Ok(install().args(missing).run()?);
    }
    // A masked unit does not start, even if this task is interrupted.
    let systemctl = |verb| as_root(sh).args(["systemctl", "--quiet", verb]).args(&units).run();
    systemctl("mask")?;
    install().args(missing).run()?;
    Ok(systemctl("unmask").and_then(|()| systemctl("disable"))?)
}

/// Debian 12 has QEMU 7.2. Its backports, on the mirror that apt already uses, have a newer one.
fn add_backports(sh: &Shell) -> Result<()> {
    let targets = cmd!(sh, "apt-get indextargets --format").arg("$(RELEASE) $(REPO_URI)").read()?;
    if targets.contains(BACKPORTS) {
        return Ok(());
    }
    let mirror = targets
        .lines()
        .find_map(|line| line.strip_prefix("bookworm "))
        .context("apt has no Debian mirror")?;
    let write = as_root(sh).args(["tee", "/etc/apt/sources.list.d/space-backports.list"]);
    Ok(write.stdin(format!("deb {mirror} {BACKPORTS} main\n")).run()?)
}

fn qemu_version(sh: &Shell) -> Option<(u32, u32)> {
    let text = cmd!(sh, "qemu-system-x86_64 --version").read().ok()?;
    let mut numbers = text.split_once("version ")?.1.split('.').map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

/// Runs its arguments as root.
pub(crate) fn as_root(sh: &Shell) -> Cmd<'_> {
    let env = if is_root(sh) { sh.cmd("env") } else { sh.cmd("sudo").arg("env") };
    env.arg("DEBIAN_FRONTEND=noninteractive")
}

pub(crate) fn is_root(sh: &Shell) -> bool {
    cmd!(sh, "id -u").read().is_ok_and(|id| id == "0")
}

pub(crate) fn find(sh: &Shell, program: &str) -> Option<PathBuf> {
    let path = format!("{}:/usr/sbin:/sbin", sh.var("PATH").ok()?);
    std::env::split_paths(&path)
        .map(|directory| directory.join(program))
        .find(|path| path.is_file())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is done to install the tests' servers on a machine that has `installed`.
    fn calls(installed: &str) -> String {
        let sh = Shell::new().unwrap();
        let bin = sh.create_temp_dir().unwrap();
        let script = r#"cd "$0"
            make() { printf '#!/bin/sh\n%s\n' "$2" > $1; chmod +x $1; }
            make dpkg-query "echo installed $1"
            make qemu-system-x86_64 'echo version 10.0.2'
            make sudo 'exec "$@"'
            for tool in apt-get systemctl; do make $tool "echo \"\$@\" >> $0/calls"; done"#;
        let directory = bin.path();
        cmd!(sh, "sh -ec {script} {directory} {installed}").quiet().run().unwrap();
        sh.set_var("PATH", format!("{}:/usr/bin:/bin", directory.display()));
        install(&sh, &["git", "pgbouncer", "postgresql"]).unwrap();
        let calls = sh.read_file(directory.join("calls")).unwrap();
        let words = calls.split_whitespace().filter(|word| !word.starts_with('-'));
        Vec::from_iter(words).join(" ")
    }

    #[test]
    fn a_new_server_never_starts_and_the_users_own_is_left_alone() {
        assert_eq!(
            calls("git"),
            "update mask pgbouncer postgresql install pgbouncer postgresql \
             unmask pgbouncer postgresql disable pgbouncer postgresql"
        );
        assert_eq!(
            calls("postgresql-common"),
            "update mask pgbouncer install git pgbouncer postgresql unmask pgbouncer disable pgbouncer"
        );
    }
}
