// The part of overhead.py that runs in Node.js. It prints the times of the SDK, and those of the bare request.

import assert from "node:assert";
import { once } from "node:events";
import { connect } from "node:net";

import { Runtime } from "space-sandbox";

const [path, name, request, samples] = process.argv.slice(2);
const runtime = await Runtime.connect({ url: `unix:${path}` });
const sandbox = await runtime.sandboxes.get(name);
const connection = connect(path).setEncoding("utf8");

const ways = [
  async () => (await sandbox.run(["true"])).check(),
  async () => {
    connection.write(request);
    assert.match((await once(connection, "data"))[0], /^HTTP\/1.1 200.*}\n$/s);
  },
];
const times = ways.map(() => []);
for (let turn = 0; turn < samples; turn++) {
  for (const [index, way] of ways.entries()) {
    const began = performance.now();
    await way();
    times[index].push(performance.now() - began);
  }
}
console.log(JSON.stringify(times));
connection.end();
await runtime.close();
