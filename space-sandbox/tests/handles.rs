//! Handles and futures can cross threads. This is checked as it compiles.

use space_sandbox::*;

fn shareable<T: Send + Sync + Unpin + 'static>() {}
fn sendable(_: impl Send) {}

#[allow(dead_code)]
fn handles() {
    shareable::<(Runtime, RuntimeBuilder, Sandbox, Template, Checkpoint, Error)>();
    shareable::<(Command, Child, ChildInput, ChildOutput, Files, FileReader, FileWriter)>();
    shareable::<(Watcher, PortStream, Forward, BuildTemplate, Events, Bucket, SandboxInfo)>();
    shareable::<(Policy, Network, Secret, SandboxSecret, Loan, Approvals, Audit, Decision)>();
    shareable::<(Pools, SetPool, PoolInfo)>();
}

#[allow(dead_code)]
fn futures(runtime: Runtime, sandbox: Sandbox, checkpoint: Checkpoint, mut child: Child) {
    sendable(Runtime::builder().setup());
    sendable(Runtime::open(""));
    sendable(sandbox.command("").output());
    sendable(sandbox.command("").spawn());
    sendable(sandbox.attach(child.id()));
    sendable(sandbox.fs().read(""));
    sendable(sandbox.fs().write("", ""));
    sendable(sandbox.fork().many(2));
    sendable(sandbox.rewind(&checkpoint));
    sendable(sandbox.push(&Bucket::new("")));
    sendable(Runtime::connect(""));
    sendable(runtime.checkpoints().changes(checkpoint.id(), checkpoint.id()));
    sendable(sandbox.secret("").lend());
    sendable(sandbox.secret("").set(""));
    sendable(runtime.configure(Network::new()));
    sendable(child.kill());
    sendable(child.wait_with_output());
    sendable(runtime.checkpoints().list());
    sendable(runtime.close());
}
