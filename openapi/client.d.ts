export class Client {
  /** `url` defaults to the gateway that served this module, or else to http://127.0.0.1:8000. */
  constructor(options?: { url?: string | URL; apiKey?: string });
  /** Starts streaming one model response. */
  stream(request: Omit<StreamRequest, "format">, options?: StreamOptions): ResponseStream;
  /** Reads a response from its first event, by stream id or by the `url` of `POST /v1/streams`. */
  attach(idOrUrl: string, options?: StreamOptions): ResponseStream;
  /** Like `attach`, for a session run. */
  attachRun(idOrUrl: string, options?: StreamOptions): Run;
  models(): Promise<ModelInfo[]>;
  createSession(options: CreateSession): Promise<Session>;
  /** Returns a handle to an existing session, without sending a request. */
  session(id: string): Session;
  /** Lists one page of the API key's sessions, newest first. */
  sessions(query?: { limit?: number; cursor?: string }): Promise<SessionList>;
}

export interface StreamOptions {
  /** Aborting the signal calls `cancel()`. */
  signal?: AbortSignal;
  /**
   * `fetch` is always used to start a run, and if `EventSource` is unavailable. @default "fetch"
   */
  transport?: "fetch" | "eventsource";
  /** Calls with the same key share one generation. Random by default. */
  idempotencyKey?: string;
  /** Idle timeout: reconnect after this many milliseconds without data. @default 35000 */
  idleMs?: number;
  /** Maximum consecutive failed reconnects before the stream rejects. @default 10 */
  maxRetries?: number;
  onConnection?(change: { state: "open" } | { state: "lost"; delayMs: number }): void;
}

/**
 * A stream starts immediately and resumes automatically. Exiting a `for await` loop early cancels
 * it, unless it came from `attach` or `attachRun`. During iteration, `snapshot()`, `message()` and
 * `lastEventId` reflect the most recently yielded event.
 */
export interface Stream<Item, State, Result> extends AsyncIterable<Item> {
  /** Undefined until the gateway has responded. */
  readonly id: string | undefined;
  readonly lastEventId: string;
  /** The `error` field of the terminal event. */
  readonly error: ErrorInfo | undefined;
  snapshot(): State;
  /**
   * The assistant message so far, with the provider tool blocks, files and citations that a
   * snapshot omits. Undefined only for a run that has no assistant message yet.
   */
  message(): AssistantTurn | undefined;
  /**
   * Resolves after any terminal event, including `error`. Rejects on an error response, or if no
   * terminal event arrives.
   */
  result(): Promise<Result>;
  /** Aborts the generation and waits for the terminal event, which has the partial content. */
  cancel(): Promise<void>;
  /** Closes the connection and resumes after `pauseMs`, for example after a network change. */
  reconnect(pauseMs?: number): void;
}

export type ResponseStream = Stream<Event, Snapshot, AssistantMessage>;
export type Run = Stream<AgentEvent, RunSnapshot, AgentEnd>;
export type Prompt = string | Omit<PromptRequest, "mode">;

export interface Session {
  readonly id: string;
  prompt(input: Prompt, options?: StreamOptions): Run;
  toolResults(input: ToolResult[] | ToolResultsRequest, options?: StreamOptions): Run;
  /**
   * Queues a message for the next turn, or starts a run if none is active. Returns the run's id.
   */
  steer(input: Prompt): Promise<string>;
  /** Like `steer`, but the message stays queued until the run would otherwise end. */
  followUp(input: Prompt): Promise<string>;
  abort(): Promise<void>;
  compact(request?: CompactRequest): Promise<Compacted>;
  get(): Promise<SessionView>;
  update(changes: PatchSession): Promise<SessionView>;
  delete(): Promise<void>;
}

/** An error response with its HTTP `status`, or a stream that failed to resume (`unavailable`). */
export class StreamweirError extends globalThis.Error {
  constructor(info: ErrorInfo, cause?: unknown);
}
export interface StreamweirError extends ErrorInfo {}

/** Immutable. Unchanged blocks keep their object identity between snapshots. */
export interface Snapshot {
  readonly blocks: ReadonlyArray<Readonly<ChunkBlock>>;
  readonly usage?: Readonly<ChunkUsage>;
  readonly finishReason?: FinishReason;
}

export interface RunSnapshot {
  /** The messages that this run has completed, excluding discarded ones. */
  readonly messages: ReadonlyArray<Readonly<Message>>;
  /** The assistant message that is currently streaming. */
  readonly partial?: Snapshot;
}

/** Accumulates events or chunks into snapshots. Unknown types are ignored. */
export class Accumulator {
  push(item: Event | StreamChunk): void;
  snapshot(): Snapshot;
  text(): string;
  reasoning(): string;
  /** Returns the tool calls, with `arguments` as unparsed JSON text. */
  toolCalls(): Array<Readonly<CallBlock>>;
  /** Returns the blocks as message content. A block without deltas is included once it has ended. */
  content(): AssistantBlock[];
  /** Returns the citations so far. Each `contentIndex` is an index into `content()`. */
  citations(): Citation[];
  message(): AssistantTurn;
  reset(): void;
}

export class RunAccumulator {
  push(event: AgentEvent): void;
  snapshot(): RunSnapshot;
  /** Returns the partial assistant message, or else the last complete one. */
  message(): AssistantTurn | undefined;
}

export interface ServerSentEvent {
  data: string;
  event: string;
  id: string;
  retry?: number;
}

export class SSEParser {
  readonly lastEventId: string;
  /** Parses `bytes` and returns the events that they complete. */
  feed(bytes: Uint8Array): ServerSentEvent[];
  /**
   * Returns the final event if no blank line terminated it. Do not call on a stream that will be
   * resumed.
   */
  close(): ServerSentEvent[];
}
