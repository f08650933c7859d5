import type { Types } from "./types.js";

/** What failed on what, and where known what to do about it. Its `kind` says what a caller can do. */
export class SpaceError extends Error {
  override readonly name = "SpaceError";
  readonly kind: Types["ErrorKind"];
  readonly remedy: string | undefined;
  /** The last lines of the guest's console, if its VM has failed. */
  readonly console: string | undefined;
  /** Whether the sandbox worked, and its guest refused the call, as for a missing program or file. */
  readonly fromGuest: boolean;

  constructor(failure: Types["Error"], options?: ErrorOptions) {
    super(failure.remedy ? `${failure.message}; ${failure.remedy}` : failure.message, options);
    this.kind = failure.kind;
    this.remedy = failure.remedy ?? undefined;
    this.console = failure.console ?? undefined;
    this.fromGuest = failure.from_guest ?? false;
  }
}

export function failure(kind: Types["ErrorKind"], message: string, cause?: unknown): SpaceError {
  return new SpaceError({ kind, message }, cause ? { cause } : undefined);
}

/** For `catch`: gives `undefined` for errors of these kinds, and throws any other. */
export function ignoring(...kinds: Types["ErrorKind"][]): (error: unknown) => undefined {
  return (error) => {
    if (!(error instanceof SpaceError && kinds.includes(error.kind))) throw error;
    return undefined;
  };
}
