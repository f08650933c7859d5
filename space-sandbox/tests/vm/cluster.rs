//! The fixture as a cluster in this process, so that the tests of one runtime run on that too.

use std::{fs, os::unix::fs::symlink, path::Path, sync::Arc, time::Duration};

use space_sandbox::{
    Backend, Bucket, Cluster, ErrorKind::HostSetup, IsolationLevel, Result, Runtime, Size, Wall,
    backend::Directory,
};
use space_server::{Api, Listen, Server};
use space_testbed::Postgres;

use crate::{
    Fixture, assert_fails, builder,
    catalog::{apply, vm_test},
    remote, root,
};

/// Its nodes read the configuration in `home`, which is that of the control plane.
pub(crate) async fn fixture(home: &Path) -> Result<(Fixture, Vec<Runtime>, Arc<Postgres>)> {
    let postgres = tokio::task::block_in_place(Postgres::start).unwrap();
    fs::create_dir_all(home.join("bucket"))?;
    fs::write(home.join("config.toml"), "# Nothing yet.")?;
    let bucket = Bucket::new(home.join("bucket").to_string_lossy());
    let cluster =
        Cluster::new(postgres.url(), bucket, "k".repeat(32)).lease(Duration::from_secs(120));
    let runtime = builder(home).control(cluster.clone()).open().await?;
    let mut nodes = Vec::new();
    for name in ["one", "two"] {
        fs::create_dir(home.join(name))?;
        for file in ["config.toml", "ca.pem"] {
            symlink(home.join(file), home.join(name).join(file))?;
        }
        let node = builder(&home.join(name)).node(cluster.clone(), name).open().await?;
        tokio::spawn(Server::bind(&node)?.listen(Listen::on(([127, 0, 0, 1], 0)))?.run());
        nodes.push(node);
    }
    while runtime.nodes().list().await?.iter().any(|node| node.url.is_none()) {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    let template = runtime.templates().build("debian").image(root()).memory(Size::mib(256)).await?;
    let url = remote::serve(Api::new(&runtime)?, home)?;
    let storage = Directory::open(&home.join("control"))?;
    let fixture = Fixture {
        runtime,
        template,
        storage: Arc::new(storage),
        url,
        home: home.into(),
        routes: Arc::default(),
    };
    Ok((fixture, nodes, postgres.into()))
}

#[apply(vm_test!)]
#[needs(Postgres)]
async fn a_control_plane_holds_its_nodes_to_what_it_requires(_: Fixture) -> Result<()> {
    let postgres = tokio::task::block_in_place(Postgres::start).unwrap();
    let home = tempfile::tempdir()?;
    fs::create_dir(home.path().join("bucket"))?;
    let bucket = Bucket::new(home.path().join("bucket").to_string_lossy());
    let cluster = Cluster::new(postgres.url(), bucket, "k".repeat(32));
    let control = |name: &str| builder(&home.path().join(name)).control(cluster.clone());
    let strict = control("strict").require(IsolationLevel::Hardware).open().await?;
    assert_eq!(strict.isolation().level, IsolationLevel::Emulated, "it has no node yet");

    let node =
        builder(&home.path().join("node")).backend(Backend::Qemu).node(cluster.clone(), "weak");
    let node = node.open().await?;
    let lacking = control("walled").require_walls(&[Wall::Seccomp, Wall::Unknown]).open().await;
    assert_fails(lacking, HostSetup, "is not available on the node weak");
    control("walled").require_walls(&[Wall::Seccomp]).open().await?.close().await?;
    if node.isolation().level < IsolationLevel::Hardware {
        let late = control("late").require(IsolationLevel::Hardware).open().await;
        assert_fails(late, HostSetup, "hardware isolation is required, and the node weak has qemu");
        while strict.sandboxes().create("none").await.unwrap_err().kind() != HostSetup {}
        assert_eq!(strict.nodes().list().await?.len(), 1);
    }
    node.close().await?;
    strict.close().await
}
