/** Directories of this machine, to and from tar archives. What a guest has sent is not trusted. */

import { isUtf8 } from "node:buffer";
import { randomUUID } from "node:crypto";
import { createReadStream } from "node:fs";
import * as fs from "node:fs/promises";
import { basename, dirname, join, posix } from "node:path";
import { pipeline } from "node:stream/promises";
import tar from "tar-stream";

import { failure } from "./errors.js";

export interface Source {
  path: string;
  /** Its name in the archive. With none, a directory's content is at the top. */
  name: string;
  /** Gets the path of each file from `path` on. */
  isWanted?(path: string, isDirectory: boolean): boolean;
}

function textOf(name: Buffer, within: string): string {
  if (isUtf8(name)) return name.toString();
  throw failure("unsupported", `${JSON.stringify(within)} has a name or a target that is not UTF-8`);
}

/** Has files, directories and symbolic links. */
export function pack(...sources: Source[]): AsyncIterable<Uint8Array> {
  const archive = tar.pack();
  async function add(source: Source, below: string): Promise<void> {
    const path = join(source.path, below);
    const name = posix.join(source.name, below);
    const found = await (below ? fs.lstat(path) : fs.stat(path));
    if (below && source.isWanted?.(below, found.isDirectory()) === false) return;
    const header = { name, mode: found.mode & 0o777, mtime: found.mtime };
    if (found.isFile()) {
      await pipeline(createReadStream(path), archive.entry({ ...header, size: found.size }));
    } else if (found.isSymbolicLink()) {
      archive.entry({ ...header, type: "symlink", linkname: textOf(await fs.readlink(path, "buffer"), path) });
    } else if (found.isDirectory()) {
      if (name !== ".") archive.entry({ ...header, type: "directory" });
      const children = (await fs.readdir(path, "buffer")).map((it) => textOf(it, path));
      for (const child of children.toSorted()) await add(source, posix.join(below, child));
    }
  }
  async function addAll(): Promise<void> {
    for (const source of sources) await add(source, "");
  }
  addAll().then(
    () => archive.finalize(),
    (error: Error) => archive.destroy(error),
  );
  return archive as AsyncIterable<Uint8Array>;
}

/** `make` gets a new name, which takes the place of `path` if it succeeds. No link is followed. */
async function replace(path: string, make: (draft: string) => Promise<void>): Promise<void> {
  const draft = join(dirname(path), `.space-${randomUUID()}`);
  try {
    await make(draft);
    await fs.rename(draft, path);
  } finally {
    await fs.rm(draft, { force: true });
  }
}

/** The file has no set-id bit, no more of `mode` than the umask leaves, and no more readers or writers than the old one. */
export function save(path: string, content: AsyncIterable<Uint8Array>, mode: number, modified: Date): Promise<void> {
  return replace(path, async (draft) => {
    const old = await fs.lstat(path).catch(() => ({ mode }));
    const most = old.mode | 0o700 | ((old.mode & 0o044) >> 2);
    await fs.writeFile(draft, content, { flag: "wx", mode: mode & most & 0o777 });
    await fs.utimes(draft, modified, modified);
  });
}

/** Merges an archive into a directory. Nothing is written through a link, even one that was there. */
export async function unpack(source: AsyncIterable<Uint8Array>, root: string): Promise<void> {
  await fs.mkdir(root, { recursive: true });
  const archive = tar.extract();
  const reading = pipeline(source, archive);
  // The loop gets the same error.
  reading.catch(() => {});
  const directories = new Set(["."]);
  for await (const entry of archive) {
    const { type, linkname, mode = 0, mtime = new Date() } = entry.header;
    const name = entry.header.name.replace(/\/$/, "");
    if (!directories.has(dirname(name)) || ["", ".", ".."].includes(basename(name))) {
      throw failure("corrupt", `${JSON.stringify(name)} leads out of the directory`);
    } else if (`${name}${linkname}`.includes("\uFFFD")) {
      throw failure("unsupported", `${JSON.stringify(name)} has a name or a target that is not UTF-8`);
    }
    const path = join(root, name);
    if (type === "file") {
      await save(path, entry as AsyncIterable<Uint8Array>, mode, mtime);
      continue;
    } else if (type === "symlink" && linkname) {
      await replace(path, (draft) => fs.symlink(linkname, draft));
    } else if (type === "directory") {
      if ((await fs.lstat(path).catch(() => undefined))?.isSymbolicLink()) await fs.unlink(path);
      await fs.mkdir(path, { recursive: true, mode: (mode & 0o777) | 0o700 });
      directories.add(name);
    } else {
      throw failure("corrupt", `${JSON.stringify(name)} is no file, directory or symbolic link`);
    }
    entry.resume();
  }
  await reading;
}
