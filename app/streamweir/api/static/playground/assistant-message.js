// View of one assistant message, streaming or complete.

import { BLOCK_KINDS, TextRunView, getBlockSeparator } from "./block-views.js";
import { createCopyButton, createElement } from "./dom.js";
import { createErrorMessage, renderCodeSpans } from "./errors.js";
import { renderMarkedText, splitAtMarkers } from "./marked-text.js";
import { getToolLabel } from "./provider-views.js";
import { SourceList, getSourceKey } from "./sources.js";

const STOP_REASON_NOTES = { aborted: "Stopped.", length: "Cut off at the token limit." };
const integerFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const currencyFormat = new Intl.NumberFormat("en", {
  style: "currency",
  currency: "USD",
  maximumSignificantDigits: 3,
});

export class AssistantMessageView {
  node = createElement("article.assistant-message", { ariaLabel: "Answer" });
  #blockViews = [];

  update(event) {
    const [eventPrefix, phase] = event.type.split("_");
    const view = this.#blockViews[event.contentIndex];
    if (phase === "start") {
      const kind = BLOCK_KINDS.find(
        (row) => row.eventPrefix === eventPrefix || row.blockType === event.blockType,
      );
      if (kind) this.#addBlockView(event.contentIndex, kind, event);
    } else if (phase === "delta") view?.append(event.delta);
    else if (phase === "end") view?.end(event.block);
  }

  /**
   * Finalizes the view. Blocks that were not streamed, as after a reload, render from `message`.
   */
  end(message) {
    for (const [index, block] of message.content.entries()) {
      const kind = BLOCK_KINDS.find(({ blockType }) => blockType === block.type);
      if (!kind || this.#blockViews[index]) continue;
      const view = this.#addBlockView(index, kind, block);
      view.append(block[kind.contentField] ?? "");
      view.end(block);
    }
    for (const view of this.#blockViews) view?.close?.();
    this.#addMarkers(message);
    if (message.stopReason === "error" && message.errorMessage) {
      this.node.append(createErrorMessage({ text: message.errorMessage }));
    }
    const notes = [STOP_REASON_NOTES[message.stopReason], ...(message.warnings ?? [])].filter(
      Boolean,
    );
    this.node.append(
      ...notes.map((note) => createElement("p.note", {}, ...renderCodeSpans(note))),
      createFooter(message),
    );
  }

  #addBlockView(index, kind, startEventOrBlock) {
    const previousView = this.#blockViews[index - 1];
    if (previousView?.hasBlockEnded) {
      if (kind.View === TextRunView) return (this.#blockViews[index] = previousView);
      previousView.close();
    }
    const view = new kind.View(startEventOrBlock);
    this.#blockViews[index] = view;
    this.node.append(view.node);
    return view;
  }

  /** Renders each text that has citations or joins again, since they can follow the text. */
  #addMarkers({ content, citations = [], joins = [] }) {
    const sources = new SourceList(citations);
    const markersByIndex = content.map(() => []);
    const markedCitations = new Set();
    for (const citation of citations) {
      const { contentIndex, end } = citation;
      const key = JSON.stringify([contentIndex, end, getSourceKey(citation)]);
      if (markedCitations.has(key)) continue;
      markedCitations.add(key);
      markersByIndex[contentIndex]?.push({ offset: end, node: sources.createMarker(citation) });
    }
    for (const join of joins) {
      const node = createJoinMarker(join);
      const view = this.#blockViews[join.contentIndex];
      if (view instanceof TextRunView) {
        markersByIndex[join.contentIndex].push({ offset: join.offset, node });
      } else if (view) view.node.before(createElement("p", {}, node));
      else this.node.append(createElement("p", {}, node));
    }
    for (const [view, indexes] of Map.groupBy(content.keys(), (index) => this.#blockViews[index])) {
      if (!indexes.some((index) => markersByIndex[index].length)) continue;
      const parts = indexes.flatMap((index, rank) => [
        rank ? getBlockSeparator(content[index - 1].text, content[index].text) : "",
        ...splitAtMarkers(content[index].text, markersByIndex[index]),
      ]);
      view.node.replaceWith((view.node = renderMarkedText(parts)));
    }
    if (citations.length) this.node.append(sources.node);
  }
}

function createJoinMarker({ provider, model }) {
  const title = `The response failed here, and ${provider}/${model} continued it.`;
  return createElement("span.join", { title, role: "note", ariaLabel: title });
}

export function getMessageText({ role, content }) {
  if (typeof content === "string") return content;
  const parts = content.map((block, index) => {
    if (block.type !== "text") return "";
    const previousText = content[index - 1]?.text;
    const isSameRun = role === "assistant" && previousText !== undefined;
    return (isSameRun ? getBlockSeparator(previousText, block.text) : "\n\n") + block.text;
  });
  return parts.join("").replace(/^\n\n/, "");
}

function createFooter(message) {
  // A message whose stream was lost has no usage.
  const metrics = message.usage ? createMetrics(message) : [];
  const button = getMessageText(message) && createCopyButton("Copy", () => getMessageText(message));
  return createElement("footer", {}, createElement("div", {}, ...metrics), button);
}

/**
 * Returns the tokens per second, or undefined if it cannot be measured. Reasoning is often hidden
 * or summarized, so both its tokens and its time are excluded.
 */
function computeTokenRate({ content, usage, timing, answerMs }) {
  const startsWithThinking = usage.reasoning && content[0]?.type === "thinking";
  const durationMs = startsWithThinking ? answerMs : timing.totalMs - timing.firstContentMs;
  const tokenCount = usage.output - (usage.reasoning ?? 0);
  // The rate of a response that arrived almost at once would be meaningless.
  return durationMs >= 50 && tokenCount > 0 ? (tokenCount * 1000) / durationMs : undefined;
}

function createMetrics(message) {
  const { provider, model, usage, timing = {} } = message;
  const { firstContentMs, attempts } = timing;
  const formatTokenCount = (value) => (usage.estimated ? "≈" : "") + integerFormat.format(value);
  const createMetric = (value, unit) =>
    createElement("span", {}, createElement("b", {}, value), ` ${unit}`);
  const tokenRate = computeTokenRate({ ...message, timing });
  return [
    provider && createElement("span", {}, `${provider}/${model}`),
    firstContentMs >= 0 &&
      createMetric(`${integerFormat.format(firstContentMs)} ms`, "to first token"),
    tokenRate && createMetric(formatTokenCount(tokenRate), "tokens/s"),
    createElement(
      "span",
      {},
      createMetric(formatTokenCount(usage.totalTokens - usage.output), "in, "),
      createMetric(formatTokenCount(usage.output), "out"),
      usage.reasoning && ` (${formatTokenCount(usage.reasoning)} reasoning)`,
    ),
    ...Object.entries(usage.providerToolCalls ?? {}).map(([name, count]) =>
      createMetric(`${count} ×`, getToolLabel(name)),
    ),
    "cost" in usage
      ? createMetric(currencyFormat.format(usage.cost), "")
      : createElement("span", {}, "price unknown"),
    attempts > 1 && createMetric(String(attempts), "attempts"),
  ];
}
