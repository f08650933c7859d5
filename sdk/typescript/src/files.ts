import { createReadStream } from "node:fs";
import { mkdir, stat } from "node:fs/promises";
import { dirname } from "node:path";

import { pack, save, unpack } from "./archive.js";
import type { Api, Stream } from "./connection.js";
import { collect } from "./endpoint.js";
import { failure, SpaceError } from "./errors.js";
import { GiB, type Types } from "./types.js";

interface Range {
  offset?: number;
  length?: number;
}

/** More than `limit` bytes are an error, as a guest can offer any number. */
async function* upTo(limit: number, path: string, chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let count = 0;
  for await (const chunk of chunks) {
    count += chunk.length;
    if (count > limit) throw failure("invalid_input", `${JSON.stringify(path)} is over the \`limit\` of ${limit} bytes`);
    yield chunk;
  }
}

/** A sandbox's files, as its user sees them. A relative path starts from its working directory. */
export class Files {
  readonly #api: Api;
  readonly #on: { sandbox: string; user?: string };

  /** @internal */
  constructor(api: Api, sandbox: string, user?: string) {
    this.#api = api;
    this.#on = { sandbox, user };
  }

  /** The same files, with the rights of `user` or `user:group`. */
  user(user: string): Files {
    return new Files(this.#api, this.#on.sandbox, user);
  }

  /** The content of a file, a piece at a time. */
  open(path: string, range?: Range): Promise<Stream<Buffer>> {
    return this.#api.chunks("ReadFile", { ...range, ...this.#on, path });
  }

  async read(path: string, { limit = GiB, ...range }: Range & { limit?: number } = {}): Promise<Buffer> {
    return collect(upTo(limit, path, await this.open(path, range)));
  }

  /** Fails for a file that is not UTF-8. */
  async readText(path: string): Promise<string> {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(await this.read(path));
  }

  /** Replaces a file in one step, and makes the directories that it lacks. */
  async write(path: string, data: string | Uint8Array | AsyncIterable<Uint8Array>, options?: { mode?: number }): Promise<void> {
    if (data === undefined || data === null) throw new TypeError(`the content is ${data}`);
    const content = typeof data === "string" ? Buffer.from(data) : data;
    await this.#api.call("WriteFile", { ...options, ...this.#on, path }, { content });
  }

  stat(path: string, { follow = true }: { follow?: boolean } = {}): Promise<Types["FileInfo"]> {
    return this.#api.call("GetFileInfo", { ...this.#on, path, follow });
  }

  exists(path: string): Promise<boolean> {
    return this.stat(path).then(Boolean, (error: unknown) => {
      if (error instanceof SpaceError && error.kind === "not_found" && error.fromGuest) return false;
      throw error;
    });
  }

  /** What is in a directory, in order of name. */
  async list(path = "."): Promise<Types["FileInfo"][]> {
    const files = [];
    let cursor: string | null | undefined;
    do {
      const page: Types["Listing"] = await this.#api.call("ListDirectory", { ...this.#on, path, cursor });
      files.push(...page.items);
      cursor = page.next;
    } while (cursor);
    return files;
  }

  /** Makes a directory and its parents. One that exists is no error. */
  async mkdir(path: string): Promise<void> {
    await this.#api.call("MakeDirectory", { ...this.#on, path });
  }

  async remove(path: string, options?: { recursive?: boolean }): Promise<void> {
    await this.#api.call("RemoveFile", { ...options, ...this.#on, path });
  }

  async rename(path: string, to: string): Promise<void> {
    await this.#api.call("RenameFile", { ...this.#on, path, to });
  }

  async chmod(path: string, mode: number): Promise<void> {
    await this.#api.call("SetFileMode", { ...this.#on, path, mode });
  }

  async symlink(target: string, link: string): Promise<void> {
    await this.#api.call("MakeSymlink", { ...this.#on, path: link, to: target });
  }

  /** The changes in a directory. None is missed once this has resolved. */
  watch(path: string, options?: { recursive?: boolean }): Promise<Stream<Types["FileChange"]>> {
    return this.#api.results("WatchDirectory", { ...options, ...this.#on, path });
  }

  /** Copies a file of this machine to the path `to`, or merges a directory into it. */
  async upload(local: string, to: string): Promise<void> {
    const found = await stat(local);
    if (!found.isDirectory()) return this.write(to, createReadStream(local), { mode: found.mode & 0o777 });
    await this.#api.call("WriteTree", { ...this.#on, path: to }, { content: pack({ path: local, name: "" }) });
  }

  /** Copies a file to the path `local`, or merges a directory into it. Nothing outside that is written. */
  async download(path: string, local: string, { limit = 64 * GiB }: { limit?: number } = {}): Promise<void> {
    const found = await this.stat(path);
    await mkdir(dirname(local), { recursive: true });
    const isTree = found.kind === "directory";
    // With the dot, a link to a directory is followed.
    await using chunks = await (isTree ? this.#api.chunks("ReadTree", { ...this.#on, path: `${path}/.` }) : this.open(path));
    const content = upTo(limit, path, chunks);
    await (isTree ? unpack(content, local) : save(local, content, found.mode, new Date(found.modified)));
  }
}
