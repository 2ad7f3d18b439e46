// Single-pass renderer for the inline Markdown of one line.

import { createElement } from "./dom.js";

// No alternative scans past the next position at which it could start, so matching is linear.
const TOKEN_PATTERN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<backticks>`+)/,
    /(?<delimiterRun>\*+|_+|~+)/,
    /(?<imageMarker>!?)\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))*)(?: "[^"]*")?\)/,
    /(?<bareUrl>\bhttps?:\/\/[^\s<>`*"]+)/,
  ]
    .map((part) => part.source)
    .join("|"),
  "g",
);
const EMPHASIS_TAGS = { "*": "em", _: "em", "**": "strong", __: "strong", "~~": "s" };
const SAFE_URL_PATTERN = /^(?:https?:\/\/|mailto:)/i;
const WORD_CHARACTER_PATTERN = /[\p{L}\p{N}]/u;
const MAX_EMPHASIS_DEPTH = 8;

/**
 * Renders `text` to a fragment. If `isPartial`, unclosed emphasis is rendered as if it were closed,
 * so that its markers do not flicker during streaming.
 */
export function renderInline(text, { isPartial = false, inLink = false } = {}) {
  const emphasisStack = new EmphasisStack();
  const tokenPattern = new RegExp(TOKEN_PATTERN);
  const unclosedBackticks = new Set();
  let offset = 0;
  for (let match; (match = tokenPattern.exec(text)); tokenPattern.lastIndex = offset) {
    const { escaped, backticks, delimiterRun, bareUrl, imageMarker, label, target } = match.groups;
    emphasisStack.add(text.slice(offset, match.index));
    offset = tokenPattern.lastIndex;
    if (escaped) {
      emphasisStack.add(escaped);
    } else if (backticks) {
      const endIndex = unclosedBackticks.has(backticks)
        ? -1
        : findClosingBackticks(text, offset, backticks);
      if (endIndex < 0) unclosedBackticks.add(backticks);
      emphasisStack.add(
        endIndex < 0 ? backticks : createElement("code", {}, text.slice(offset, endIndex)),
      );
      if (endIndex >= 0) offset = endIndex + backticks.length;
    } else if (delimiterRun) {
      emphasisStack.addDelimiterRun(
        delimiterRun,
        text[match.index - 1] ?? " ",
        text[offset] ?? " ",
      );
    } else if (bareUrl) {
      const url = stripTrailingPunctuation(bareUrl);
      emphasisStack.add(inLink ? url : createLink(url, url));
      offset = match.index + url.length;
    } else if (SAFE_URL_PATTERN.test(target)) {
      // Render an image as a link: loading it would send any data that the model put in its URL.
      const linkText = imageMarker ? `Image: ${label || target}` : label || target;
      emphasisStack.add(createLink(target, renderInline(linkText, { inLink: true })));
    } else {
      emphasisStack.add(match[0]);
    }
  }
  emphasisStack.add(text.slice(offset));
  return emphasisStack.finish(isPartial);
}

function findClosingBackticks(text, startIndex, backticks) {
  const backticksPattern = /`+/g;
  backticksPattern.lastIndex = startIndex;
  for (let match; (match = backticksPattern.exec(text));) {
    if (match[0] === backticks) return match.index;
  }
  return -1;
}

function stripTrailingPunctuation(url) {
  const punctuation = url.includes("(") ? ".,;:!?'_~" : ".,;:!?'_~)]";
  let endIndex = url.length;
  while (punctuation.includes(url[endIndex - 1])) endIndex--;
  return url.slice(0, endIndex);
}

export function createLink(href, label) {
  return createElement(
    "a",
    { href, title: href, target: "_blank", rel: "noopener noreferrer" },
    label,
  );
}

/** The stack of open emphasis spans in a line, outermost first. */
class EmphasisStack {
  #openSpans = [{ marker: "", parts: [] }];

  add(part) {
    const { parts } = this.#openSpans.at(-1);
    if (typeof part === "string" && typeof parts.at(-1) === "string") {
      parts.push(parts.pop() + part);
    } else parts.push(part);
  }

  addDelimiterRun(delimiterRun, previousCharacter, nextCharacter) {
    // An underscore inside a word, as in snake_case, is not a delimiter.
    const isWordBoundary = (adjacentCharacter) =>
      delimiterRun[0] !== "_" || !WORD_CHARACTER_PATTERN.test(adjacentCharacter);
    let remaining = delimiterRun;
    while (remaining && previousCharacter.trim() && isWordBoundary(nextCharacter)) {
      const matchesMarker = ({ marker }) =>
        marker && (remaining.length > 2 ? remaining.startsWith(marker) : remaining === marker);
      const depth = this.#openSpans.findLastIndex(matchesMarker);
      if (depth < 0) break;
      while (this.#openSpans.length > depth + 1) this.#closeSpan(false);
      remaining = remaining.slice(this.#closeSpan(true).length);
    }
    const markers = remaining.length === 3 ? [remaining[0], remaining.slice(1)] : [remaining];
    const canOpen =
      nextCharacter.trim() &&
      isWordBoundary(previousCharacter) &&
      this.#openSpans.length < MAX_EMPHASIS_DEPTH;
    if (!canOpen || !markers.every((marker) => EMPHASIS_TAGS[marker])) return this.add(remaining);
    for (const marker of markers) this.#openSpans.push({ marker, parts: [] });
  }

  finish(shouldCloseAll) {
    while (this.#openSpans.length > 1) this.#closeSpan(shouldCloseAll);
    const fragment = new DocumentFragment();
    fragment.append(...this.#openSpans[0].parts);
    return fragment;
  }

  #closeSpan(isMatched) {
    const { marker, parts } = this.#openSpans.pop();
    const closedParts = isMatched
      ? [createElement(EMPHASIS_TAGS[marker], {}, ...parts)]
      : [marker, ...parts];
    for (const part of closedParts) this.add(part);
    return marker;
  }
}
