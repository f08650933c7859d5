//! Real programs that ask much of a Linux machine.

use std::net::Ipv4Addr;

use space_sandbox::{Capability, Result, Sandbox};

use crate::{
    Fixture,
    catalog::{apply, vm_test},
    sh,
};

/// A sandbox in which PostgreSQL is running.
async fn server(fixture: &Fixture) -> Result<Sandbox> {
    let image = format!("tar:{}", std::env::var("SPACE_TEST_SERVER_ROOT").unwrap());
    let build = fixture.runtime.templates().build("server").image(image);
    let build =
        build.run("echo 'host all all 127.0.0.1/32 trust' > /etc/postgresql/15/main/pg_hba.conf");
    let template = build
        .start("pg_ctlcluster --foreground 15 main start")
        .ready("pg_isready -h localhost")
        .await?;
    fixture.runtime.sandboxes().create(&template).await
}

async fn query(sandbox: &Sandbox, sql: &str) -> Result<String> {
    let forward = sandbox.forward((Ipv4Addr::LOCALHOST, 0), 5432).await?;
    let url = format!("postgresql://postgres@{}/postgres", forward.local_addr());
    let output = tokio::process::Command::new("psql").args([&url, "-XAtqc", sql]).output().await?;
    assert!(output.status.success(), "{output:?}");
    Ok(String::from_utf8(output.stdout).unwrap())
}

#[apply(vm_test!)]
#[also(OnQemu)]
async fn postgres_serves_a_host_client_in_a_sandbox_and_its_fork(fixture: Fixture) -> Result<()> {
    let sandbox = server(&fixture).await?;
    query(&sandbox, "create table t (v text); insert into t values ('both')").await?;
    let fork = sandbox.fork().await?;
    query(&sandbox, "insert into t values ('parent')").await?;
    query(&fork, "insert into t values ('fork'); checkpoint").await?;
    assert_eq!(query(&sandbox, "select v from t order by v").await?, "both\nparent\n");
    assert_eq!(query(&fork, "select v from t order by v").await?, "both\nfork\n");
    Ok(())
}

#[apply(vm_test!)]
#[also(OnQemu)]
async fn programs_find_what_any_linux_has(fixture: Fixture) -> Result<()> {
    let sandbox = server(&fixture).await?;
    let python = "import multiprocessing as m, socket as s; print(m.Pool(2).map(abs, [-1, -2]), \
                  s.gethostbyname('localhost'), s.gethostbyname(s.gethostname()))";
    assert_eq!(
        sh(&sandbox, &format!("python3 -c \"{python}\"")).await?,
        "[1, 2] 127.0.0.1 127.0.1.1"
    );
    sandbox.fs().write("/etc/sudoers.d/all", "daemon ALL=(ALL) NOPASSWD: ALL\n").await?;
    let sudo = sandbox
        .command("sudo")
        .args(["id", "-u"])
        .user("daemon")
        .terminal(24, 80)
        .input("")
        .output()
        .await?;
    let is_root = sudo.stdout.trim_ascii().ends_with(b"0") && sudo.stdout.len() < 12;
    let has_setuid = fixture.runtime.isolation().has(Capability::Setuid);
    assert_eq!([sudo.status.success(), is_root], [has_setuid; 2], "{sudo:?}");
    assert!(
        sh(&sandbox, "ssh-keygen -qt ed25519 -N '' -f /key; cat /key.pub")
            .await?
            .contains(" root@sb-")
    );
    Ok(())
}

#[apply(vm_test!)]
#[needs(Time, Vm)]
async fn podman_runs_a_container(fixture: Fixture) -> Result<()> {
    let sandbox = server(&fixture).await?;
    sandbox.fs().upload(std::env::var("SPACE_TEST_SMALL_ROOT").unwrap(), "/small.tar").await?;
    sh(&sandbox, "podman import /small.tar small").await?;
    let inside = "echo $$; cat /sys/fs/cgroup/memory.max; grep -c ^overlay./.overlay /proc/mounts; ls /sys/class/net";
    let told =
        sh(&sandbox, &format!("podman run --rm --memory 64m small sh -c '{inside}'")).await?;
    assert_eq!(told, "1\n67108864\n1\neth0\nlo");
    let web = crate::web::Web::start(&fixture).await?;
    sandbox.set_policy(space_sandbox::Policy::new().allow(web.rule())).await?;
    assert_eq!(
        sh(&sandbox, &format!("podman run --rm small wget -qO- http://{}/sink", web.host)).await?,
        "0"
    );
    Ok(())
}
