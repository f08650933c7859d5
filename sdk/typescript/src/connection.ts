/** Sends requests in a session, which keeps a client's ephemeral sandboxes. */

import { setTimeout as sleep } from "node:timers/promises";

import { collect, type Content, type Endpoint } from "./endpoint.js";
import { failure, ignoring } from "./errors.js";
import type { Fields, Item, Operation, Reply } from "./types.js";
import { encode, type Notice, notices } from "./wire.js";

const SESSION = "space-session";
const RETRY_MILLISECONDS = 1000;

export class Session {
  /** It is aborted once the runtime has been closed. */
  readonly closed = new AbortController();
  #id: string | undefined;
  #opened: Promise<string> | undefined;

  constructor(readonly endpoint: Endpoint) {}

  /** Opens it for the first time, or again after the server was away. */
  async id(): Promise<string> {
    this.closed.signal.throwIfAborted();
    return (this.#opened ??= this.#open().catch((error: unknown) => {
      this.#opened = undefined;
      throw error;
    }));
  }

  /** A cluster goes on with the session that is named. Any other server makes a new one. */
  async #open(): Promise<string> {
    const headers: Record<string, string> = this.#id ? { [SESSION]: this.#id } : {};
    // This keeps the process alive until the first line, which the request itself does not.
    const waiting = setInterval(() => {}, RETRY_MILLISECONDS);
    try {
      const lines = notices(await this.endpoint.send({ ...encode("OpenSession", {}), headers, inBackground: true }));
      const first = await lines.next();
      if (first.done) throw failure("interrupted", `${this.endpoint.url} opened no session`);
      this.#id = (first.value.result as { session: string }).session;
      void this.#hold(lines);
      return this.#id;
    } finally {
      clearInterval(waiting);
    }
  }

  async #hold(lines: AsyncGenerator<Notice>): Promise<void> {
    await lines.next().catch(() => {});
    this.#opened = undefined;
    while (!this.#opened && !this.closed.signal.aborted) {
      await sleep(RETRY_MILLISECONDS, undefined, { ref: false });
      await this.id().catch(() => {});
    }
  }

  async close(): Promise<void> {
    if (this.closed.signal.aborted) return;
    this.closed.abort(failure("interrupted", "the runtime has been closed"));
    try {
      const id = await this.#opened?.catch(() => undefined);
      if (!id) return;
      const ended = this.endpoint.send({ ...encode("EndSession", {}), headers: { [SESSION]: id } });
      // A server that has gone has ended the session itself.
      await ended.then(collect).catch(ignoring("unavailable", "interrupted", "unauthenticated", "not_found"));
    } finally {
      this.endpoint.close();
    }
  }
}

/** What a loop can read. Leaving the loop hangs up, and so does `close` or the end of a `using`. */
export interface Stream<T> extends AsyncIterable<T>, AsyncDisposable {
  close(): Promise<void>;
}

interface Extras {
  content?: Content;
  signal?: AbortSignal;
  inBackground?: boolean;
  headers?: Record<string, string>;
}

/** Performs operations in one namespace, and as one agent or none. */
export class Api {
  constructor(
    readonly session: Session,
    readonly headers: Record<string, string> = {},
  ) {}

  withHeader(name: string, value: string | undefined): Api {
    return value === undefined ? this : new Api(this.session, { ...this.headers, [name]: value });
  }

  async #send(name: Operation, fields: unknown, extras: Extras): Promise<AsyncGenerator<Buffer>> {
    const request = encode(name, fields);
    const headers = { ...this.headers, ...extras.headers, [SESSION]: await this.session.id() };
    return this.session.endpoint.send({ ...request, ...extras, content: extras.content ?? request.content, headers });
  }

  async call<Name extends Operation>(name: Name, fields: Fields<Name>, extras: Extras = {}): Promise<Reply<Name>> {
    return JSON.parse((await collect(await this.#send(name, fields, extras))).toString());
  }

  /** Gives `listener` the notices that come before the reply. */
  async report<Name extends Operation>(
    name: Name,
    fields: Fields<Name>,
    listener: (notice: Notice) => void,
    content?: Content,
  ): Promise<Reply<Name>> {
    for await (const notice of notices(await this.#send(name, fields, { content, headers: { accept: "application/x-ndjson" } }))) {
      if ("result" in notice) return notice.result as Reply<Name>;
      listener(notice);
    }
    throw failure("interrupted", "the response ended before its reply");
  }

  async chunks<Name extends Operation>(name: Name, fields: Fields<Name>, signal?: AbortSignal): Promise<Stream<Buffer>> {
    const hangUp = new AbortController();
    const signals = AbortSignal.any([hangUp.signal, ...(signal ? [signal] : [])]);
    const body = await this.#send(name, fields, { signal: signals });
    const close = async (): Promise<void> => hangUp.abort();
    async function* read(): AsyncGenerator<Buffer> {
      try {
        yield* body;
      } catch (error) {
        if (!hangUp.signal.aborted) throw error;
      }
    }
    return { [Symbol.asyncIterator]: read, [Symbol.asyncDispose]: close, close };
  }

  async results<Name extends Operation>(name: Name, fields: Fields<Name>, signal?: AbortSignal): Promise<Stream<Item<Name>>> {
    const chunks = await this.chunks(name, fields, signal);
    async function* read(): AsyncGenerator<Item<Name>> {
      for await (const notice of notices(chunks)) yield notice.result as Item<Name>;
    }
    return { ...chunks, [Symbol.asyncIterator]: read };
  }
}
