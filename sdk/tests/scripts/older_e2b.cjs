// What every 2.x SDK of E2B can do. The first have no setting for a URL, and so need a domain.

const assert = require("node:assert/strict");
const dns = require("node:dns");

// This stands for a wildcard record of the domain. Nothing else can be reached.
const lookUp = dns.lookup;
dns.lookup = (_, ...rest) => lookUp("127.0.0.1", ...rest);
const { Sandbox } = require("e2b");

async function main() {
  const sandbox = await Sandbox.create({ envs: { A: "b" } });
  assert.equal((await sandbox.files.write("a.txt", "text")).path, "/home/user/a.txt");
  assert.equal((await sandbox.commands.run("echo $A $PWD $(stat -c %U a.txt)")).stdout, "b /home/user user\n");
  assert.equal((await sandbox.getMetrics())[0].cpuCount, 1);
  await sandbox.betaPause();
  assert.equal(await (await Sandbox.connect(sandbox.sandboxId)).files.read("a.txt"), "text");
  await sandbox.kill();
  assert.equal(await sandbox.isRunning(), false);
}

main();
