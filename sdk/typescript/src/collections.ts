/** What a runtime has: its sandboxes, templates, keys and so on. */

import { resolve } from "node:path";

import type { Api } from "./connection.js";
import { withFiles } from "./context.js";
import type { Files } from "./files.js";
import { Sandbox } from "./sandbox.js";
import type { Options, Types } from "./types.js";
import { locate, moment, type Notice } from "./wire.js";

export type CreateOptions = Options<"CreateSandbox", "source">;
export type BuildOptions = Options<"BuildTemplate", "name"> & { onOutput?(data: Buffer): void };

/** The value that each field of an item must have, such as `{ state: "running", "labels.team": "red" }`. */
export type Where = Record<string, string | number | boolean | null>;

const matching = (where: Where = {}): { filter: string[] } => ({ filter: Object.entries(where).map(([field, value]) => `${field}=${value}`) });
const items = async <T>(reply: Promise<{ items: T[] }>): Promise<T[]> => (await reply).items;

class Collection {
  /** @internal */
  protected readonly api: Api;

  /** @internal */
  constructor(api: Api) {
    this.api = api;
  }
}

export class Sandboxes extends Collection {
  /** Starts a sandbox from a template, a checkpoint or an image. It reaches nothing without a `policy`. */
  create(source: string | Types["Template"] | Types["Checkpoint"], options?: CreateOptions): Promise<Sandbox> {
    if (typeof source === "string") return this.#start(locate(source), options);
    return this.#start("id" in source ? source.id : source.name, options);
  }

  /** Starts a sandbox from what `Sandbox.export` has written. */
  importArchive(path: string, options?: CreateOptions): Promise<Sandbox> {
    return this.#start({ archive: resolve(path) }, options);
  }

  /** Starts a sandbox from what `Sandbox.push` has sent under the name `pushed`. */
  pull(bucket: Types["Bucket"], pushed: string, options?: CreateOptions): Promise<Sandbox> {
    return this.#start({ bucket, name: pushed }, options);
  }

  async #start(source: Types["Source"], options?: CreateOptions): Promise<Sandbox> {
    return new Sandbox(this.api, await this.api.call("CreateSandbox", { ...options, source }));
  }

  /** A new handle for a sandbox, by name or id. This does not wake it. */
  async get(sandbox: string): Promise<Sandbox> {
    return new Sandbox(this.api, await this.api.call("AcquireHandle", { sandbox }));
  }

  list(where?: Where): Promise<Types["SandboxInfo"][]> {
    return items(this.api.call("ListSandboxes", matching(where)));
  }
}

/** Booted images with their programs running, from which a sandbox starts as a fork does. */
export class Templates extends Collection {
  /** Builds one from an `image` or a `dockerfile`, and `steps`. A server is sent the files that it needs. */
  build(name: string, { onOutput, image, dockerfile, context, steps, ...rest }: BuildOptions): Promise<Types["Template"]> {
    const located = {
      image: image && locate(image),
      dockerfile: dockerfile && resolve(dockerfile),
      context: context && resolve(context),
      steps: steps?.map((it) => ("copy" in it ? { copy: { ...it.copy, from: resolve(it.copy.from) } } : it)),
    };
    const listener = ({ output }: Notice): unknown => output && onOutput?.(Buffer.from(output, "base64"));
    const hasFiles = dockerfile || steps?.some((it) => "copy" in it);
    return hasFiles && !this.api.session.endpoint.url.startsWith("unix:")
      ? this.api.report("BuildTemplateFromFiles", { name }, listener, withFiles({ ...rest, ...located }))
      : this.api.report("BuildTemplate", { ...rest, ...located, name }, listener);
  }

  get(name: string): Promise<Types["Template"]> {
    return this.api.call("GetTemplate", { name });
  }

  list(where?: Where): Promise<Types["Template"][]> {
    return items(this.api.call("ListTemplates", matching(where)));
  }

  async remove(name: string): Promise<void> {
    await this.api.call("RemoveTemplate", { name });
  }

  /** Empties the cache of all that nothing needs, and gives the number of things removed. */
  async prune(): Promise<number> {
    return (await this.api.call("PruneCache", {})).removed;
  }
}

/** VMs that are kept ready. */
export class Pools extends Collection {
  set(template: string, size: number, options?: Options<"SetPool", "name" | "size">): Promise<Types["PoolInfo"]> {
    return this.api.call("SetPool", { ...options, name: template, size });
  }

  list(): Promise<Types["PoolInfo"][]> {
    return items(this.api.call("ListPools", {}));
  }

  async remove(template: string): Promise<void> {
    await this.api.call("RemovePools", { name: template });
  }
}

export class Checkpoints extends Collection {
  get(checkpoint: string): Promise<Types["Checkpoint"]> {
    return this.api.call("GetCheckpoint", { checkpoint });
  }

  list(where?: Where): Promise<Types["Checkpoint"][]> {
    return items(this.api.call("ListCheckpoints", matching(where)));
  }

  async remove(checkpoint: Types["Checkpoint"] | string): Promise<void> {
    await this.api.call("RemoveCheckpoint", { checkpoint: moment(checkpoint) });
  }

  /** The files that differ between two checkpoints, in order of path. */
  changes(since: Types["Checkpoint"] | string, to: Types["Checkpoint"] | string): Promise<Types["FileChange"][]> {
    return items(this.api.call("CompareCheckpoints", { checkpoint: moment(to), since: moment(since) }));
  }

  /** Gives `use` the files that a checkpoint has. What is written there is gone afterwards. */
  async files<T>(checkpoint: Types["Checkpoint"] | string, use: (files: Files) => Promise<T>): Promise<T> {
    await using frozen = new Sandbox(this.api, await this.api.call("BrowseCheckpoint", { checkpoint: moment(checkpoint) }));
    return await use(frozen.fs);
  }
}

/** Repositories on the runtime's host, of which a sandbox can have a checkout. */
export class Workspaces extends Collection {
  /** Makes one that is empty, or has an `upstream` or a `directory` of the runtime's host. */
  create(workspace: string, options?: Options<"CreateWorkspace", "workspace">): Promise<Types["Workspace"]> {
    return this.api.call("CreateWorkspace", { ...options, workspace, directory: options?.directory && resolve(options.directory) });
  }

  get(workspace: string): Promise<Types["Workspace"]> {
    return this.api.call("GetWorkspace", { workspace });
  }

  list(): Promise<Types["Workspace"][]> {
    return items(this.api.call("ListWorkspaces", {}));
  }

  async remove(workspace: string): Promise<void> {
    await this.api.call("RemoveWorkspace", { workspace });
  }

  /** Merges a branch from the upstream. */
  pull(workspace: string, branch: string, options?: { token?: string }): Promise<Types["Submission"]> {
    return this.api.call("PullWorkspace", { ...options, workspace, branch });
  }

  /** Sends a branch to the upstream, and gives its commit. */
  async push(workspace: string, branch: string, options?: { token?: string }): Promise<string> {
    return (await this.api.call("PushWorkspace", { ...options, workspace, branch })).commit;
  }

  /** The commit that has a sandbox's work in progress, as it was last saved. */
  async savedWork(workspace: string, sandbox: string): Promise<string | null> {
    return (await this.api.call("GetSavedWork", { workspace, sandbox })).commit;
  }
}

/** Versioned text in notebooks, which no rewind changes. */
export class Notes extends Collection {
  notebooks(): Promise<string[]> {
    return items(this.api.call("ListNotebooks", {}));
  }

  get(notebook: string, key: string): Promise<Types["Note"]> {
    return this.api.call("GetNote", { notebook, key });
  }

  /** Writes the next version, and gives its number. */
  async put(notebook: string, key: string, text: string, options?: Options<"WriteNote", "notebook" | "key" | "text">): Promise<number> {
    return (await this.api.call("WriteNote", { ...options, notebook, key, text })).version;
  }

  async remove(notebook: string, key: string): Promise<void> {
    await this.api.call("RemoveNote", { notebook, key });
  }

  versions(notebook: string, key: string): Promise<Types["Note"][]> {
    return items(this.api.call("ListNoteVersions", { notebook, key }));
  }

  search(query: Options<"SearchNotes">): Promise<Types["Note"][]> {
    return items(this.api.call("SearchNotes", query));
  }
}

/** The requests that `ask` rules hold. */
export class Approvals extends Collection {
  list(): Promise<Types["Approval"][]> {
    return items(this.api.call("ListApprovals", {}));
  }

  async answer(approval: string, answer: Types["Answer"]): Promise<void> {
    await this.api.call("AnswerApproval", { approval, answer });
  }
}

/** Named identities, each with a maximum set of permissions that is called its ceiling. */
export class Agents extends Collection {
  async list(): Promise<Record<string, Types["Permissions"]>> {
    return (await this.api.call("ListAgents", {})).agents;
  }

  async set(agent: string, ceiling: Types["Permissions"]): Promise<void> {
    await this.api.call("SetAgent", { agent, ceiling });
  }

  async remove(agent: string): Promise<void> {
    await this.api.call("RemoveAgent", { agent });
  }

  /** Takes every permission from the grant of a hand-off. */
  async revoke(grant: string): Promise<void> {
    await this.api.call("RevokeGrant", { grant });
  }
}

/** The API keys of a server. */
export class Keys extends Collection {
  list(): Promise<Types["Key"][]> {
    return items(this.api.call("ListKeys", {}));
  }

  create(role: Types["Role"], options?: Options<"CreateKey", "role">): Promise<Types["NewKey"]> {
    return this.api.call("CreateKey", { ...options, role });
  }

  async revoke(key: string): Promise<void> {
    await this.api.call("RevokeKey", { key });
  }
}

/** The hosts of a cluster. */
export class Nodes extends Collection {
  list(): Promise<Types["NodeInfo"][]> {
    return items(this.api.call("ListNodes", {}));
  }

  /** Moves every sandbox off a node, which takes no more. */
  async drain(node: string): Promise<void> {
    await this.api.call("DrainNode", { node });
  }

  async admit(node: string): Promise<void> {
    await this.api.call("AdmitNode", { node });
  }
}
