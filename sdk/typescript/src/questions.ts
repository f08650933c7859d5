/** Puts the requests that wait for an approval or a secret to the callbacks of this process. */

import { setTimeout as sleep } from "node:timers/promises";

import type { Api } from "./connection.js";
import { ignoring } from "./errors.js";
import type { Types } from "./types.js";

const RETRY_MILLISECONDS = 250;

/** With `valid_for`, such as `"10m"`, the runtime may use the value again without asking. */
export type Secret = string | { value: string; valid_for: string } | undefined;

/** The `signal` of each is aborted once its request waits no longer. */
export interface Hooks {
  /** Answers the requests that `ask` rules hold. If it throws, the request is denied. */
  approver?(approval: Types["Approval"], signal: AbortSignal): Types["Answer"] | Promise<Types["Answer"]>;
  /** Provides the secrets that the runtime has no source for, each time one is sent. */
  credentials?(request: Types["SecretRequest"], signal: AbortSignal): Secret | Promise<Secret>;
}

const pause = (): Promise<void> => sleep(RETRY_MILLISECONDS, undefined, { ref: false });

/** Fails if the key's role is too low. Once it has resolved, a request for a secret waits for this process. */
export async function answerQuestions(api: Api, hooks: Hooks): Promise<void> {
  const wanted = { approvals: !!hooks.approver, secrets: !!hooks.credentials };
  if (!wanted.approvals && !wanted.secrets) return;
  await api.call("AwaitQuestions", wanted);
  const { signal } = api.session.closed;
  const poll = async (): Promise<void> => {
    const open = new Map<string, AbortController>();
    while (!signal.aborted) {
      const request = api.call("AwaitQuestions", { ...wanted, known: [...open.keys()] }, { signal, inBackground: true });
      const reply = await request.catch(pause);
      if (!reply) continue;
      const found = new Map(reply.items.map((it) => ["approval" in it ? it.approval.id : it.secret.id, it]));
      for (const [id, waiting] of open) {
        if (!found.has(id) && open.delete(id)) waiting.abort();
      }
      for (const [id, question] of found) {
        if (open.has(id)) continue;
        const waiting = new AbortController();
        open.set(id, waiting);
        answer(api, hooks, question, waiting.signal).catch((error: unknown) => warn(`the answer to ${id} was not taken`, error));
      }
    }
    for (const waiting of open.values()) waiting.abort();
  };
  void poll();
}

function warn(what: string, error: unknown): void {
  process.emitWarning(`${what}: ${error}`, "SpaceWarning");
}

async function answer(api: Api, hooks: Hooks, question: Types["Question"], signal: AbortSignal): Promise<void> {
  const deliver =
    "approval" in question ? await decide(api, hooks, question.approval, signal) : await provide(api, hooks, question.secret, signal);
  while (!signal.aborted) {
    // One that is not found was answered by another, or given up.
    const delivered = deliver().catch(ignoring("not_found")).then(() => true);
    if (await delivered.catch(ignoring("unavailable", "rate_limited", "interrupted"))) return;
    await pause();
  }
}

type Delivery = () => Promise<unknown>;

async function decide(api: Api, hooks: Hooks, approval: Types["Approval"], signal: AbortSignal): Promise<Delivery> {
  let answer: Types["Answer"] = "deny";
  try {
    const given = await hooks.approver?.(approval, signal);
    if (given !== "approve" && given !== "always" && given !== "deny") {
      throw new TypeError(`an approver returns "approve", "always" or "deny", and not ${given}`);
    }
    answer = given;
  } catch (error) {
    if (!signal.aborted) warn("the approver failed, so the request is denied", error);
  }
  return () => api.withHeader("space-namespace", approval.namespace).call("AnswerApproval", { approval: approval.id, answer });
}

async function provide(
  api: Api,
  hooks: Hooks,
  { id: question, request }: { id: string; request: Types["SecretRequest"] },
  signal: AbortSignal,
): Promise<Delivery> {
  try {
    const secret = await hooks.credentials?.(request, signal);
    const { value, valid_for } = typeof secret === "object" && secret ? secret : { value: secret, valid_for: undefined };
    return () => api.call("ProvideSecret", { question, value, valid_for });
  } catch (error) {
    if (!signal.aborted) warn("the provider of credentials failed", error);
    // Its text may have a secret in it, and the guest is told why its request failed.
    return () => api.call("ProvideSecret", { question, error: { kind: "unavailable", message: "its provider failed" } });
  }
}
