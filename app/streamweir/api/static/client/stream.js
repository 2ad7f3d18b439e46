// Reads a stream to its terminal event, and resumes it after each connection failure.

import { Accumulator, RunAccumulator } from "./accumulator.js";
import { GatewayTransport, StreamweirError, buildQueryString, parseStreamUrl } from "./gateway.js";
import { SSEParser } from "./sse.js";

// Stream kinds: the differences between a model response and a session run.
export const RESPONSE_STREAM = {
  AccumulatorClass: Accumulator,
  terminalEventTypes: ["done", "error"],
  getResult: (terminalEvent) => terminalEvent.message,
};
export const RUN_STREAM = {
  AccumulatorClass: RunAccumulator,
  terminalEventTypes: ["agent_end"],
  getResult: (terminalEvent) => terminalEvent,
};

// A gateway that has never responded is probably down or misconfigured, so fail early.
const MAX_RETRIES_BEFORE_FIRST_RESPONSE = 2;
// A connection that stays open this long resets the failure count, even if it carried no events.
const MIN_HEALTHY_CONNECTION_MS = 5000;
const MIN_UPLOAD_BYTES_PER_MS = 20;

export function startStream(gateway, streamKind, path, request, options) {
  return new ResumableStream(gateway, streamKind, { path, body: JSON.stringify(request) }, options);
}

export function attachStream(gateway, streamKind, idOrUrl, options) {
  if (!idOrUrl.includes("?")) {
    return new ResumableStream(gateway, streamKind, { id: idOrUrl }, options);
  }
  // The URL contains its own token. If it is absolute, do not send the API key to its host.
  const targetGateway = /^https?:/i.test(idOrUrl)
    ? new GatewayTransport(new URL(".", idOrUrl))
    : gateway;
  return new ResumableStream(targetGateway, streamKind, parseStreamUrl(idOrUrl), options);
}

class ResumableStream {
  id;
  error;
  #gateway;
  #streamKind;
  #target;
  #options;
  #accumulator;
  #events = [];
  #eventIds = [];
  #accumulatedCount = 0;
  // Number of events yielded by the active iterator, or undefined if there is none.
  #yieldedCount;
  #isFinished = false;
  #connectionController;
  #reconnectDelayMs;
  #stateChanged = createDeferred();
  #idAssigned = createDeferred();
  #completion;

  /** `target` is `{path, body}` to start a stream, or `{id, token}` to attach to one. */
  constructor(gateway, streamKind, target, options = {}) {
    const {
      signal,
      idempotencyKey = generateIdempotencyKey(),
      idleMs = 35_000,
      maxRetries = 10,
    } = options;
    signal?.throwIfAborted();
    this.#gateway = gateway;
    this.#streamKind = streamKind;
    this.#target = { ...target, idempotencyKey };
    this.#options = { ...options, idleMs, maxRetries };
    this.#accumulator = new streamKind.AccumulatorClass();
    if (target.id) this.#assignId(target.id);
    const handleAbort = () => this.cancel().catch(() => {});
    signal?.addEventListener("abort", handleAbort);
    this.#completion = this.#readWithRetries().finally(() => {
      signal?.removeEventListener("abort", handleAbort);
      this.#isFinished = true;
      this.#idAssigned.resolve();
      this.#stateChanged.resolve();
    });
    // Prevent an unhandled rejection. The iterator and `result()` each rethrow the error.
    this.#completion.catch(() => {});
  }

  async *[Symbol.asyncIterator]() {
    this.#yieldedCount = 0;
    try {
      for (let yieldedCount = 0; yieldedCount < this.#events.length || !this.#isFinished;) {
        if (yieldedCount === this.#events.length) await this.#stateChanged.promise;
        else yield this.#events[(this.#yieldedCount = ++yieldedCount) - 1];
      }
      await this.#completion;
    } finally {
      this.#yieldedCount = undefined;
      if (this.#target.path) await this.cancel().catch(() => {});
    }
  }

  get #visibleEventCount() {
    return this.#yieldedCount ?? this.#events.length;
  }

  get lastEventId() {
    return this.#eventIds[this.#visibleEventCount - 1] ?? "";
  }

  snapshot() {
    return this.#updateAccumulator().snapshot();
  }

  message() {
    const accumulator = this.#updateAccumulator();
    const isAtEnd = this.#visibleEventCount === this.#events.length;
    return (isAtEnd && this.#getTerminalEvent()?.message) || accumulator.message();
  }

  #updateAccumulator() {
    while (this.#accumulatedCount < this.#visibleEventCount) {
      this.#accumulator.push(this.#events[this.#accumulatedCount++]);
    }
    return this.#accumulator;
  }

  async result() {
    return this.#streamKind.getResult(await this.#completion);
  }

  async cancel() {
    await this.#idAssigned.promise;
    if (this.#isFinished || this.#getTerminalEvent()) return;
    const path = `v1/streams/${encodeURIComponent(this.id)}`;
    await this.#gateway.requestJson(
      "DELETE",
      path + buildQueryString({ token: this.#target.token }),
    );
    // Wait for the terminal event, because a session rejects new prompts until its run has ended.
    await this.#completion.catch(() => {});
  }

  reconnect(pauseMs = 0) {
    this.#reconnectDelayMs = pauseMs;
    this.#connectionController.abort();
  }

  #assignId(id) {
    this.id = id;
    this.#idAssigned.resolve();
  }

  async #readWithRetries() {
    for (let failureCount = 0; ; failureCount++) {
      const { error, wasHealthy } = await this.#readConnection();
      if (this.#getTerminalEvent()) return this.#getTerminalEvent();
      if (error instanceof StreamweirError && !(error.status >= 500)) throw error;
      if (wasHealthy || this.#reconnectDelayMs !== undefined) failureCount = 0;
      const { maxRetries, onConnection } = this.#options;
      const retryLimit = this.id ? Infinity : MAX_RETRIES_BEFORE_FIRST_RESPONSE;
      if (failureCount >= Math.min(maxRetries, retryLimit)) {
        throw error instanceof StreamweirError ? error : createUnavailableError(error);
      }
      const backoffMs = Math.min(200 * 2 ** failureCount, 5000) * (0.75 + Math.random() / 2);
      const delayMs = this.#reconnectDelayMs ?? Math.round(backoffMs);
      onConnection?.({ state: "lost", delayMs });
      await new Promise((resolve) => setTimeout(resolve, delayMs));
      this.#reconnectDelayMs = undefined;
    }
  }

  /** Reads events from one connection until it closes, fails or times out. */
  async #readConnection() {
    const controller = (this.#connectionController = new AbortController());
    const { signal } = controller;
    const { idleMs, transport, onConnection } = this.#options;
    const initialEventCount = this.#events.length;
    let openedAt, idleTimer;
    // The gateway pings at least every 15 seconds, so a timeout means a dead connection.
    const resetIdleTimer = (extraMs) => {
      clearTimeout(idleTimer);
      idleTimer = setTimeout(() => controller.abort(), idleMs + extraMs);
    };
    const onFrames = (frames) => {
      if (signal.aborted) return;
      resetIdleTimer(0);
      if (!openedAt) onConnection?.({ state: "open" });
      openedAt ??= Date.now();
      for (const frame of frames) if (!this.#getTerminalEvent()) this.#appendEvent(frame);
      if (this.#getTerminalEvent()) controller.abort();
    };
    resetIdleTimer(this.id ? 0 : this.#target.body.length / MIN_UPLOAD_BYTES_PER_MS);
    const readFrames =
      transport === "eventsource" && globalThis.EventSource
        ? this.#readWithEventSource
        : this.#readWithFetch;
    const error = await new Promise((resolve) => {
      // In Node, a read that follows an abort may never settle, so the abort resolves this promise.
      signal.onabort = () => resolve();
      readFrames.call(this, signal, onFrames).then(resolve, resolve);
    });
    clearTimeout(idleTimer);
    controller.abort();
    return {
      error,
      wasHealthy:
        this.#events.length > initialEventCount ||
        Date.now() - openedAt > MIN_HEALTHY_CONNECTION_MS,
    };
  }

  #appendEvent({ id, data }) {
    const event = JSON.parse(data);
    this.#events.push(event);
    this.#eventIds.push(id);
    if (this.#getTerminalEvent()) this.error = event.error;
    this.#stateChanged.resolve();
    this.#stateChanged = createDeferred();
  }

  #getTerminalEvent() {
    const lastEvent = this.#events.at(-1);
    return this.#streamKind.terminalEventTypes.includes(lastEvent?.type) ? lastEvent : undefined;
  }

  /** Safe to retry: the idempotency key maps every attempt to the same generation. */
  #sendStartRequest(path, signal) {
    const headers = { "idempotency-key": this.#target.idempotencyKey };
    return this.#gateway.sendRequest("POST", path, { body: this.#target.body, headers, signal });
  }

  #buildResumePath() {
    const query = buildQueryString({ id: this.id, token: this.#target.token, format: "events" });
    return `v1/stream${query}`;
  }

  async #readWithFetch(signal, onFrames) {
    const headers = this.#eventIds.length ? { "last-event-id": this.#eventIds.at(-1) } : {};
    const response = await (this.id
      ? this.#gateway.sendRequest("GET", this.#buildResumePath(), { headers, signal })
      : this.#sendStartRequest(this.#target.path, signal));
    if (!response.headers.get("content-type")?.startsWith("text/event-stream")) {
      const message = `Expected a stream, but the HTTP ${response.status} response is not text/event-stream.`;
      throw new StreamweirError({ code: "unavailable", message, retryable: false });
    }
    if (!this.id) this.#assignId(response.headers.get("x-stream-id"));
    // Never call `parser.close()`: it would emit an incomplete frame, which the gateway resends
    // after a reconnect.
    const parser = new SSEParser();
    // Use a reader, because `ReadableStream` is not async-iterable in Safari.
    const reader = response.body.getReader();
    for (let chunk; !(chunk = await reader.read()).done;) {
      onFrames(parser.feed(chunk.value));
    }
  }

  async #readWithEventSource(signal, onFrames) {
    if (!this.id) {
      const { id, url } = await (await this.#sendStartRequest("v1/streams", signal)).json();
      this.#target.token = parseStreamUrl(url).token;
      this.#assignId(id);
    }
    // A new EventSource cannot set Last-Event-ID, so skip the events that were already received.
    let duplicateCount = this.#events.length;
    const eventSource = new EventSource(this.#gateway.resolveUrl(this.#buildResumePath()));
    const wasRejected = await new Promise((resolve) => {
      eventSource.onopen = () => onFrames([]);
      eventSource.onmessage = ({ data, lastEventId: id }) =>
        onFrames(duplicateCount-- > 0 ? [] : [{ id, data }]);
      eventSource.onerror = () => resolve(eventSource.readyState === EventSource.CLOSED);
      signal.addEventListener("abort", () => resolve(false));
    }).finally(() => eventSource.close());
    // EventSource does not expose the error response, so repeat the request with `fetch`.
    if (wasRejected) await this.#readWithFetch(signal, onFrames);
  }
}

function createUnavailableError(cause) {
  const message = "The gateway is unreachable, or the connection closed before the terminal event.";
  return new StreamweirError({ code: "unavailable", message, retryable: true }, cause);
}

function createDeferred() {
  let resolve;
  const promise = new Promise((resolvePromise) => (resolve = resolvePromise));
  return { promise, resolve };
}

// `crypto.randomUUID` is unavailable on insecure (plain HTTP) origins.
const generateIdempotencyKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");
