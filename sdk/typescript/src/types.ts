/** The types of requests and replies, which are those of the OpenAPI document. */

import type { components, operations } from "./generated/schema.js";

/** The objects of the HTTP API by name, such as `Types["Policy"]`. */
export type Types = components["schemas"];
export type Operation = keyof operations;

type Given<T> = [NonNullable<T>] extends [never] ? unknown : NonNullable<T>;
type Of<Content, Media extends string> = Content extends { content: Record<Media, infer Body> } ? Body : never;

/** All the fields of a request, whether they go in its path, its query or its body. */
export type Fields<Name extends Operation> = Given<operations[Name]["parameters"]["path"]> &
  Given<operations[Name]["parameters"]["query"]> &
  Given<Of<operations[Name]["requestBody"], "application/json">>;

/** Those that a method does not set by itself. */
export type Options<Name extends Operation, Set extends string = never> = Omit<Fields<Name>, "sandbox" | Set>;
export type Reply<Name extends Operation> = Of<operations[Name]["responses"][200], "application/json">;
export type Item<Name extends Operation> = Of<operations[Name]["responses"][200], "application/x-ndjson">;

/** A checkpoint, its id, or a time. */
export type Moment = Types["Checkpoint"] | string | Date;

export const MiB = 2 ** 20;
export const GiB = 2 ** 30;
