/** Where a runtime is, the start of the home's own, and HTTP to it. */

import { spawn } from "node:child_process";
import { once } from "node:events";
import { closeSync, existsSync, openSync, readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { basename, dirname } from "node:path";
import { createInterface } from "node:readline";
import { type Duplex, Readable } from "node:stream";
import { fileURLToPath } from "node:url";

import { failure, SpaceError } from "./errors.js";

export type Content = Uint8Array | AsyncIterable<Uint8Array>;

export interface Request {
  method: string;
  target: string;
  headers: Record<string, string>;
  content?: Content;
  signal?: AbortSignal;
  /** Whether the process may end while this waits. */
  inBackground?: boolean;
}

/** The `space` that came in the package, or else the one on `PATH`. */
function program(): string {
  const carried = fileURLToPath(new URL(`${process.platform}-${process.arch}/space`, import.meta.url));
  return existsSync(carried) ? carried : "space";
}

/** Gives `use` the URL of a home's runtime, which is started if need be, and stays until that returns. */
export async function withHome<T>(
  { home, backend }: { home?: string; backend?: string },
  use: (url: string) => Promise<T>,
): Promise<T> {
  const options = [home && `--home=${home}`, backend && `--backend=${backend}`].flatMap((it) => it || []);
  const env = { ...process.env, SPACE_URL: undefined };
  const child = spawn(program(), ["--json", "connect", ...options], { env, stdio: ["pipe", "pipe", "inherit"] });
  await once(child, "spawn").catch((cause: unknown) => {
    throw failure("host_setup", "there is no `space` program to run sandboxes here, so give a server's URL", cause);
  });
  try {
    for await (const line of createInterface(child.stdout)) {
      const reply = JSON.parse(line);
      if (reply.error) throw new SpaceError(reply.error);
      return await use(reply.url);
    }
    throw failure("io", "`space connect` ended, and printed nothing");
  } finally {
    child.stdin.end();
  }
}

export class Endpoint {
  readonly #base: URL;
  readonly #agent: http.Agent;
  readonly #options: http.RequestOptions = {};
  readonly #headers: Record<string, string>;
  #directory: number | undefined;

  constructor(
    readonly url: string,
    key?: string,
    authority?: string,
  ) {
    if (!/^(unix:|https?:\/\/)./.test(url)) {
      throw failure("invalid_input", `${url} is not unix:PATH, http://HOST:PORT or https://HOST:PORT`);
    }
    this.#headers = key ? { authorization: `Bearer ${key.trim()}` } : {};
    this.#base = new URL(url.startsWith("unix:") ? "http://space" : url);
    // The server closes a connection that has been idle for longer.
    const pool = { keepAlive: true, timeout: 5000 };
    const isSecure = this.#base.protocol === "https:";
    this.#agent = isSecure ? new https.Agent({ ...pool, ca: authority && readFileSync(authority) }) : new http.Agent(pool);
    if (url.startsWith("unix:")) this.#options.socketPath = this.#shortAddress(url.slice("unix:".length));
  }

  /** A name for a socket that fits in an address, however deep it lies. */
  #shortAddress(path: string): string {
    if (process.platform !== "linux" || !existsSync(path)) return path;
    this.#directory = openSync(dirname(path), "r");
    return `/proc/self/fd/${this.#directory}/${basename(path)}`;
  }

  #request({ method, target, headers, signal }: Request): http.ClientRequest {
    const path = this.#base.pathname.replace(/\/$/, "") + target;
    const options = { ...this.#options, agent: this.#agent, method, path };
    const client = this.#base.protocol === "https:" ? https : http;
    signal?.throwIfAborted();
    const request = client.request(this.#base, { ...options, headers: { ...this.#headers, ...headers } });
    // Node's own `signal` can raise its error on a socket that has gone back to the pool, where nothing catches it.
    const hangUp = (): unknown => request.destroy();
    signal?.addEventListener("abort", hangUp);
    return request.on("close", () => signal?.removeEventListener("abort", hangUp));
  }

  /** The connection that a request is upgraded to. */
  tunnel(given: Request): Promise<Duplex> {
    const request = this.#request({ ...given, headers: { ...given.headers, connection: "upgrade", upgrade: "tcp" } });
    return new Promise((resolve, reject) => {
      request.on("upgrade", (_, socket, start) => {
        socket.setTimeout(0).unshift(start);
        resolve(Object.assign(socket, { allowHalfOpen: true }));
      });
      request.on("response", () => request.destroy()).on("error", reject).on("close", reject).end();
    });
  }

  /** Resolves once a successful response has begun. Whoever stops reading that hangs up. */
  async send(given: Request): Promise<AsyncGenerator<Buffer>> {
    const { content, signal, inBackground } = given;
    const request = this.#request(given);
    if (inBackground) request.on("socket", (socket) => socket.unref());
    let ownError: unknown;
    const explain = (error: unknown): unknown => {
      if (ownError || signal?.aborted) return ownError ?? signal?.reason;
      const { code, message } = error as NodeJS.ErrnoException;
      const wasCut = code === "ECONNRESET" || code === "EPIPE";
      return wasCut
        ? failure("interrupted", `the connection to ${this.url} was cut: ${message}`, error)
        : failure("unavailable", `cannot reach ${this.url}: ${message}`, error);
    };
    const begun = new Promise<http.IncomingMessage>((resolve, reject) => {
      request.on("response", resolve).on("error", (error) => reject(explain(error)));
    });
    if (!content || content instanceof Uint8Array) {
      request.end(content);
    } else {
      const source = Readable.from(content).on("error", (error) => request.destroy((ownError = error)));
      source.pipe(request.on("close", () => source.destroy()));
    }
    const response = await begun;
    const body = (async function* () {
      try {
        yield Buffer.alloc(0);
        yield* response;
      } catch (error) {
        throw explain(error);
      } finally {
        if (!response.readableEnded || !request.writableFinished) request.destroy();
      }
    })();
    // A generator that has not begun would skip its `finally`.
    await body.next();
    if (response.statusCode === 200) return body;
    const text = (await collect(body)).toString();
    if (text.startsWith('{"error":{')) throw new SpaceError(JSON.parse(text).error);
    throw failure("unavailable", `${this.url} answers ${response.statusCode}, and not as SPACE does`);
  }

  close(): void {
    this.#agent.destroy();
    if (this.#directory !== undefined) closeSync(this.#directory);
    this.#directory = undefined;
  }
}

export async function collect(chunks: AsyncIterable<Uint8Array>): Promise<Buffer> {
  const all = [];
  for await (const chunk of chunks) all.push(chunk);
  return Buffer.concat(all);
}
