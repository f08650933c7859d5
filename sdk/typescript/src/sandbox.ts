import { resolve } from "node:path";

import { Commands } from "./commands.js";
import type { Api } from "./connection.js";
import { ignoring, SpaceError } from "./errors.js";
import { Files } from "./files.js";
import { type Forward, forward } from "./forward.js";
import type { Moment, Options, Reply, Types } from "./types.js";
import { encode, moment } from "./wire.js";

export type ForkOptions = Options<"ForkSandbox", "count" | "from"> & { at?: Moment };

/** One sandbox's use of one secret. A rewind undoes none of these calls. */
export interface SandboxSecret {
  /** Gives it a value, which stays in the runtime's memory, or with `store` encrypted in its home. */
  set(value: string, options?: { store?: boolean }): Promise<unknown>;
  /** Lets it be sent for this long, or until it is revoked. */
  grant(lifetime?: string): Promise<unknown>;
  /** Lets it be sent until `use` has settled. */
  lend<T>(use: () => Promise<T>): Promise<T>;
  /** Refuses it from now on, and wipes its value. */
  revoke(): Promise<unknown>;
}

/** A sandbox's checkout of its workspace. */
export interface Checkout {
  /** Commits its changes, and lands them on its branch. */
  submit(message: string): Promise<Types["Submission"]>;
  /** Merges the branch into it. */
  sync(): Promise<Types["Synced"]>;
  /** Saves its work in progress, and gives that commit. */
  save(): Promise<string>;
  diff(): Promise<Buffer>;
  /** Makes its changes in the directory that the workspace came from. */
  apply(): Promise<Types["Applied"]>;
  /** Puts its work on a new branch. */
  keep(branch: string): Promise<Reply<"KeepWork">>;
}

/**
 * One Linux machine. Any call that needs its guest wakes it.
 *
 * One with no name is ephemeral: it is removed when its last handle is closed, or its runtime is, or this
 * process dies. One with a name, or made with `durable: true`, stays until it is removed.
 */
export class Sandbox extends Commands implements AsyncDisposable {
  readonly name: string | undefined;
  readonly fs: Files;
  readonly checkout: Checkout;
  readonly #api: Api;
  readonly #on: { sandbox: string };
  #isCounted: boolean;

  /** @internal */
  constructor(api: Api, info: Types["SandboxInfo"]) {
    super(api, info.id);
    const on = { sandbox: info.id };
    this.#api = api;
    this.#on = on;
    this.#isCounted = !info.durable;
    this.name = info.name ?? undefined;
    this.fs = new Files(api, info.id);
    this.checkout = {
      submit: (message) => api.call("SubmitWork", { ...on, message }),
      sync: () => api.call("SyncWork", on),
      save: async () => (await api.call("SaveWork", on)).commit,
      diff: async () => Buffer.from((await api.call("DiffWork", on)).patch, "base64"),
      apply: () => api.call("ApplyWork", on),
      keep: (branch) => api.call("KeepWork", { ...on, branch }),
    };
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Gives up this handle. A durable sandbox stays as it is. */
  async close(): Promise<void> {
    if (!this.#isCounted) return;
    this.#isCounted = false;
    // In each of these cases it has gone, or goes with the session.
    await this.#api.call("ReleaseHandle", this.#on).catch(ignoring("not_found", "interrupted", "unavailable"));
  }

  /** Ends it, and removes its files. That fails if the work in its checkout cannot be saved. */
  async remove(options?: Options<"RemoveSandbox">): Promise<Types["Removed"]> {
    return (await this.#api.call("RemoveSandbox", { ...options, ...this.#on }).catch(ignoring("not_found"))) ?? {};
  }

  /** All that is known of it. This does not wake it. */
  inspect(): Promise<Types["SandboxInfo"]> {
    return this.#api.call("GetSandbox", this.#on);
  }

  async state(): Promise<Types["State"]> {
    return (await this.inspect().catch(ignoring("not_found")))?.state ?? "removed";
  }

  usage(): Promise<Types["Usage"]> {
    return this.#api.call("GetUsage", this.#on);
  }

  /** Changes its labels, timeline, idle policy or lifetime, or the size of a stopped one. */
  async update(changes: Options<"UpdateSandbox">): Promise<void> {
    await this.#api.call("UpdateSandbox", { ...changes, ...this.#on });
  }

  /** What has happened to it that no caller has been told of, such as a restart after a crash. */
  async takeNotices(): Promise<string[]> {
    return (await this.#api.call("TakeNotices", this.#on)).items;
  }

  /** Stops its processors. */
  async pause(): Promise<void> {
    await this.#api.call("PauseSandbox", this.#on);
  }

  /** Saves its memory and processes to disk, and ends its VM. */
  async suspend(): Promise<void> {
    await this.#api.call("SuspendSandbox", this.#on);
  }

  /** Saves its disk alone, and ends its VM and its processes. */
  async stop(): Promise<void> {
    await this.#api.call("StopSandbox", this.#on);
  }

  async resume(): Promise<void> {
    await this.#api.call("ResumeSandbox", this.#on);
  }

  /** Saves its disk, memory and processes. The checkpoint stays when the sandbox is removed. */
  checkpoint(options?: Options<"TakeCheckpoint">): Promise<Types["Checkpoint"]> {
    return this.#api.call("TakeCheckpoint", { ...options, ...this.#on });
  }

  /** Its checkpoints, the oldest first. */
  async timeline(): Promise<Types["Checkpoint"][]> {
    return (await this.#api.call("GetTimeline", this.#on)).items;
  }

  /** Restores it to a checkpoint or a time. Its present is kept as `undo`, unless it is discarded. */
  async rewind(to: Moment, options?: Options<"RewindSandbox", "to">): Promise<Types["Rewound"]> {
    return this.#api.call("RewindSandbox", { ...options, ...this.#on, to: moment(to) });
  }

  /** Makes a sandbox, or a list of `count`, that goes on from this instant or from `at`. If one fails, none is left. */
  fork(options: ForkOptions & { count: number }): Promise<Sandbox[]>;
  fork(options?: ForkOptions): Promise<Sandbox>;
  async fork({ at, ...options }: ForkOptions & { count?: number } = {}): Promise<Sandbox | Sandbox[] | undefined> {
    const from = at === undefined ? at : moment(at);
    const { items } = await this.#api.call("ForkSandbox", { ...options, ...this.#on, from });
    const forks = items.flatMap((it) => ("result" in it ? new Sandbox(this.#api, it.result) : []));
    const failed = items.find((it) => "error" in it);
    if (!failed) return options.count === undefined ? forks[0] : forks;
    await Promise.all(forks.map((fork) => fork.remove({ force: true })));
    throw new SpaceError(failed.error);
  }

  /** What it may reach. */
  policy(): Promise<Types["Policy"]> {
    return this.#api.call("GetPolicy", this.#on);
  }

  /** Replaces what it may reach, and cuts the connections that the new policy does not permit. */
  async setPolicy(policy: Types["Policy"]): Promise<void> {
    await this.#api.call("SetPolicy", { ...this.#on, policy });
  }

  /** Its use of the secret that its policy calls `secret`. */
  secret(secret: string): SandboxSecret {
    const api = this.#api;
    const on = { ...this.#on, secret };
    return {
      set: (value, options) => api.call("BindSecret", { ...options, ...on, value }),
      grant: (lifetime) => api.call("GrantSecret", { ...on, lifetime }),
      revoke: () => api.call("RevokeSecret", on),
      async lend(use) {
        const { loan } = await api.call("LendSecret", on);
        try {
          return await use();
        } finally {
          await api.call("EndLoan", { sandbox: on.sandbox, loan }).catch(ignoring("not_found"));
        }
      },
    };
  }

  /** The gateway's latest decisions on it, the oldest first. */
  async audit(options?: { last?: number }): Promise<Types["Decision"][]> {
    return (await this.#api.call("ReadAudit", { ...options, subject: this.id })).items;
  }

  /** Passes it to an agent, or with `fork` a fork of it with that name. */
  handOff(to: string, options?: Options<"HandOffSandbox", "to">): Promise<Types["Grant"]> {
    return this.#api.call("HandOffSandbox", { ...options, ...this.#on, to });
  }

  /** A token with which others reach one of its ports through a server. */
  async portToken(port: number, lifetime: string): Promise<string> {
    return (await this.#api.call("CreateToken", { ...this.#on, port, lifetime })).token;
  }

  /** Opens a port on 127.0.0.1 that leads to one of its own, in any protocol. */
  forward(port: number, { localPort = 0 }: { localPort?: number } = {}): Promise<Forward> {
    const request = { ...encode("ConnectToPort", { ...this.#on, port }), headers: this.#api.headers };
    return forward(localPort, () => this.#api.session.endpoint.tunnel(request));
  }

  /** Writes it to an archive on the runtime's host. */
  export(path: string): Promise<Types["Sent"]> {
    return this.#api.call("ExportSandbox", { ...this.#on, path: resolve(path) });
  }

  /** Sends it to a bucket, from which another runtime can create it. */
  push(bucket: Types["Bucket"]): Promise<Types["Sent"]> {
    return this.#api.call("PushSandbox", { ...this.#on, bucket });
  }

  /** Moves it to another node of its cluster, with its processes. */
  async relocate(): Promise<void> {
    await this.#api.call("RelocateSandbox", this.#on);
  }
}
