/** Sandboxes for AI agents that can be checkpointed, forked and rewound, and hold no credential. */

export type * from "./collections.js";
export type { Chunk, Command, Output, Process, RunOptions, SpawnOptions, Status } from "./commands.js";
export type { Stream } from "./connection.js";
export { SpaceError } from "./errors.js";
export type { Files } from "./files.js";
export type { Forward } from "./forward.js";
export type { Hooks, Secret } from "./questions.js";
export { type ConnectOptions, Runtime } from "./runtime.js";
export type { Checkout, ForkOptions, Sandbox, SandboxSecret } from "./sandbox.js";
export { GiB, MiB, type Moment, type Types } from "./types.js";
