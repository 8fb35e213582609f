export { type CallOptions, type ClientOptions, type Partly, TandemClient } from "./client.js";
export { TandemError } from "./errors.js";
export * from "./generated/tandem/v1/config.js";
export * from "./generated/tandem/v1/embeddings.js";
export * from "./generated/tandem/v1/engine.js";
export * from "./generated/tandem/v1/generation.js";
export * from "./generated/tandem/v1/inputs.js";
export * from "./generated/tandem/v1/outputs.js";
export { status as Status } from "@grpc/grpc-js";
