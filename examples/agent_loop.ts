// An agent loop in which the model's commands use a secret that they never see, and a person approves each DELETE.
//
//     API_TOKEN=... node agent_loop.js HOST [IMAGE]

import { createInterface } from "node:readline";
import { Runtime, SpaceError } from "space-sandbox";

const [host, image = "buildpack-deps:curl"] = process.argv.slice(2);
if (!host) throw new Error("name the host of the API");
const person = createInterface(process.stdin);
const answers = person[Symbol.asyncIterator]();

/** Stands for a model: it is given what its last command printed, and gives its next command. */
function* model(): Generator<string, void, string> {
  const call = `curl -sS -H "Authorization: Bearer $TOKEN" https://${host}`;
  yield "echo $TOKEN";
  const record = yield `${call}/records/oldest`;
  yield `${call}/records/${encodeURIComponent(record)} -X DELETE`;
}

await using runtime = await Runtime.connect({
  credentials: ({ name }) => (name === "TOKEN" ? process.env.API_TOKEN : undefined),
  async approver({ attempt }) {
    console.log(`Allow ${attempt.method} ${JSON.stringify(attempt.path)} on ${attempt.host}? [y/N]`);
    return (await answers.next()).value === "y" ? "approve" : "deny";
  },
});
await using sandbox = await runtime.sandboxes.create(image, {
  policy: { allow: [{ host, secret: "TOKEN" }], ask: [{ host, methods: ["DELETE"] }] },
});

const turns = model();
for (let turn = turns.next(); !turn.done; ) {
  // What the guest refused is for the model to read. Any other failure is ours.
  const printed = await sandbox.shell(turn.value, { timeout: "5m" }).then(
    (output) => output.stdout + output.stderr,
    (error: unknown) => (error instanceof SpaceError && error.fromGuest ? error.message : Promise.reject(error)),
  );
  console.log(`$ ${turn.value}\n${printed}`);
  turn = turns.next(printed);
}
person.close();
