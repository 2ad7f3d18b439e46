// Transcript notices for a run's automatic actions: rules, guards, retries and compaction.

import { createErrorEntry } from "./errors.js";

const RULE_ACTION_MESSAGES = {
  retry: "The answer was discarded, and the model is reminded and asked again.",
  remind: "The model will be reminded.",
  block: "The answer was discarded, and the run is stopped.",
};
const RUN_STATUS_MESSAGES = { limit_reached: "The run reached its limit of turns." };

const NOTICE_FORMATTERS = {
  rule_triggered: ({ name, action }, { sessionSettings }) => {
    const rule = sessionSettings?.rules?.find((candidate) => candidate.name === name);
    const isExhausted = rule && !rule.repeat && action !== "block";
    const suffix = isExhausted
      ? " It does not fire again in this session unless you change it."
      : "";
    return `The rule “${name}” fired. ${RULE_ACTION_MESSAGES[action]}${suffix}`;
  },
  guard_triggered: ({ toolName, path }) => `The guard stopped ${toolName} on ${path}.`,
  auto_retry_start: ({ error, attempt, maxAttempts }) =>
    `Attempt ${attempt} of ${maxAttempts} failed, and another follows. ${error.message}`,
  auto_compaction_end: ({ tokensBefore, tokensAfter, error }) =>
    error?.message ?? `Compacted from about ${tokensBefore} to ${tokensAfter} tokens.`,
  agent_end: ({ status }) => RUN_STATUS_MESSAGES[status],
};

/** Returns the transcript entry for `event`, or undefined if it needs none. */
export function createNoticeEntry(event, chat) {
  if (event.type === "agent_end" && event.status === "failed") {
    return chat.entries.at(-1)?.action === "block" ? undefined : createErrorEntry(event.error);
  }
  const text = NOTICE_FORMATTERS[event.type]?.(event, chat);
  return text && { role: "notice", text, action: event.action };
}

/** Keeps on the page the tool results that the user typed before sending a message instead. */
export function createUnsentResultsEntry(toolDrafts) {
  const results = Object.values(toolDrafts)
    .map(({ content }) => content)
    .filter(Boolean);
  if (results.length) return { role: "unsentResults", text: results.join("\n\n") };
}
