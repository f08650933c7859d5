// The npm package, on the home of the Python tests, which has the template `base`.

import assert from "node:assert/strict";
import { once } from "node:events";
import * as fs from "node:fs/promises";
import { spawn } from "node:child_process";
import { connect } from "node:net";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { MiB, Runtime } from "space-sandbox";

const runtime = await Runtime.connect();
after(() => runtime.close());
const EVERY_BYTE = Buffer.from([...Array(256).keys()]);

async function until(condition: () => Promise<unknown>) {
  while (!(await condition())) await sleep(50);
}

test("a command has its settings, and bytes stay bytes", async () => {
  await using sandbox = await runtime.sandboxes.create("base");
  const ran = await sandbox.shell("echo $A $PWD; cat >&2; exit 3", { env: { A: "a b" }, workdir: "/tmp", input: EVERY_BYTE });
  assert.deepEqual([ran.stdout, ran.stderrBytes, ran.code], ["a b /tmp\n", EVERY_BYTE, 3]);
  assert.throws(() => ran.check(), { kind: "command_failed" });
  assert.ok((await sandbox.run(["sleep", "1000"], { timeout: "200ms" })).timed_out);
  const large = Buffer.alloc(20 * MiB, EVERY_BYTE);
  assert.ok((await sandbox.run(["cat"], { input: large })).stdoutBytes.equals(large));
  assert.ok((await sandbox.run(["true"], { input: large })).success);
  let seen = 0;
  const cut = await sandbox.shell("head -c 3M /dev/zero", { max_output: 10, onOutput: (it) => (seen += it.data.length) });
  assert.deepEqual([seen, cut.stdout.length, cut.truncated], [3 * MiB, 10, true]);

  await assert.rejects(sandbox.run(["nope"]), { kind: "not_found", fromGuest: true });
  await sandbox.remove();
  await assert.rejects(sandbox.run(["nope"]), { kind: "not_found", fromGuest: false });
});

test("an aborted call kills its command", async () => {
  await using sandbox = await runtime.sandboxes.create("base");
  const stop = new AbortController();
  await assert.rejects(sandbox.shell("echo begun; sleep 1000", { signal: stop.signal, onOutput: () => stop.abort() }), { name: "AbortError" });
  const last = (await sandbox.processes()).at(-1)!;
  assert.equal((await sandbox.attach(last.process).wait()).signal, 9);
});

test("a process goes on in forks, and comes back with a rewind", async () => {
  await using sandbox = await runtime.sandboxes.create("base");
  const cat = await sandbox.spawn("echo ready; cat", { open_input: true });
  for await (const chunk of cat.follow()) {
    assert.equal(chunk.data.toString(), "ready\n");
    break;
  }
  const before = await sandbox.checkpoint();
  for (const [index, fork] of (await sandbox.fork({ count: 2 })).entries()) {
    await fork.attach(cat.id).send(`fork ${index}`, { close: true });
    assert.equal((await fork.attach(cat.id).output()).stdout, `ready\nfork ${index}`);
    await fork.close();
    await until(async () => (await fork.state()) === "removed");
  }
  assert.equal((await cat.kill()).signal, 9);
  await sandbox.rewind(before);
  await cat.send("again", { close: true });
  assert.equal((await cat.output()).stdout, "ready\nagain");
});

test("files have any name, and a failed write leaves the old one", async () => {
  await using sandbox = await runtime.sandboxes.create("base");
  const name = "a b+c&d=%41#?\n\u2028é";
  await sandbox.fs.mkdir("/d");
  await using changes = await sandbox.fs.watch("/d");
  await sandbox.fs.write(`/d/${name}`, EVERY_BYTE, { mode: 0o600 });
  for await (const change of changes) if (change.path.endsWith(name)) break;
  assert.deepEqual((await sandbox.fs.list("/d")).map((it) => [it.name, it.mode]), [[name, 0o600]]);
  async function* broken() {
    yield Buffer.from("new");
    throw new RangeError("the source has failed");
  }
  await assert.rejects(sandbox.fs.write(`/d/${name}`, broken()), RangeError);
  await assert.rejects(sandbox.fs.user("nobody").write(`/d/${name}`, Buffer.alloc(30 * MiB)), { kind: "permission_denied" });
  assert.deepEqual(await sandbox.fs.read(`/d/${name}`, { offset: 254 }), Buffer.from([254, 255]));
  await assert.rejects(sandbox.fs.read("/dev/zero", { limit: 1000 }), /limit/);
  assert.deepEqual([await sandbox.fs.exists("/d"), await sandbox.fs.exists("/e")], [true, false]);
});

test("a tree goes there and back, and never through a link", async () => {
  await using sandbox = await runtime.sandboxes.create("base");
  const deep = `${"long".repeat(40)}/é`;
  await fs.mkdir(`source/${deep}`, { recursive: true });
  await fs.writeFile(`source/${deep}/data`, Buffer.alloc(MiB, EVERY_BYTE));
  await fs.writeFile("source/tool", "#!/bin/sh\necho it runs", { mode: 0o755 });
  await fs.mkdir("outside");
  await fs.symlink(`${process.cwd()}/outside`, "source/link");
  await sandbox.fs.upload("source", "/tree");
  assert.equal((await sandbox.run(["/tree/tool"])).stdout, "it runs\n");
  await sandbox.fs.download("/tree", "back");
  assert.ok((await fs.readFile(`back/${deep}/data`)).equals(Buffer.alloc(MiB, EVERY_BYTE)));
  assert.equal(await fs.readlink("back/link"), `${process.cwd()}/outside`);
  (await sandbox.shell("cd /tree; rm link; mkdir link; echo theirs > link/file")).check();
  await sandbox.fs.download("/tree", "back");
  assert.deepEqual([await fs.readFile("back/link/file", "utf8"), await fs.readdir("outside")], ["theirs\n", []]);
  await assert.rejects(sandbox.fs.download("/dev/zero", "back/tool", { limit: 1000 }), /limit/);
  assert.deepEqual([(await fs.stat("back/tool")).size, (await fs.readdir("back")).length], [22, 3]);
});

test("a copy that cannot be exact fails, and what was private stays so", async () => {
  await using sandbox = await runtime.sandboxes.create("base");
  (await sandbox.shell("mkdir /odd; touch /odd/$(printf 'bad\\377'); echo new > /.env")).check();
  for (let turn = 0; turn < 20; turn++) await assert.rejects(sandbox.fs.download("/odd", "odd"), { kind: "unsupported" });
  await fs.writeFile("odd/é\n", "");
  await assert.rejects(sandbox.fs.upload("odd", "/there"), /line break/);
  await assert.rejects(sandbox.fs.write("/.env", undefined as never), TypeError);
  await fs.writeFile(".env", "old", { mode: 0o600 });
  await sandbox.fs.download("/.env", ".env");
  assert.deepEqual([await fs.readFile(".env", "utf8"), (await fs.stat(".env")).mode & 0o777], ["new\n", 0o600]);
});

test("a program that closes nothing ends by itself, and its sandbox goes", async () => {
  const script = `const runtime = await (await import("space-sandbox")).Runtime.connect({ approver: () => "deny" });
    const sandbox = await runtime.sandboxes.create("base");
    await sandbox.shell("sleep 6");
    console.log(sandbox.id);`;
  const client = spawn(process.execPath, ["--input-type=module", "-e", script], { stdio: ["ignore", "pipe", "inherit"] });
  const [[printed], [code]] = await Promise.all([once(client.stdout, "data"), once(client, "exit")]);
  assert.deepEqual([code, `${printed}`.slice(0, 3)], [0, "sb-"]);
  await until(async () => !(await runtime.sandboxes.list()).some((it) => `${printed}`.includes(it.id)));
});

test("a build shows its output, and a mistake is named", async () => {
  let printed = "";
  const build = runtime.templates.build("broken", { image: "base", steps: [{ run: "echo first; exit 7" }], onOutput: (it) => (printed += it) });
  await assert.rejects(build, { kind: "command_failed" });
  assert.match(printed, /first\n/);
  await assert.rejects(runtime.templates.remove(".."), { kind: "invalid_input" });
  await assert.rejects(Runtime.connect({ url: "unix:/nowhere/socket" }), { kind: "unavailable" });
  // @ts-expect-error: the types know the fields too.
  await assert.rejects(runtime.sandboxes.create("base", { memory: 1 }), /memory/);
});

test("a server is sent a build's files, and forwards a port", async () => {
  await using remote = await Runtime.connect({ url: process.env.E2B_API_URL, key: process.env.OPERATOR_KEY });
  await fs.mkdir("context/logs", { recursive: true });
  const files = { Dockerfile: "FROM base\nCOPY . /app\n", ".dockerignore": "logs\r\n!logs/keep*\r\n", "logs/keep.log": "kept", "logs/a.log": "" };
  for (const [name, text] of Object.entries(files)) await fs.writeFile(`context/${name}`, text);
  await remote.templates.build("from-node", { dockerfile: "context/Dockerfile", steps: [{ copy: { from: "context/logs/keep.log", to: "/srv/" } }] });
  await using sandbox = await remote.sandboxes.create("from-node", { labels: { by: "node" } });
  assert.equal((await sandbox.shell("ls /app/logs; cat /srv/keep.log")).stdout, "keep.log\nkept");
  assert.deepEqual((await remote.sandboxes.list({ "labels.by": "node" })).map((it) => it.id), [sandbox.id]);

  await sandbox.spawn("python3 -m http.server 7000 -d /srv");
  await until(async () => (await sandbox.shell("cat /proc/net/tcp")).stdout.includes(":1B58"));
  await using forward = await sandbox.forward(7000);
  const client = connect(forward.port, "127.0.0.1").end("GET /keep.log HTTP/1.0\r\n\r\n");
  assert.match((await client.toArray()).join(""), /^HTTP.* 200 [^]*kept$/);
});
