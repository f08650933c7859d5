import { Agents, Approvals, Checkpoints, Keys, Nodes, Notes, Pools, Sandboxes, Templates, Workspaces } from "./collections.js";
import { Api, Session, type Stream } from "./connection.js";
import { Endpoint, withHome } from "./endpoint.js";
import { failure } from "./errors.js";
import { answerQuestions, type Hooks } from "./questions.js";
import type { Types } from "./types.js";

export interface ConnectOptions extends Hooks {
  /** `unix:PATH`, `http://HOST:PORT` or `https://HOST:PORT`. By default `$SPACE_URL`, or the home. */
  url?: string;
  /** The API key that a server on TCP needs. By default `$SPACE_KEY`. */
  key?: string;
  /** A PEM file with the certificates to trust, in place of Node's. */
  authority?: string;
  /** Where everything is kept. By default `$SPACE_HOME`, or `space` in the user's data directory. */
  home?: string;
  /** What the home runs sandboxes on. By default the best that this host has. */
  backend?: "auto" | "firecracker" | "qemu" | "gvisor";
}

/** A connection to a runtime. Closing it, or the end of this process, removes its ephemeral sandboxes. */
export class Runtime implements AsyncDisposable {
  readonly sandboxes: Sandboxes;
  readonly templates: Templates;
  readonly pools: Pools;
  readonly checkpoints: Checkpoints;
  readonly workspaces: Workspaces;
  readonly notes: Notes;
  readonly approvals: Approvals;
  readonly agents: Agents;
  readonly keys: Keys;
  readonly nodes: Nodes;
  readonly #api: Api;

  private constructor(api: Api) {
    this.#api = api;
    this.sandboxes = new Sandboxes(api);
    this.templates = new Templates(api);
    this.pools = new Pools(api);
    this.checkpoints = new Checkpoints(api);
    this.workspaces = new Workspaces(api);
    this.notes = new Notes(api);
    this.approvals = new Approvals(api);
    this.agents = new Agents(api);
    this.keys = new Keys(api);
    this.nodes = new Nodes(api);
  }

  /** Connects to a server, or to the runtime of a home on this machine, which is started if need be. */
  static async connect(options: ConnectOptions = {}): Promise<Runtime> {
    const { SPACE_URL, SPACE_KEY, SPACE_NAMESPACE, SPACE_AGENT } = process.env;
    const isLocal = options.home || options.backend;
    if (options.url && isLocal) {
      throw failure("invalid_input", "`home` and `backend` are for a runtime on this machine, which has no `url`");
    }
    const open = async (url: string, key?: string): Promise<Runtime> => {
      const session = new Session(new Endpoint(url, key, options.authority));
      const api = new Api(session);
      try {
        await session.id();
        await answerQuestions(api, options);
      } catch (error) {
        await session.close();
        throw error;
      }
      return new Runtime(api.withHeader("space-namespace", SPACE_NAMESPACE || undefined).withHeader("space-agent", SPACE_AGENT || undefined));
    };
    const url = isLocal ? undefined : options.url || SPACE_URL;
    return url ? open(url, options.key ?? SPACE_KEY) : withHome(options, (socket) => open(socket, options.key));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Removes its ephemeral sandboxes, and ends the connection. The durable ones go on. */
  close(): Promise<void> {
    return this.#api.session.close();
  }

  /** Ends the runtime for all its clients. Durable sandboxes are suspended, or with `detach` run on. */
  async shutdown(options: { detach?: boolean } = {}): Promise<void> {
    await this.#api.call("Shutdown", options);
    await this.close();
  }

  /** The same connection, for another tenant. */
  namespace(name: string): Runtime {
    return new Runtime(this.#api.withHeader("space-namespace", String(name)));
  }

  /** The same connection, as an agent and within its ceiling. */
  agent(name: string): Runtime {
    return new Runtime(this.#api.withHeader("space-agent", String(name)));
  }

  /** The backend, the release, and whom the key acts for. */
  about(): Promise<Types["About"]> {
    return this.#api.call("GetRuntime", {});
  }

  /** What happens to the sandboxes of the namespace, once this has resolved. */
  events(): Promise<Stream<Types["Event"]>> {
    return this.#api.results("WatchEvents", {});
  }

  /** The gateway's decisions on a template's builds, or on a sandbox, which may have been removed. */
  async audit(subject: string, options?: { last?: number }): Promise<Types["Decision"][]> {
    return (await this.#api.call("ReadAudit", { ...options, subject })).items;
  }

  quota(): Promise<Types["Quota"]> {
    return this.#api.call("GetQuota", {});
  }

  async setQuota(quota: Types["Quota"]): Promise<void> {
    await this.#api.call("SetQuota", quota);
  }
}
