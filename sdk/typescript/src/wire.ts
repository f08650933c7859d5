/** Requests and replies as the HTTP API has them. */

import { resolve } from "node:path";

import { failure, SpaceError } from "./errors.js";
import { routes } from "./generated/routes.js";
import type { Moment, Operation } from "./types.js";

export interface Notice {
  result?: unknown;
  output?: string;
}

export function encode(name: Operation, given: unknown): { method: string; target: string; content?: Uint8Array } {
  const { method, path, hasBody } = routes[name];
  const fields = new Map(Object.entries(given ?? {}).filter(([, value]) => value !== undefined && value !== null));
  const target = path.replace(/{(\w+)}/g, (_, field: string) => {
    const value = String(fields.get(field) ?? "");
    fields.delete(field);
    // In a URL, these would lead to another operation.
    if (["", ".", ".."].includes(value)) throw failure("invalid_input", `"${value}" is not valid for "${field}"`);
    return encodeURIComponent(value);
  });
  if (hasBody) return { method, target, content: Buffer.from(JSON.stringify(Object.fromEntries(fields))) };
  const pairs = [...fields].flatMap(([field, value]) => [value].flat().map((it): [string, string] => [field, `${it}`]));
  return { method, target: pairs.length ? `${target}?${new URLSearchParams(pairs)}` : target };
}

/** Parses a line of JSON for each notice. Only `\n` ends one, whatever a guest's text has in it. */
export async function* notices(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<Notice> {
  const decoder = new TextDecoder();
  let rest = "";
  for await (const chunk of chunks) {
    const lines = (rest + decoder.decode(chunk, { stream: true })).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter(Boolean)) {
      const notice = JSON.parse(line);
      if (notice.error) throw new SpaceError(notice.error);
      yield notice;
    }
  }
}

export function moment(when: Moment): string {
  if (when instanceof Date) return when.toISOString();
  return typeof when === "string" ? when : when.id;
}

/** Makes the path in an image source absolute, as the runtime has another working directory. */
export function locate(source: string): string {
  return source.replace(/^(tar|oci|docker-archive):(.+)/s, (_, kind: string, path: string) => `${kind}:${resolve(path)}`);
}
