// View of one conversation. Its entries are messages and notices.

import { AssistantMessageView, getMessageText } from "./assistant-message.js";
import { createElement, enableAutoScroll } from "./dom.js";
import { createErrorMessage, renderCodeSpans } from "./errors.js";
import { createFileCard } from "./files.js";
import { isReminder } from "./history.js";
import { summarizeArguments } from "./tool-results.js";

const REMINDER_TAG_PATTERN = /^<\/?system-reminder>$\n?/gm;

const ENTRY_RENDERERS = {
  user: (message) => {
    if (!isReminder(message)) return createUserMessage(message);
    const reminder = getMessageText(message).replace(REMINDER_TAG_PATTERN, "").trim();
    return createCard("Reminder for the model", "", reminder);
  },
  toolResult: (message, calls) => {
    const call = calls.length > 1 && calls.find(({ id }) => id === message.toolCallId);
    const label = message.isError ? "Tool error " : "Tool result ";
    const detail = call?.arguments && summarizeArguments(call);
    return createCard(label, message.toolName, getMessageText(message), detail);
  },
  unsentResults: ({ text }) => createCard("Tool result, not sent", "", text),
  notice: ({ text }) => createElement("p.notice", {}, ...renderCodeSpans(text)),
  error: createErrorMessage,
};

function createCard(label, name, text, detail) {
  const caption = createElement(
    "figcaption",
    {},
    createElement("span", {}, label, createElement("b", {}, name)),
    detail && createElement("code", {}, detail),
  );
  return createElement(
    "figure.tool-card",
    {},
    caption,
    createElement("pre", { tabIndex: 0 }, text),
  );
}

/** A long message is collapsed, so that the response stays visible. */
export function createUserMessage(message) {
  const text = getMessageText(message);
  const blocks = Array.isArray(message.content) ? message.content : [];
  const files = blocks.filter((block) => block.mimeType).map(createFileCard);
  const paragraph = createElement("p", { dir: "auto" }, text);
  const isLong = text.length > 400 || text.split("\n").length > 6;
  if (!isLong) return createElement("div.user-message", {}, ...files, paragraph);
  const toggleButton = createElement("button.text-button.small");
  toggleButton.onclick = () => {
    toggleButton.textContent = paragraph.classList.toggle("collapsed") ? "Show all" : "Show less";
  };
  toggleButton.onclick();
  return createElement("div.user-message", {}, ...files, paragraph, toggleButton);
}

export class Transcript {
  #entries = createElement("div.entries");
  #status = createElement("p.status");
  #sendingMessages = createElement("div.entries");
  #controls = createElement("div.controls");
  #content = createElement(
    "div.column",
    {},
    this.#entries,
    this.#sendingMessages,
    this.#status,
    this.#controls,
  );
  node = createElement(
    "div.transcript",
    { tabIndex: 0, role: "group", ariaLabel: "Conversation" },
    this.#content,
  );
  scrollToEnd = enableAutoScroll(this.node, this.#content);
  #activeMessage;
  // The tool calls of the last assistant message.
  #calls = [];

  reset(entries) {
    this.#entries.replaceChildren();
    this.releaseActiveMessage();
    for (const entry of entries) this.add(entry);
  }

  add(entry) {
    if (entry.role === "assistant") {
      this.#ensureActiveMessage().end(entry);
      this.#calls = entry.content.filter(({ type }) => type === "toolCall");
      this.releaseActiveMessage();
    } else if (entry.role in ENTRY_RENDERERS) {
      this.#entries.append(ENTRY_RENDERERS[entry.role](entry, this.#calls));
    }
  }

  update(blockEvent) {
    this.#ensureActiveMessage().update(blockEvent);
  }

  /** Stops updating the streaming assistant message. Returns its node, if there is one. */
  releaseActiveMessage() {
    const node = this.#activeMessage?.node;
    this.#activeMessage = undefined;
    return node;
  }

  setStatus(text, isWarning = false) {
    this.#status.textContent = text;
    this.#status.classList.toggle("warning", isWarning);
  }

  /** Sets the nodes that precede the status line, and those that follow it. */
  setPendingNodes(sendingMessages, controls) {
    this.#sendingMessages.replaceChildren(...sendingMessages);
    this.#controls.replaceChildren(...controls.filter(Boolean));
  }

  #ensureActiveMessage() {
    if (!this.#activeMessage) {
      this.#entries.append((this.#activeMessage = new AssistantMessageView()).node);
    }
    return this.#activeMessage;
  }
}
