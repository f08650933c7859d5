/** Commands and processes in a sandbox. */

import type { Api } from "./connection.js";
import { failure, SpaceError } from "./errors.js";
import { MiB, type Options, type Types } from "./types.js";

const DEFAULT_OUTPUT = 64 * MiB;
/** More would not fit in a request, so it is sent once the process has started. */
const MAX_INLINE_INPUT = MiB;
const SIGKILL = 9;

/** A line for the shell, or a program and its arguments. */
export type Command = string | string[];
export type SpawnOptions = Options<"StartProcess", "command" | "input" | "encoding" | "max_output">;

export interface Collecting {
  /** How many bytes of each stream are kept. */
  max_output?: number;
  /** Gets all of the output as it comes. */
  onOutput?(chunk: Chunk): void;
  signal?: AbortSignal;
}

export interface RunOptions extends Omit<SpawnOptions, "open_input">, Collecting {
  input?: string | Uint8Array;
}

/** Some of a process's output. Its offset jumps where the guest no longer had the bytes between. */
export interface Chunk {
  stream: "stdout" | "stderr";
  offset: number;
  data: Buffer;
}

/** How a process ended. */
export class Status {
  /** What it exited with, unless a signal ended it. */
  readonly code: number | null;
  readonly signal: number | null;
  readonly timed_out: boolean;
  readonly out_of_memory: boolean;
  readonly success: boolean;

  constructor(exit: Types["Exit"]) {
    this.code = exit.code ?? null;
    this.signal = exit.signal ?? null;
    this.timed_out = exit.timed_out;
    this.out_of_memory = exit.out_of_memory;
    this.success = exit.code === 0;
  }
}

/** How a command ended, and what it printed. */
export class Output extends Status {
  constructor(
    exit: Types["Exit"],
    readonly stdoutBytes: Buffer,
    readonly stderrBytes: Buffer,
    /** Whether some output is missing: it is past `max_output`, or the guest no longer had it. */
    readonly truncated: boolean,
  ) {
    super(exit);
  }

  /** As text. Bytes that are not UTF-8 are replaced. */
  get stdout(): string {
    return this.stdoutBytes.toString();
  }

  get stderr(): string {
    return this.stderrBytes.toString();
  }

  /** Has the streams as text, for a log or a model. */
  toJSON(): object {
    const { stdoutBytes, stderrBytes, ...status } = this;
    return { ...status, stdout: stdoutBytes.toString(), stderr: stderrBytes.toString() };
  }

  /** Throws an error of the kind `command_failed` unless it succeeded. */
  check(): this {
    if (this.success) return this;
    const ended = this.timed_out ? "timed out" : `ended with status ${this.code ?? 128 + (this.signal ?? 0)}`;
    const lastWords = (this.stderr || this.stdout).slice(-2000);
    const message = `the command ${this.out_of_memory ? "ran out of memory" : ended}\n${lastWords}`.trimEnd();
    throw new SpaceError({ kind: "command_failed", message, from_guest: true });
  }
}

const decode = (text: string): Buffer => Buffer.from(text, "base64");

async function gather(
  events: AsyncIterable<Types["ProcessEvent"]>,
  { max_output = DEFAULT_OUTPUT, onOutput }: Collecting,
): Promise<Output> {
  const kept = { stdout: [] as Buffer[], stderr: [] as Buffer[] };
  const room = { stdout: max_output, stderr: max_output };
  let truncated = false;
  let exit;
  for await (const event of events) {
    if (event.type === "exited") exit = event;
    truncated ||= event.type === "gap";
    if (event.type !== "output") continue;
    const { stream, offset } = event;
    const data = decode(event.data);
    if (room[stream] > 0) kept[stream].push(data.subarray(0, room[stream]));
    room[stream] -= data.length;
    truncated ||= room[stream] < 0;
    onOutput?.({ stream, offset, data });
  }
  if (!exit) throw failure("interrupted", "the response ended before the command did");
  return new Output(exit, Buffer.concat(kept.stdout), Buffer.concat(kept.stderr), truncated);
}

/** The part of a sandbox that runs commands. */
export class Commands {
  readonly #api: Api;

  /** @internal */
  constructor(
    api: Api,
    readonly id: string,
  ) {
    this.#api = api;
  }

  /**
   * Runs a command to its end. A status other than zero is no error, and neither is a `timeout`: see `Output.check`.
   * If the call is aborted, the command is killed with all that it started.
   */
  async run(command: Command, options: RunOptions = {}): Promise<Output> {
    const { input, max_output = DEFAULT_OUTPUT, onOutput, signal, ...rest } = options;
    const data = input === undefined ? undefined : Buffer.from(input);
    if (data && data.length > MAX_INLINE_INPUT) {
      return feed(await this.spawn(command, { ...rest, open_input: true, spool: true }), data, options);
    }
    const fields = { ...rest, sandbox: this.id, command, encoding: "base64" as const, input: data?.toString("base64") };
    if (onOutput || max_output > DEFAULT_OUTPUT) return gather(await this.#api.results("StreamCommand", fields, signal), options);
    const ran = await this.#api.call("RunCommand", { ...fields, max_output }, { signal });
    return new Output(ran, decode(ran.stdout), decode(ran.stderr), ran.truncated);
  }

  /** Runs a line for the shell. */
  shell(line: string, options?: RunOptions): Promise<Output> {
    return this.run(line, options);
  }

  /** Starts a command in the background. It outlives this client, and goes on in forks. */
  async spawn(command: Command, options?: SpawnOptions): Promise<Process> {
    return this.attach((await this.#api.call("StartProcess", { ...options, sandbox: this.id, command })).process);
  }

  /** A handle for a process, such as one that a fork has from its original. */
  attach(process: number): Process {
    return new Process(this.#api, this.id, process);
  }

  /** The processes that were started through SPACE, the oldest first. */
  async processes(): Promise<Types["Process"][]> {
    return (await this.#api.call("ListProcesses", { sandbox: this.id })).items;
  }
}

async function feed(process: Process, data: Buffer, options: Collecting): Promise<Output> {
  try {
    await process.send(data, { close: true, signal: options.signal }).catch((error: unknown) => {
      // A process may end without reading its input.
      if (!(error instanceof SpaceError && error.fromGuest)) throw error;
    });
    return await process.output(options);
  } catch (error) {
    await process.signal(SIGKILL).catch(() => {});
    throw error;
  }
}

/** A process in the background. The guest keeps the latest 1 MiB of each stream, or with `spool` all. */
export class Process {
  readonly #api: Api;
  readonly #on: { sandbox: string; process: number };

  /** @internal */
  constructor(
    api: Api,
    sandbox: string,
    readonly id: number,
  ) {
    this.#api = api;
    this.#on = { sandbox, process: id };
  }

  /** Writes to its input, which `open_input` or a `terminal` has left open, and may close that. */
  async send(data: string | Uint8Array, { close, signal }: { close?: boolean; signal?: AbortSignal } = {}): Promise<void> {
    await this.#api.call("SendInput", { ...this.#on, close }, { content: Buffer.from(data), signal });
  }

  /** Its output as it comes, until it ends. */
  async *follow(offsets?: Options<"FollowProcess", "process">): AsyncGenerator<Chunk> {
    for await (const event of await this.#api.results("FollowProcess", { ...offsets, ...this.#on })) {
      if (event.type === "output") yield { stream: event.stream, offset: event.offset, data: decode(event.data) };
    }
  }

  /** Waits until it ends, and gives what it printed. */
  async output(options: Collecting = {}): Promise<Output> {
    return gather(await this.#api.results("FollowProcess", this.#on, options.signal), options);
  }

  async wait(signal?: AbortSignal): Promise<Status> {
    return new Status(await this.#api.call("WaitForProcess", this.#on, { signal }));
  }

  /** Sends a signal, by its number in Linux, to it and to all that it started. */
  async signal(signal: number): Promise<void> {
    await this.#api.call("SignalProcess", { ...this.#on, signal });
  }

  async kill(): Promise<Status> {
    await this.signal(SIGKILL);
    return this.wait();
  }

  async resize(rows: number, columns: number): Promise<void> {
    await this.#api.call("ResizeTerminal", { ...this.#on, rows, columns });
  }
}
