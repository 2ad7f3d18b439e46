// Views of the blocks that have no deltas: provider tool calls and results, files and opaque data.

import { createElement, truncateText } from "./dom.js";
import { createFileCard } from "./files.js";
import { createSourceItem } from "./sources.js";

const TOOL_LABELS = new Map([
  ["webSearch", "Web search"],
  ["webFetch", "Web fetch"],
  ["codeExecution", "Code execution"],
  ["imageGeneration", "Image generation"],
]);
const MAX_SUMMARY_LENGTH = 120;
const MAX_DETAIL_LENGTH = 20_000;

const BLOCK_RENDERERS = {
  providerToolCall: createCallStep,
  providerToolResult: createResultStep,
  file: createFileCard,
  providerData: ({ name }) => createStep("Provider data", name),
};

export const getToolLabel = (name) => TOOL_LABELS.get(name) ?? name;

export class AtomicBlockView {
  constructor({ blockType }) {
    const label = blockType === "file" ? "Making a file…" : "The provider is running a tool…";
    this.node = createStep(label);
  }

  append() {}

  end(block) {
    this.node.replaceWith((this.node = BLOCK_RENDERERS[block.type](block)));
  }
}

export const ATOMIC_BLOCK_TYPES = Object.keys(BLOCK_RENDERERS);

function createCallStep({ name, arguments: callArguments }) {
  const label = getToolLabel(name);
  if (!callArguments) return createStep(label, "cut short");
  const values = Object.values(callArguments).flat();
  const summary = values.filter((value) => typeof value === "string").join(" · ");
  const details = values.length > 0 && createDetailText(JSON.stringify(callArguments, null, 2));
  return createStep(label, summary, details);
}

function createResultStep({ result, sources = [], isError }) {
  const countLabel = `${sources.length} source${sources.length === 1 ? "" : "s"}`;
  return createStep(
    isError ? "The tool failed" : sources.length ? countLabel : "Result",
    result,
    sources.length > 0 && createElement("ul", {}, ...sources.map(createSourceItem)),
    result && createDetailText(result),
  );
}

function createStep(label, summary = "", ...details) {
  const heading = [createElement("b", {}, label), ` ${truncateText(summary, MAX_SUMMARY_LENGTH)}`];
  if (!details.some(Boolean)) return createElement("p.step", {}, ...heading);
  return createElement("details.step", {}, createElement("summary", {}, ...heading), ...details);
}

const createDetailText = (text) =>
  createElement("pre", { tabIndex: 0 }, truncateText(text, MAX_DETAIL_LENGTH));
