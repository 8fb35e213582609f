import * as grpc from "@grpc/grpc-js";

import { TandemError } from "./errors.js";
import {
  EmbedRequest,
  type EmbedResponse,
  RerankRequest,
  type RerankResponse,
} from "./generated/tandem/v1/embeddings.js";
import {
  DetokenizeRequest,
  GenerateBatchRequest,
  type GenerateBatchResponse,
  GenerateRequest,
  GenerationServiceClient,
  type GetModelInfoResponse,
  type GetVocabularyResponse,
  PreprocessRequest,
  type PreprocessResponse,
} from "./generated/tandem/v1/generation.js";
import type { Prompt, ProcessorInputs } from "./generated/tandem/v1/inputs.js";
import type { GenerateResponse } from "./generated/tandem/v1/outputs.js";

const MAX_MESSAGE_BYTES = 256 * 2 ** 20;

/** A message with any of its fields left out, at any depth. */
export type Partly<T> = T extends Uint8Array | string | number | boolean | undefined
  ? T
  : T extends (infer Item)[]
    ? Partly<Item>[]
    : { [Key in keyof T]?: Partly<T[Key]> };

export interface ClientOptions {
  apiKey?: string;
  /** A model or an adapter, for the calls that name none. Default: the server's first model. */
  model?: string;
  /** Default: no TLS. */
  credentials?: grpc.ChannelCredentials;
  channelOptions?: grpc.ChannelOptions;
}

export interface CallOptions {
  /** The call then fails with DEADLINE_EXCEEDED. */
  timeoutMs?: number;
  /** Aborting fails the call with CANCELLED, and frees the server's work. */
  signal?: AbortSignal;
}

type Start<Call> = (metadata: grpc.Metadata, options: grpc.CallOptions) => Call;
type Reply<Response> = (error: grpc.ServiceError | null, response: Response) => void;

/** One connection, which any number of calls may share. */
export class TandemClient {
  readonly #stub: GenerationServiceClient;
  readonly #metadata = new grpc.Metadata();
  readonly #model: string;

  constructor(target = "127.0.0.1:50051", options: ClientOptions = {}) {
    this.#stub = new GenerationServiceClient(target, options.credentials ?? grpc.credentials.createInsecure(), {
      "grpc.max_receive_message_length": MAX_MESSAGE_BYTES,
      ...options.channelOptions,
    });
    this.#model = options.model ?? "";
    if (options.apiKey) this.#metadata.set("authorization", `Bearer ${options.apiKey}`);
  }

  generate(request: Partly<GenerateRequest>, options: CallOptions = {}): Promise<GenerateResponse> {
    const message = GenerateRequest.fromPartial(this.#named(request));
    return this.#unary(options, (reply) => (...call) => this.#stub.generate(message, ...call, reply));
  }

  /** Each chunk holds what is new. Leaving the loop early cancels the request. */
  stream(request: Partly<GenerateRequest>, options: CallOptions = {}): AsyncGenerator<GenerateResponse> {
    const message = GenerateRequest.fromPartial(this.#named(request));
    return this.#streamed(options, (...call) => this.#stub.generateStream(message, ...call));
  }

  /** Results come as they are ready, each with its request's index and a response or a failure. */
  generateBatch(
    request: Partly<GenerateBatchRequest>,
    options: CallOptions = {},
  ): AsyncGenerator<GenerateBatchResponse> {
    const message = GenerateBatchRequest.fromPartial(this.#named(request));
    return this.#streamed(options, (...call) => this.#stub.generateBatch(message, ...call));
  }

  /** The result can be stored, and sent as a request's `inputs`. */
  async preprocess(prompt: Partly<Prompt>, options: CallOptions = {}): Promise<ProcessorInputs> {
    const message = PreprocessRequest.fromPartial({ prompt, model: this.#model });
    const response = await this.#unary<PreprocessResponse>(
      options,
      (reply) => (...call) => this.#stub.preprocess(message, ...call, reply),
    );
    return response.inputs!;
  }

  async detokenize(request: Partly<DetokenizeRequest>, options: CallOptions = {}): Promise<string> {
    const message = DetokenizeRequest.fromPartial(this.#named(request));
    const response = await this.#unary<{ text: string }>(
      options,
      (reply) => (...call) => this.#stub.detokenize(message, ...call, reply),
    );
    return response.text;
  }

  /** The bytes of each token. */
  vocabulary(options: CallOptions = {}): Promise<GetVocabularyResponse> {
    const message = { model: this.#model };
    return this.#unary(options, (reply) => (...call) => this.#stub.getVocabulary(message, ...call, reply));
  }

  embed(request: Partly<EmbedRequest>, options: CallOptions = {}): Promise<EmbedResponse> {
    const message = EmbedRequest.fromPartial(this.#named(request));
    return this.#unary(options, (reply) => (...call) => this.#stub.embed(message, ...call, reply));
  }

  rerank(request: Partly<RerankRequest>, options: CallOptions = {}): Promise<RerankResponse> {
    const message = RerankRequest.fromPartial(this.#named(request));
    return this.#unary(options, (reply) => (...call) => this.#stub.rerank(message, ...call, reply));
  }

  info(options: CallOptions = {}): Promise<GetModelInfoResponse> {
    const message = { model: this.#model };
    return this.#unary(options, (reply) => (...call) => this.#stub.getModelInfo(message, ...call, reply));
  }

  close(): void {
    this.#stub.close();
  }

  #named<Request extends { model?: string }>(request: Request): Request {
    return { ...request, model: request.model || this.#model };
  }

  #unary<Response>(
    options: CallOptions,
    starter: (reply: Reply<Response>) => Start<grpc.ClientUnaryCall>,
  ): Promise<Response> {
    return new Promise((resolve, reject) => {
      this.#start(options, starter((error, response) => (error ? reject(TandemError.fromCall(error)) : resolve(response))));
    });
  }

  async *#streamed<Response>(
    options: CallOptions,
    start: Start<grpc.ClientReadableStream<Response>>,
  ): AsyncGenerator<Response> {
    const call = this.#start(options, start);
    // Cancelling emits an error after the loop has gone, which would otherwise end the process.
    call.on("error", () => {});
    try {
      yield* call;
    } catch (error) {
      throw TandemError.fromCall(error as grpc.ServiceError);
    } finally {
      call.cancel();
    }
  }

  #start<Call extends grpc.ClientUnaryCall>({ timeoutMs, signal }: CallOptions, start: Start<Call>): Call {
    if (signal?.aborted) throw new TandemError(grpc.status.CANCELLED, "Aborted before the call began");
    const call = start(this.#metadata, timeoutMs === undefined ? {} : { deadline: Date.now() + timeoutMs });
    const cancel = () => call.cancel();
    signal?.addEventListener("abort", cancel);
    call.on("status", () => signal?.removeEventListener("abort", cancel));
    return call;
  }
}
