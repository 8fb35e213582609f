import { BinaryReader } from "@bufbuild/protobuf/wire";
import { type ServiceError, status } from "@grpc/grpc-js";

import { Failure } from "./generated/tandem/v1/generation.js";

/** A failure that the server, or the way to it, reported. */
export class TandemError extends Error {
  override readonly name = "TandemError";

  constructor(
    readonly code: status,
    message: string,
    /** The field of the request at fault, if one is. */
    readonly field?: string,
  ) {
    super(message);
  }

  /** For a member of a batch, which fails alone. */
  static fromFailure(failure: Failure): TandemError {
    const badRequest = failure.details.find((detail) => detail.typeUrl.endsWith("/google.rpc.BadRequest"));
    // BadRequest.field_violations and FieldViolation.field both have the number 1.
    const violation = badRequest && fieldOne(badRequest.value);
    const field = violation && fieldOne(violation);
    return new TandemError(failure.code, failure.message, field && new TextDecoder().decode(field));
  }

  static fromCall(error: ServiceError): TandemError {
    const [details] = error.metadata?.get("grpc-status-details-bin") ?? [];
    // Failure is laid out as google.rpc.Status.
    return details instanceof Buffer
      ? TandemError.fromFailure(Failure.decode(details))
      : new TandemError(error.code, error.details);
  }
}

function fieldOne(message: Uint8Array): Uint8Array | undefined {
  const reader = new BinaryReader(message);
  while (reader.pos < reader.len) {
    const [number, wireType] = reader.tag();
    if (number === 1) return reader.bytes();
    reader.skip(wireType);
  }
  return undefined;
}
