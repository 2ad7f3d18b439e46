// The form in which the user enters tool results.

import { createElement, truncateText } from "./dom.js";

const MAX_ARGUMENTS_LENGTH = 160;

/**
 * Returns the last assistant message's tool calls that have no result. It returns none unless the
 * stop reason is `toolUse`, because the calls of a failed response must not run. A call without
 * `arguments` was truncated, and the continuation generated it again.
 */
export function getPendingToolCalls(messages) {
  const index = messages.findLastIndex(({ role }) => role !== "toolResult");
  if (messages[index]?.stopReason !== "toolUse") return [];
  const resolvedCallIds = new Set(messages.slice(index + 1).map((result) => result.toolCallId));
  return messages[index].content.filter(
    (block) => block.type === "toolCall" && block.arguments && !resolvedCallIds.has(block.id),
  );
}

export const summarizeArguments = (call) =>
  truncateText(JSON.stringify(call.arguments), MAX_ARGUMENTS_LENGTH);

/** The form reads and writes `drafts`, which has the `content` and `isError` of each call id. */
export function createToolResultsForm(calls, drafts, { onInput, onSubmit }) {
  const hasSeveralCalls = calls.length > 1;
  const fields = calls.map((call) => {
    const draft = Object.hasOwn(drafts, call.id) ? drafts[call.id] : {};
    const content = createElement("textarea.code", {
      rows: 2,
      placeholder: "Type what the tool would answer",
      value: draft.content ?? "",
    });
    const errorCheckbox = createElement("input", { type: "checkbox", checked: draft.isError });
    return { call, content, errorCheckbox };
  });
  const rows = fields.flatMap(({ call, content, errorCheckbox }, index) => {
    const suffix = hasSeveralCalls ? `, call ${index + 1} of ${calls.length}` : "";
    errorCheckbox.ariaLabel = `The tool failed${suffix}`;
    const callArguments = hasSeveralCalls && createElement("code", {}, summarizeArguments(call));
    return [
      createElement("label", {}, `Result of ${call.name}${suffix}`, callArguments, content),
      createElement("label.checkbox", {}, errorCheckbox, "The tool failed"),
    ];
  });
  const submitButton = createElement(
    "button.primary",
    {},
    hasSeveralCalls ? "Send results" : "Send result",
  );
  const form = createElement("form.tool-results", {}, ...rows, submitButton);
  form.oninput = () => {
    for (const result of fields.map(buildToolResult)) drafts[result.toolCallId] = result;
    onInput();
  };
  form.onsubmit = (event) => {
    event.preventDefault();
    onSubmit(fields.map(buildToolResult));
  };
  return form;
}

function buildToolResult({ call, content, errorCheckbox }) {
  return {
    toolCallId: call.id,
    content: content.value,
    ...(errorCheckbox.checked && { isError: true }),
  };
}
