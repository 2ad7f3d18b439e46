// Error messages: the text, with its `code spans`, and the status and code that identify the error.

import { createElement } from "./dom.js";

const UNREACHABLE_MESSAGE = "The gateway cannot be reached. Check that it is running.";

/** Converts an exception or the wire's `error` to a transcript entry, which can be stored. */
export function createErrorEntry(error) {
  // `fetch` rejects with a TypeError whose message depends on the browser.
  const isUnreachable = error instanceof TypeError || error.cause instanceof TypeError;
  const { message, code, status, provider, requestId, retryAfterMs } = error;
  const text = isUnreachable ? UNREACHABLE_MESSAGE : message;
  return { role: "error", text, code, status, provider, requestId, retryAfterMs };
}

/** Explains why a stream that had started can no longer be read. */
export function createLostStreamEntry(error) {
  if (error.status === 404) {
    const text =
      "The gateway no longer has this answer. It restarted, or the answer expired, before the " +
      "end arrived.";
    return { role: "error", text };
  }
  const entry = createErrorEntry(error);
  return { ...entry, text: `The connection was lost before the answer ended. ${entry.text}` };
}

/** Returns `text` as strings and `code` elements. No other Markdown is interpreted. */
export function renderCodeSpans(text) {
  return text
    .split(/`([^`\n]+)`/)
    .map((part, index) => (index % 2 ? createElement("code", {}, part) : part));
}

/** Returns the children of an `.error-message` element. */
export function renderError({ text = "", code, status, provider, requestId, retryAfterMs }) {
  const parts = renderCodeSpans(text);
  const details = [
    status && `HTTP ${status}${provider ? ` from ${provider}` : ""}`,
    code,
    retryAfterMs && `retry after ${Math.ceil(retryAfterMs / 1000)} s`,
    requestId && `request ${requestId}`,
  ].filter(Boolean);
  return details.length ? [...parts, createElement("small", {}, details.join(" · "))] : parts;
}

export const createErrorMessage = (entry) =>
  createElement("p.error-message", {}, ...renderError(entry));
