// Accumulates events into immutable snapshots.

const { freeze } = Object;

const FINISH_REASONS = { toolUse: "tool-calls", content_filter: "content-filter" };

// One row per block kind that has deltas. `start`, `append` and `end` take the accumulated block,
// if any, and an event or chunk, and return the updated block.
const BLOCK_KINDS = [
  {
    eventPrefix: "text",
    chunkType: "text",
    start: (block) => appendText("text", block, ""),
    append: (block, item) => appendText("text", block, item.delta ?? item.text),
    end: (_, event) => ({ type: "text", text: event.block.text }),
    toMessageBlock: (block) => block,
  },
  {
    eventPrefix: "thinking",
    chunkType: "reasoning",
    start: (block) => appendText("reasoning", block, ""),
    append: (block, item) => appendText("reasoning", block, item.delta ?? item.text),
    end: (_, event) => ({ type: "reasoning", text: event.block.thinking }),
    toMessageBlock: ({ text }) => ({ type: "thinking", thinking: text }),
  },
  {
    eventPrefix: "toolcall",
    chunkType: "tool-call",
    start: updateToolCall,
    append: updateToolCall,
    end: (block, event) => finalizeToolCall(event.block, block?.arguments),
    toMessageBlock: toMessageCall,
  },
];

// Keyed by event or chunk type.
const BLOCK_REDUCERS = new Map([
  ...BLOCK_KINDS.flatMap(({ eventPrefix, chunkType, start, append, end }) => [
    [`${eventPrefix}_start`, start],
    [`${eventPrefix}_delta`, append],
    [`${eventPrefix}_end`, end],
    [`${chunkType}-delta`, append],
  ]),
  ["block-start", (block, chunk) => findBlockKind(chunk.blockType)?.start(block, {})],
  ["block-end", (_, chunk) => ({ ...chunk.block })],
]);

export class Accumulator {
  // In the order of their indexes.
  #blocks = [];
  // By content index, the position in `#blocks`.
  #positions = new Map();
  #maxIndex = -1;
  // Only end events carry signatures, and the block kinds that have no chunk type.
  #finalBlocks = new Map();
  #citations = [];
  #metadata = {};

  push(item) {
    const index = item.contentIndex ?? item.index;
    if (item.block && item.type !== "block-end") this.#finalBlocks.set(index, item.block);
    const block = BLOCK_REDUCERS.get(item.type)?.(this.#getBlock(index), item);
    if (block) this.#setBlock(index, freeze(block));
    else this.#updateMetadata(item);
  }

  #getBlock(index) {
    return this.#blocks[this.#positions.get(index)];
  }

  #setBlock(index, block) {
    if (this.#positions.has(index)) {
      this.#blocks[this.#positions.get(index)] = block;
      return;
    }
    this.#positions.set(index, this.#blocks.push(block) - 1);
    if (index < this.#maxIndex) this.#sortBlocks();
    else this.#maxIndex = index;
  }

  #sortBlocks() {
    const indexes = [...this.#positions.keys()].sort((a, b) => a - b);
    this.#blocks = indexes.map((index) => this.#getBlock(index));
    this.#positions = new Map(indexes.map((index, position) => [index, position]));
  }

  #updateMetadata(item) {
    switch (item.type) {
      case "citation":
        this.#citations.push(item.citation);
        return;
      case "usage":
        this.#metadata.usage = freeze({ ...item.usage });
        return;
      case "finish":
        this.#metadata.finishReason = item.reason;
        return;
      case "done":
      case "error":
        this.#metadata.usage = freeze(toChunkUsage(item.message.usage));
        this.#metadata.finishReason =
          FINISH_REASONS[item.error?.code ?? item.reason] ?? item.reason;
    }
  }

  snapshot() {
    return freeze({ blocks: freeze(this.#blocks.slice()), ...this.#metadata });
  }

  text() {
    return this.#concatenateText("text");
  }

  reasoning() {
    return this.#concatenateText("reasoning");
  }

  toolCalls() {
    return this.#getBlocksOfType("tool-call");
  }

  content() {
    return this.#listContentIndexes().map(
      (index) => this.#finalBlocks.get(index) ?? toMessageBlock(this.#getBlock(index)),
    );
  }

  citations() {
    const positions = new Map(this.#listContentIndexes().map((index, rank) => [index, rank]));
    return this.#citations.map((citation) =>
      positions.has(citation.contentIndex)
        ? { ...citation, contentIndex: positions.get(citation.contentIndex) }
        : citation,
    );
  }

  message() {
    const citations = this.citations();
    return { role: "assistant", content: this.content(), ...(citations.length && { citations }) };
  }

  #listContentIndexes() {
    const indexes = new Set([...this.#positions.keys(), ...this.#finalBlocks.keys()]);
    return [...indexes].sort((a, b) => a - b);
  }

  reset() {
    this.#blocks = [];
    this.#positions.clear();
    this.#maxIndex = -1;
    this.#finalBlocks.clear();
    this.#citations = [];
    this.#metadata = {};
  }

  #getBlocksOfType(type) {
    return this.#blocks.filter((block) => block.type === type);
  }

  // `+` builds a rope in JavaScript engines, whereas `join` copies. One call per delta therefore
  // takes linear time in total.
  #concatenateText(type) {
    return this.#getBlocksOfType(type).reduce((text, block) => text + block.text, "");
  }
}

function findBlockKind(chunkType) {
  return BLOCK_KINDS.find((kind) => kind.chunkType === chunkType);
}

function toMessageBlock(block) {
  return findBlockKind(block.type)?.toMessageBlock(block) ?? block;
}

/** The call is truncated unless its `arguments` text is a complete JSON object. */
function toMessageCall({ id, name, arguments: text }) {
  const call = { type: "toolCall", id, name };
  try {
    const value = JSON.parse(text);
    if (text.trimStart().startsWith("{")) return { ...call, arguments: value };
  } catch {
    // The text is incomplete.
  }
  return { ...call, arguments: null, rawArguments: text };
}

function appendText(type, block, text) {
  return { type, text: (block?.text ?? "") + text };
}

function updateToolCall(block, item) {
  const call = block ?? { type: "tool-call", id: "", name: "", arguments: "" };
  return {
    ...call,
    id: item.id || call.id,
    name: item.name || call.name,
    arguments: call.arguments + (item.delta ?? item.argumentsDelta ?? ""),
  };
}

function finalizeToolCall(call, streamedArguments) {
  const { id, name } = call;
  return { type: "tool-call", id, name, arguments: serializeArguments(call, streamedArguments) };
}

/** Returns `streamedArguments` verbatim if it parses to `call.arguments`, else their JSON. */
function serializeArguments(call, streamedArguments) {
  if (!call.arguments) return call.rawArguments ?? "";
  const serializedArguments = JSON.stringify(call.arguments);
  try {
    return JSON.stringify(JSON.parse(streamedArguments)) === serializedArguments
      ? streamedArguments
      : serializedArguments;
  } catch {
    return serializedArguments;
  }
}

function toChunkUsage({ input, output, cacheRead, cacheWrite, reasoning, totalTokens }) {
  return {
    inputTokens: input + cacheRead + cacheWrite,
    outputTokens: output,
    ...(reasoning !== undefined && { reasoningTokens: reasoning }),
    cachedInputTokens: cacheRead,
    totalTokens,
  };
}

export class RunAccumulator {
  #messages = freeze([]);
  #partialMessage;

  push(event) {
    switch (event.type) {
      case "message_start":
        if (event.message.role === "assistant") this.#partialMessage = new Accumulator();
        return;
      case "message_update":
        return this.#partialMessage?.push(event.assistantMessageEvent);
      case "message_end":
        this.#messages = freeze([...this.#messages, createFrozenCopy(event.message)]);
        this.#partialMessage = undefined;
        return;
      case "message_discarded":
        this.#partialMessage = undefined;
    }
  }

  snapshot() {
    const partial = this.#partialMessage && { partial: this.#partialMessage.snapshot() };
    return freeze({ messages: this.#messages, ...partial });
  }

  message() {
    return (
      this.#partialMessage?.message() ?? this.#messages.findLast(({ role }) => role === "assistant")
    );
  }
}

const createFrozenCopy = (value) =>
  JSON.parse(JSON.stringify(value), (_, member) => freeze(member));
