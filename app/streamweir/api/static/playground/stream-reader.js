// Reads one stream of a lane: applies its events to the chat's entries and to the transcript.

import { Accumulator } from "../streamweir.js";
import { MODES } from "./modes.js";

// Delay after "Drop the connection", long enough to see the response pause and then resume.
const RECONNECT_DELAY_MS = 1500;

export class StreamReader {
  hasStarted = false;
  #mode;
  #transcript;
  #listener;
  #streamPromise;
  #accumulator = new Accumulator();
  // When the current message's first block other than thinking arrived.
  #answerStartTime;
  // Arrival times do not measure the model's speed after a reload or a reconnect.
  #isTimingValid;
  #isConnectionLost = false;
  #isAbandoned = false;
  #rejectRead;

  /**
   * `listener` has `onStart(id)`, `onEvent(id, event)`, `onNotice(text)`, `onEntry(entry)`,
   * `createNotice(event)` and `onFile()`.
   */
  constructor(mode, transcript, listener) {
    this.#mode = mode;
    this.#transcript = transcript;
    this.#listener = listener;
  }

  /** The streaming assistant message, or undefined if it has no content. */
  get partialMessage() {
    const message = this.#accumulator.message();
    return message.content.length ? message : undefined;
  }

  /** Reads `createStream(options)` to its end. Rejects if no terminal event arrives. */
  read(createStream, isReplay) {
    this.#isTimingValid = !isReplay;
    this.#streamPromise = createStream({ onConnection: (event) => this.#handleConnection(event) });
    this.#transcript.setStatus(isReplay ? "Reconnecting…" : "Waiting for the model");
    return new Promise((resolve, reject) => {
      this.#rejectRead = reject;
      this.#readEvents().then(resolve, reject);
    });
  }

  /** If the gateway cannot be asked to cancel, `read` rejects without waiting for a reconnect. */
  async cancel() {
    try {
      await (await this.#streamPromise).cancel();
    } catch (error) {
      this.#isAbandoned = true;
      this.#rejectRead(error);
    }
  }

  async dropConnection() {
    (await this.#streamPromise.catch(() => {}))?.reconnect(RECONNECT_DELAY_MS);
  }

  async #readEvents() {
    const stream = await this.#streamPromise;
    for await (const event of stream) {
      if (this.#isAbandoned) return stream.cancel();
      if (!this.hasStarted) {
        this.hasStarted = true;
        this.#listener.onStart(stream.id);
      }
      this.#listener.onEvent(stream.lastEventId, event);
      for (const runEvent of MODES[this.#mode].toRunEvents(event)) this.#applyEvent(runEvent);
    }
  }

  #handleConnection({ state }) {
    const isLost = state === "lost";
    if (this.#isAbandoned || isLost === this.#isConnectionLost) return;
    this.#isConnectionLost = isLost;
    this.#isTimingValid = false;
    const text = isLost ? "Connection lost. Resuming…" : "Resumed where it left off";
    this.#listener.onNotice(text);
    this.#transcript.setStatus(text, isLost);
  }

  #applyEvent(event) {
    if (event.type === "message_update") {
      this.#applyBlockEvent(event.assistantMessageEvent);
    } else if (event.type === "message_discarded") {
      this.#transcript.releaseActiveMessage()?.remove();
      this.#resetMessage();
    } else if (event.type === "message_end") {
      // An error entry with more detail replaces `errorMessage`.
      const { errorMessage, ...entry } = event.message;
      if (entry.role === "assistant" && this.#isTimingValid && this.#answerStartTime) {
        entry.answerMs = performance.now() - this.#answerStartTime;
      }
      this.#resetMessage();
      this.#listener.onEntry(entry);
    } else {
      this.#listener.onEntry(this.#listener.createNotice(event));
    }
  }

  #applyBlockEvent(event) {
    this.#accumulator.push(event);
    if (event.type.endsWith("_start")) {
      this.#transcript.setStatus("Streaming");
      if (event.type !== "thinking_start") this.#answerStartTime ??= performance.now();
    }
    this.#transcript.update(event);
    if (event.block?.type === "file") this.#listener.onFile();
  }

  #resetMessage() {
    this.#accumulator.reset();
    this.#answerStartTime = undefined;
  }
}
