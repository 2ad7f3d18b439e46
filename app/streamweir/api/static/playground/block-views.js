// Views of the content blocks in an assistant message.

import { createElement } from "./dom.js";
import { Markdown } from "./markdown.js";
import { ATOMIC_BLOCK_TYPES, AtomicBlockView } from "./provider-views.js";
import { scheduleRendering } from "./render-queue.js";

const MAX_CHUNK_LENGTH = 3000;

class TextView {
  node = createElement("div.markdown");
  #markdown = new Markdown(this.node);
  #pendingText = "";
  #hasEnded = false;

  append(text) {
    this.#pendingText += text;
    scheduleRendering(this.#renderChunk);
  }

  end() {
    this.#hasEnded = true;
    scheduleRendering(this.#renderChunk);
  }

  #renderChunk = () => {
    this.#markdown.append(this.#pendingText.slice(0, MAX_CHUNK_LENGTH));
    this.#pendingText = this.#pendingText.slice(MAX_CHUNK_LENGTH);
    if (this.#pendingText) scheduleRendering(this.#renderChunk);
    else if (this.#hasEnded) this.#markdown.end();
  };
}

/** Adjacent text blocks share one view, because citations split a sentence into several blocks. */
export class TextRunView {
  #textView = new TextView();
  node = this.#textView.node;
  // Whether the last block has ended, so that the next one can be appended.
  hasBlockEnded = false;
  #lastText = "";

  append(text) {
    const separator = this.hasBlockEnded ? getBlockSeparator(this.#lastText, text) : "";
    this.#textView.append(separator + text);
    this.#lastText = text;
    this.hasBlockEnded = false;
  }

  end() {
    this.hasBlockEnded = true;
  }

  /** Call this once no further text block can follow. */
  close() {
    this.#textView.end();
  }
}

/** Returns a paragraph break between two blocks that would otherwise join sentences directly. */
export function getBlockSeparator(previousText, nextText) {
  return /[.!?:]/.test(previousText.at(-1)) && /^[\p{Lu}#]/u.test(nextText) ? "\n\n" : "";
}

class ThinkingView {
  #textView = new TextView();
  #summary = createElement("summary", {}, "Thinking…");
  node = createElement("details.thinking", { open: true }, this.#summary, this.#textView.node);

  append(text) {
    this.#textView.append(text);
  }

  end({ thinking }) {
    this.#textView.end();
    this.#summary.textContent = thinking ? "Thinking" : "Thinking, which the provider withholds";
    this.node.open = false;
  }
}

class ToolCallView {
  #status = createElement("span.note", {}, "writing…");
  #arguments = createElement("pre", { tabIndex: 0 });
  #textNode;

  constructor({ name }) {
    const caption = createElement(
      "figcaption",
      {},
      createElement("span", {}, "Tool call ", createElement("b", {}, name)),
    );
    caption.append(this.#status);
    this.node = createElement("figure.tool-card", {}, caption, this.#arguments);
  }

  append(text) {
    // Each change makes the browser lay out the whole text node, so long text is split across
    // nodes.
    if (!(this.#textNode?.length < MAX_CHUNK_LENGTH)) {
      this.#arguments.append(createElement("span", {}, (this.#textNode = new Text())));
    }
    this.#textNode.appendData(text);
  }

  end(call) {
    this.#status.textContent = call.arguments ? "" : "cut short";
    if (call.arguments) this.#arguments.textContent = JSON.stringify(call.arguments, null, 2);
  }
}

/**
 * One row per block kind. `contentField` names the field of a complete block that holds its text.
 * A kind without deltas has no `eventPrefix`: its `block_start` event names its `blockType`.
 */
export const BLOCK_KINDS = [
  { blockType: "text", eventPrefix: "text", contentField: "text", View: TextRunView },
  { blockType: "thinking", eventPrefix: "thinking", contentField: "thinking", View: ThinkingView },
  {
    blockType: "toolCall",
    eventPrefix: "toolcall",
    contentField: "rawArguments",
    View: ToolCallView,
  },
  ...ATOMIC_BLOCK_TYPES.map((blockType) => ({ blockType, View: AtomicBlockView })),
];
