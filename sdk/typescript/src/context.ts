/** The files of a build, as an archive for a server that cannot read them. */

import { existsSync, readFileSync, realpathSync } from "node:fs";
import { basename, dirname, join, posix } from "node:path";

import { pack, type Source } from "./archive.js";
import type { Options } from "./types.js";

const WILDCARDS: Record<string, string> = { "**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]" };

/** Matches what a line of a `.dockerignore` names, and all that is below that. */
function expression(pattern: string): RegExp {
  const translate = (part: string): string =>
    WILDCARDS[part] ?? (part.length > 2 ? part.replace("[!", "[^") : part.slice(-1).replace(/[^\w/]/, "\\$&"));
  const clean = posix.normalize(pattern).replace(/^\/|\/$/g, "");
  return new RegExp(`^${clean.replace(/\*\*\/?|\[[^\]]+]|\\?./g, translate)}(/.*)?$`, "s");
}

/** What the `.dockerignore` leaves out, such as a `.env`, does not leave this machine. */
function wantedOf(context: string): Source["isWanted"] {
  const path = join(context, ".dockerignore");
  const lines = existsSync(path) ? readFileSync(path, "utf8").split(/[\r\n]/).map((line) => line.trim()) : [];
  const rules = lines
    .filter((line) => line && !line.startsWith("#"))
    .map((line) => ({ rule: expression(line.replace(/^!\s*/, "")), isException: line.startsWith("!") }));
  return (name, isDirectory) => {
    const last = rules.findLastIndex(({ rule }) => rule.test(name));
    if (last < 0 || rules[last]?.isException || name === ".dockerignore") return true;
    // A later exception may keep something in a directory.
    return isDirectory && rules.slice(last).some((it) => it.isException);
  };
}

/** The body of `BuildTemplateFromFiles`: the request on one line, and then the archive. */
export async function* withFiles(options: Options<"BuildTemplate", "name">): AsyncGenerator<Uint8Array> {
  const sources: Source[] = [];
  function place(path: string, isWanted?: Source["isWanted"]): string {
    const name = `${sources.length}/${basename(path)}`;
    sources.push({ path: realpathSync(path), name, isWanted });
    return name;
  }
  const context = options.dockerfile && (options.context ?? dirname(options.dockerfile));
  const request = {
    ...options,
    dockerfile: options.dockerfile && place(options.dockerfile),
    context: context && place(context, wantedOf(context)),
    steps: options.steps?.map((it) => ("copy" in it ? { copy: { ...it.copy, from: place(it.copy.from) } } : it)),
  };
  yield Buffer.from(`${JSON.stringify(request)}\n`);
  yield* pack(...sources);
}
