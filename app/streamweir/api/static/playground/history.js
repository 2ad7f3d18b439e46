// Queries on a chat's `entries`, which are messages, notices and errors.

/** Returns the messages in the form that a request takes. Only the page uses `answerMs`. */
export const getChatMessages = ({ entries }) =>
  entries.filter((entry) => "content" in entry).map(({ answerMs, ...message }) => message);

/** Whether the gateway added `entry` after a rule fired. */
export function isReminder({ role, content }) {
  const text = content?.[0]?.text ?? content;
  return role === "user" && typeof text === "string" && text.startsWith("<system-reminder>\n");
}

const isCompleteAnswer = ({ role, stopReason }) => role === "assistant" && stopReason !== "error";

/**
 * Undoes the failed turn of the stream that began at `startIndex`. Returns the `entries` that
 * remain, and the `input` that repeats the turn.
 */
export function rewindFailedTurn(allEntries, startIndex) {
  const turnIndex = Math.max(startIndex, allEntries.findLastIndex(isCompleteAnswer) + 1);
  const turnEntries = allEntries.slice(turnIndex);
  const failedIndex = turnEntries.findIndex(({ role }) => role === "assistant");
  // Tool results that follow the failed answer only say that its calls did not run.
  const isInput = (entry, index) =>
    entry.role === "user"
      ? !isReminder(entry)
      : entry.role === "toolResult" && (failedIndex < 0 || index < failedIndex);
  const entries = [...allEntries.slice(0, turnIndex), ...turnEntries.filter(isInput)];
  if (entries.at(-1)?.role === "user") {
    const { content } = entries.pop();
    return { entries, input: { content } };
  }
  const results = entries
    .splice(entries.findLastIndex(({ role }) => role !== "toolResult") + 1)
    .map(({ toolCallId, content, isError }) => ({ toolCallId, content, isError }));
  return { entries, input: { results } };
}
