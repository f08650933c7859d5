// E2B's JavaScript SDKs. test_e2b_javascript.py runs this against its server.
const assert = require("node:assert/strict");
const { after, before, test } = require("node:test");
const { setTimeout: pause } = require("node:timers/promises");
const e2b = require("e2b");
const { Sandbox } = require("@e2b/code-interpreter");

async function until(condition) {
  while (!(await condition())) await pause(50);
}

const failure = (type, words) => (error) => error instanceof type && error.message.includes(words);

const metadata = { sdk: "js & ü" };
const listed = async (state) =>
  (await Sandbox.list({ query: { metadata, state } }).nextItems()).map((it) => it.sandboxId);

let sandbox;
before(async () => (sandbox = await Sandbox.create({ metadata, envs: { A: "a" }, timeoutMs: 3_600_000 })));
after(() => sandbox.kill());

test("commands", async () => {
  const options = { envs: { B: "b" }, cwd: "/tmp", user: "nobody" };
  assert.equal((await sandbox.commands.run("echo $A $B $PWD $(id -un)", options)).stdout, "a b /tmp nobody\n");
  const failed = await sandbox.commands.run("echo no >&2; exit 3").catch((error) => error);
  assert.ok(failed instanceof e2b.CommandExitError);
  assert.deepEqual([failed.exitCode, failed.stderr], [3, "no\n"]);
  await assert.rejects(sandbox.commands.run("sleep 600", { timeoutMs: 1000 }), e2b.TimeoutError);
  await until(async () => (await sandbox.commands.list()).length === 0);
});

test("background commands take input and can be found again", async () => {
  const handle = await sandbox.commands.run("cat", { background: true, stdin: true });
  await handle.disconnect();
  assert.deepEqual((await sandbox.commands.list()).map((it) => it.pid), [handle.pid]);
  const again = await sandbox.commands.connect(handle.pid);
  await sandbox.commands.sendStdin(handle.pid, "é\n");
  await sandbox.commands.closeStdin(handle.pid);
  assert.equal((await again.wait()).stdout, "é\n");
  const sleeper = await sandbox.commands.run("sleep 600", { background: true });
  assert.deepEqual([await sleeper.kill(), await sleeper.kill()], [true, false]);
  await assert.rejects(sandbox.commands.connect(999_999), e2b.NotFoundError);
});

test("terminals", async () => {
  let shown = "";
  const terminal = await sandbox.pty.create({ rows: 24, cols: 80, onData() {} });
  await terminal.disconnect();
  const again = await sandbox.pty.connect(terminal.pid, { onData: (data) => (shown += Buffer.from(data)) });
  await sandbox.pty.resize(terminal.pid, { rows: 31, cols: 101 });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await again.wait();
  assert.match(shown, /31 101/);
  assert.equal(await sandbox.pty.kill((await sandbox.pty.create({ rows: 24, cols: 80, onData() {} })).pid), true);
});

test("files and watching", async () => {
  const { files } = sandbox;
  const seen = [];
  assert.deepEqual([await files.makeDir("/tmp/f"), await files.makeDir("/tmp/f")], [true, false]);
  const watcher = await files.watchDir("/tmp/f", (event) => seen.push(`${event.type} ${event.name}`));
  assert.equal((await files.write("/tmp/f/é b", "text")).path, "/tmp/f/é b");
  await until(() => seen.includes("write é b"));
  await watcher.stop();
  await files.write([{ path: "/tmp/f/sub/one", data: new Uint8Array([0, 255]).buffer }, { path: "/tmp/f/two", data: "" }]);
  assert.equal(await files.read("/tmp/f/é b"), "text");
  assert.deepEqual([...(await files.read("/tmp/f/sub/one", { format: "bytes" }))], [0, 255]);
  assert.equal((await files.rename("/tmp/f/two", "/tmp/f/three")).name, "three");
  assert.deepEqual((await files.list("/tmp/f", { depth: 2 })).map((it) => it.name), ["sub", "one", "three", "é b"]);
  assert.equal((await files.getInfo("/tmp/f/sub/one")).size, 2);
  await files.remove("/tmp/f");
  assert.equal(await files.exists("/tmp/f"), false);
  await assert.rejects(files.read("/tmp/f"), e2b.FileNotFoundError);
  await assert.rejects(files.list("/tmp/f"), e2b.FileNotFoundError);
});

test("network rules", async () => {
  const line = "for n in a b; do curl -sf https://$n.example.test > /dev/null && printf $n; done; true";
  assert.equal((await sandbox.commands.run(line)).stdout, "ab");
  await sandbox.updateNetwork({ allowOut: ["b.example.test"], denyOut: [e2b.ALL_TRAFFIC] });
  assert.equal((await sandbox.commands.run(line)).stdout, "b");
});

test("code keeps its variables through a pause, a snapshot and a fork", async () => {
  const ran = await sandbox.runCode("x = 6\nprint('out', end='')\nx * 7");
  assert.deepEqual([ran.text, ran.logs.stdout], ["42", ["out"]]);
  assert.equal((await sandbox.runCode("1 / 0")).error.name, "ZeroDivisionError");
  assert.deepEqual([await sandbox.pause(), await sandbox.isRunning()], [true, false]);
  assert.deepEqual([await listed(["paused"]), await listed(["running"])], [[sandbox.sandboxId], []]);
  const { snapshotId } = await (await Sandbox.connect(sandbox.sandboxId)).createSnapshot();
  assert.deepEqual((await sandbox.listSnapshots().nextItems()).map((it) => it.snapshotId), [snapshotId]);
  const [fork] = await sandbox.fork();
  const restored = await Sandbox.create(snapshotId);
  for (const other of [fork, restored]) assert.equal((await other.runCode("x += 1; x")).text, "7");
  assert.deepEqual((await fork.getInfo()).metadata, metadata);
  assert.equal(await Sandbox.deleteSnapshot(snapshotId), true);

  await fork.setTimeout(1000);
  await until(async () => !(await fork.isRunning()));
  assert.deepEqual([await Sandbox.kill(restored.sandboxId), await Sandbox.kill(restored.sandboxId)], [true, false]);
  await assert.rejects(Sandbox.connect(restored.sandboxId), e2b.SandboxNotFoundError);
  await assert.rejects(restored.commands.run("true"), e2b.SandboxNotFoundError);
  await assert.rejects(restored.runCode("1"), e2b.TimeoutError);
});

test("a timeout can pause, and traffic resume", async () => {
  const lifecycle = { onTimeout: "pause", autoResume: true };
  const other = await Sandbox.create({ timeoutMs: 1000, lifecycle, network: { denyOut: ["a.example.test"] } });
  await until(async () => (await other.getInfo()).state === "paused");
  const refused = await other.commands.run("curl -sSf https://a.example.test").catch((error) => error);
  assert.ok(refused instanceof e2b.CommandExitError);
  assert.match(refused.stderr, /403/);
  assert.deepEqual((await other.getInfo()).network.denyOut, ["a.example.test"]);
  await other.kill();
});

test("code contexts", async () => {
  const context = await sandbox.createCodeContext({ cwd: "/tmp" });
  assert.equal((await sandbox.runCode("import os; os.getcwd()", { context })).text, "/tmp");
  await sandbox.removeCodeContext(context);
  assert.deepEqual((await sandbox.listCodeContexts()).map((it) => it.id), ["python"]);
});

test("metrics and signed URLs", async () => {
  assert.equal((await sandbox.getMetrics())[0].cpuCount, 1);
  await sandbox.files.write("/tmp/signed", "content");
  assert.equal(await (await fetch(await sandbox.downloadUrl("/tmp/signed"))).text(), "content");
});

test("refusals", async () => {
  await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), e2b.AuthenticationError);
  await assert.rejects(Sandbox.create("missing"), failure(e2b.SandboxError, "space template build"));
  await assert.rejects(Sandbox.create({ volumeMounts: { "/data": "volume" } }), /is not supported/);
});

test("a template is built from an image", async () => {
  const options = { memoryMB: 128, apiKey: process.env.SPACE_TEST_ADMIN_KEY };
  const image = () => e2b.Template({ fileContextPath: __dirname }).fromImage(`tar:${process.env.SPACE_TEST_SMALL_ROOT}`);
  await assert.rejects(e2b.Template.build(image(), "js", { memoryMB: 128 }), failure(e2b.BuildError, "admin"));
  await e2b.Template.build(image().copy("*.txt", "/srv"), "js", options);
  assert.deepEqual([await e2b.Template.exists("js"), await e2b.Template.exists("other")], [true, false]);
  const made = await Sandbox.create("js");
  assert.match(await made.files.read("/srv/requirements.txt"), /e2b==/);
  await made.kill();
});
