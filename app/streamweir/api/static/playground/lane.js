// The column of one model: its conversation, its outbox and its active stream.

import { announceToScreenReader, createElement, generateId } from "./dom.js";
import { createErrorEntry, createErrorMessage, createLostStreamEntry } from "./errors.js";
import { getChatMessages, rewindFailedTurn } from "./history.js";
import { createModelPicker } from "./models.js";
import { MODES } from "./modes.js";
import { createNoticeEntry, createUnsentResultsEntry } from "./notices.js";
import { isSameContent, renderOutboxItem } from "./outbox.js";
import { StreamReader } from "./stream-reader.js";
import { createToolResultsForm, getPendingToolCalls } from "./tool-results.js";
import { Transcript } from "./transcript.js";

export class Lane {
  // The state that is stored for a reload:
  //   model, entries, outbox, sessionId, sessionSettings
  //   toolDrafts    By call id, the result that the user has typed.
  //   error         Why the last request was refused.
  //   streamIndex   The number of entries that preceded the last stream's events.
  //   live          During a stream, its `id`, `mode` and `partialMessage`.
  chat;
  #page;
  #transcript = new Transcript();
  // Set from the start of a request until its stream ends.
  #reader;
  // The entries below this index were added before a reload, and the replay adds them again.
  #replayedEntryCount = 0;
  // By outbox item, the function to call once the gateway has accepted or refused it.
  #resultCallbacks = new WeakMap();

  /**
   * `page` provides `client`, `log`, `getSettings()`, `onChange()`, `onUnauthorized()`,
   * `saveState()`, `restoreFocus()` and `appendToDraft(content)`.
   */
  constructor(page, chat, button) {
    this.#page = page;
    this.chat = { outbox: [], toolDrafts: {}, streamIndex: chat.live?.before, ...chat };
    const modelPicker = createModelPicker(this.chat, page.onChange);
    const header = createElement("header.column", {}, modelPicker, button);
    this.node = createElement("section.lane", {}, header, this.#transcript.node);
    this.#transcript.reset(chat.entries);
    if (chat.live?.partialMessage) this.#transcript.add(chat.live.partialMessage);
    this.#renderPendingState();
  }

  get isBusy() {
    return this.#reader !== undefined;
  }

  get isEmpty() {
    return !(this.isBusy || this.chat.entries.length || this.chat.outbox.length);
  }

  /** Returns `chat`, with the message that is streaming. */
  getState() {
    if (this.#reader?.hasStarted) this.chat.live.partialMessage = this.#reader.partialMessage;
    // `entries` is last, because it has the lowest priority for synchronous storage.
    const { entries, ...otherFields } = this.chat;
    return { ...otherFields, entries };
  }

  /** Continues the stream or the request that was active when the page was unloaded. */
  resume() {
    for (const item of this.chat.outbox) {
      if (item.state === "sending") item.state = "waiting";
      if (item.state === "steering") item.state = "unsent";
    }
    if (this.chat.live) this.#replayStream(this.chat.live);
    else this.#advanceOutbox();
  }

  /** Sends a message. Resolves with its outbox item, whose `state` is `unsent` if it was refused. */
  submitMessage(content) {
    // The turns that only this lane missed go first, so that the conversations stay comparable.
    for (const item of this.chat.outbox) {
      if (item.state === "unsent" && item.isCompared) item.state = "waiting";
    }
    return this.#submitInput({ content });
  }

  removeOutboxItem(item) {
    this.#deleteItem(item);
    this.refresh();
  }

  stop() {
    this.#failWaitingItems();
    this.#reader?.cancel();
  }

  dropConnection() {
    this.#reader?.dropConnection();
  }

  refresh() {
    this.#renderPendingState();
    this.#page.onChange();
  }

  #submitInput(input, previousEntries) {
    const item = { input, state: "waiting", previousEntries };
    this.chat.outbox.push(item);
    const result = new Promise((resolve) => this.#resultCallbacks.set(item, resolve));
    this.#advanceOutbox();
    return result;
  }

  /** Starts the request of the first waiting item, if the lane can take one. */
  #advanceOutbox() {
    const { outbox, live } = this.chat;
    const item = outbox.find(({ state }) => state === "waiting");
    const canSteer = live?.mode === "session" && !outbox.some(({ state }) => state === "steering");
    if (item && !this.isBusy) this.#sendItem(item);
    else if (item && canSteer) this.#steerRun(item);
    this.refresh();
  }

  async #sendItem(item) {
    const { mode, ...requestFields } = this.#page.getSettings() ?? {};
    if (!mode) return this.#failWaitingItems();
    const { chat } = this;
    const hadSession = mode === "session" && chat.sessionId;
    const { start, createLocalEntries } = MODES[mode];
    const idempotencyKey = (item.idempotencyKey ??= generateId());
    Object.assign(item, { state: "sending", isSteer: false });
    chat.error = undefined;
    const settings = { model: chat.model, ...requestFields };
    const createStream = (options) =>
      start(this.#page.client, chat, settings, item.input, { ...options, idempotencyKey });
    const error = await this.#readStream(mode, createStream, () => {
      if (item.input.content) this.#addEntry(createUnsentResultsEntry(chat.toolDrafts));
      for (const entry of createLocalEntries(chat, item.input)) this.#addEntry(entry);
      this.#completeItem(item);
      chat.toolDrafts = {};
      // The session lacks this turn, so the next run needs a new one, created from `entries`.
      if (mode === "stream") delete chat.sessionId;
    });
    if (error) {
      // The session may be deleted, or may have received the input. A new one matches `entries`.
      if (!error.status || [404, 409].includes(error.status)) delete chat.sessionId;
      item.state = "waiting";
      if (!(hadSession && error.status === 404)) this.#reportRefusal(error);
    }
    this.#advanceOutbox();
  }

  async #steerRun(item) {
    const { chat } = this;
    const { id } = chat.live;
    Object.assign(item, { state: "steering", isSteer: true });
    try {
      item.runId = await this.#page.client.session(chat.sessionId).steer(item.input);
    } catch (error) {
      if (item.state === "steering") {
        item.state = "waiting";
        this.#reportRefusal(error);
      }
    }
    // The run's events can overtake the response, and complete the item first.
    if (item.state === "steering") {
      item.state = "queued";
      // If the run had already ended, the message started a new one.
      if (!this.isBusy && item.runId !== id) this.#attachToQueuedRun();
      else if (!this.isBusy) this.#failItem(item);
      this.#resultCallbacks.get(item)?.(item);
    }
    this.#advanceOutbox();
  }

  #attachToQueuedRun() {
    const item = this.chat.outbox.find(({ state }) => state === "queued");
    if (!item) return;
    this.chat.streamIndex = this.chat.entries.length;
    this.#replayStream((this.chat.live = { id: item.runId, mode: "session" }));
  }

  async #replayStream({ id, mode }) {
    const { chat } = this;
    const createStream = async (options) => MODES[mode].attach(this.#page.client, id, options);
    await this.#readStream(mode, createStream, () => {
      this.#replayedEntryCount = chat.entries.length;
      this.#setEntries(chat.entries.slice(0, chat.streamIndex));
    });
    this.#advanceOutbox();
  }

  /** Renders a stream until it ends or is lost. Returns the error if a new stream never started. */
  async #readStream(mode, createStream, onStart) {
    const { chat } = this;
    const { log, saveState } = this.#page;
    this.#replayedEntryCount = 0;
    this.#reader = new StreamReader(mode, this.#transcript, {
      onStart: (id) => {
        chat.live = { id, mode };
        onStart();
        chat.streamIndex = chat.entries.length;
        this.#advanceOutbox();
      },
      onEvent: (id, event) => log.addEvent(this, id, event),
      onNotice: (text) => log.addNotice(this, text),
      onEntry: (entry) => this.#addEntry(entry),
      onFile: saveState,
      createNotice: (event) => createNoticeEntry(event, chat),
    });
    const readPromise = this.#reader.read(createStream, Boolean(chat.live));
    this.refresh();
    this.#transcript.scrollToEnd();
    const error = await readPromise.catch((reason) => reason);
    const { live } = this.getState();
    if (error && live) await this.#recoverLostStream(live, error);
    this.#reader = chat.live = undefined;
    this.#transcript.setStatus("");
    if (!live) return error;
    const lastEntry = chat.entries.at(-1);
    announceToScreenReader(lastEntry?.role === "error" ? lastEntry.text : "The answer has ended.");
    for (const item of this.#listQueuedItems(live.id)) this.#failItem(item);
    this.#attachToQueuedRun();
  }

  /** Ends a stream that cannot be read to its end, keeping what had arrived. */
  async #recoverLostStream({ id, mode, partialMessage }, error) {
    const { chat } = this;
    const session = await MODES[mode].fetchSession(this.#page.client, chat).catch(() => {});
    const run = session?.lastRun?.id === id ? session.lastRun : undefined;
    const queuedItems = this.#listQueuedItems(id);
    chat.outbox = chat.outbox.filter((item) => !queuedItems.includes(item));
    this.#failWaitingItems();
    if (error.status === 401) this.#page.onUnauthorized();
    if (run && !["running", "failed"].includes(run.status)) {
      return this.#setEntries(session.messages);
    }
    // The session lacks the partial message. The next run creates one that matches the page.
    delete chat.sessionId;
    this.#setEntries([
      ...chat.entries,
      ...(partialMessage ? [{ ...partialMessage, stopReason: "error" }] : []),
      ...queuedItems.map(({ input }) => ({ role: "user", ...input })),
      run?.error ? createErrorEntry(run.error) : createLostStreamEntry(error),
    ]);
  }

  #listQueuedItems(runId) {
    return this.chat.outbox.filter((item) => item.state === "queued" && item.runId === runId);
  }

  #deleteItem(item) {
    this.chat.outbox = this.chat.outbox.filter((other) => other !== item);
  }

  #completeItem(item) {
    this.#deleteItem(item);
    item.state = "sent";
    this.#resultCallbacks.get(item)?.(item);
  }

  #failItem(item) {
    if (item.previousEntries) this.#setEntries(item.previousEntries);
    // The input is still in the restored entries, or in the tool results form.
    if (item.previousEntries || item.input.results) this.#deleteItem(item);
    Object.assign(item, { state: "unsent", idempotencyKey: undefined });
    this.#resultCallbacks.get(item)?.(item);
  }

  #failWaitingItems() {
    for (const item of this.chat.outbox) if (item.state === "waiting") this.#failItem(item);
  }

  #reportRefusal(error) {
    this.chat.error = createErrorEntry(error);
    announceToScreenReader(this.chat.error.text);
    this.#failWaitingItems();
    if (error.status === 401) this.#page.onUnauthorized();
  }

  #retryFailedTurn() {
    const { chat } = this;
    if (!this.#page.getSettings()) return;
    const { entries, input } = rewindFailedTurn(chat.entries, chat.streamIndex);
    // A session's history cannot be rewound, so the run uses a new session.
    delete chat.sessionId;
    const previousEntries = chat.entries;
    this.#setEntries(entries);
    this.#submitInput(input, previousEntries);
  }

  #setEntries(entries) {
    this.#transcript.reset((this.chat.entries = entries));
  }

  #addEntry(entry) {
    if (!entry) return;
    const isNew = this.chat.entries.push(entry) > this.#replayedEntryCount;
    this.#transcript.add(entry);
    if (entry.role !== "user" || !isNew) return;
    const item = this.chat.outbox.find(
      ({ isSteer, input }) => isSteer && isSameContent(input.content, entry.content),
    );
    if (!item) return;
    this.#completeItem(item);
    this.refresh();
  }

  /** Renders what follows the entries: Retry, the tool results form, the outbox and its error. */
  #renderPendingState() {
    const { chat } = this;
    // Each action removes its own button.
    const createHandler = (action) => (argument) => {
      action(argument);
      this.#page.restoreFocus();
    };
    const itemActions = {
      Retry: createHandler((item) => {
        item.state = "waiting";
        this.#advanceOutbox();
      }),
      Edit: createHandler((item) => {
        this.#page.appendToDraft(item.input.content);
        this.removeOutboxItem(item);
      }),
      Discard: createHandler((item) => {
        chat.error = undefined;
        this.removeOutboxItem(item);
      }),
    };
    const isIdle = !(this.isBusy || chat.live);
    const calls = isIdle ? getPendingToolCalls(getChatMessages(chat)) : [];
    const canRetry = isIdle && chat.entries.at(-1)?.role === "error" && chat.streamIndex >= 0;
    const renderItems = (isSending) =>
      chat.outbox
        .filter(({ input, state }) => input.content && (state === "sending") === isSending)
        .map((item) => renderOutboxItem(item, itemActions));
    this.#transcript.setPendingNodes(renderItems(true), [
      canRetry &&
        createElement(
          "button.retry",
          { onclick: createHandler(() => this.#retryFailedTurn()) },
          "Retry",
        ),
      calls.length > 0 &&
        createToolResultsForm(calls, chat.toolDrafts, {
          onInput: this.#page.saveState,
          onSubmit: createHandler((results) => this.#submitInput({ results })),
        }),
      ...renderItems(false),
      chat.error && createErrorMessage(chat.error),
    ]);
  }
}
