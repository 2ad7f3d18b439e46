// Formats a lane's request as a curl command. The command references $STREAMWEIR_API_KEY and never
// contains the key.

import { getChatMessages, isReminder } from "./history.js";

// Linux limits one argument to 128 KiB, and a UTF-16 code unit takes up to three bytes in UTF-8.
const MAX_ARGUMENT_LENGTH = 40_000;

/** Builds the command that sends the content `draft`, or repeats the last request if `draft` is empty. */
export function buildCurlCommand(chat, { mode, ...requestFields }, draft, hasKey) {
  const allMessages = [
    ...getChatMessages(chat),
    ...(draft ? [{ role: "user", content: draft }] : []),
  ];
  const messages = allMessages.slice(
    0,
    allMessages.findLastIndex((message) => message.role !== "assistant" && !isReminder(message)) +
      1,
  );
  const settings = { model: chat.model, ...requestFields };
  const formatPost = (flags, url, body) => formatCommand(flags, url, body, hasKey);
  const formatUrl = (path) => quoteForShell(new URL(path, location.href).href);
  if (mode === "stream") {
    const prompt = messages[0]?.content ?? "Hello";
    const conversation = messages.length > 1 || Array.isArray(prompt) ? { messages } : { prompt };
    return formatPost("-N", formatUrl("v1/stream"), { ...settings, ...conversation });
  }
  const lastMessage = messages.pop() ?? { content: "Hello" };
  const { toolCallId, content, isError } = lastMessage;
  const [action, body] = toolCallId
    ? ["tool-results", { results: [{ toolCallId, content, isError }] }]
    : ["prompt", { content }];
  const createCommand = formatPost("-s", formatUrl("v1/sessions"), {
    ...settings,
    ...(messages[0] && { messages }),
  });
  const runCommand = formatPost("-N", `${formatUrl("v1/sessions/")}"$id"/${action}`, body);
  return `id=$(${createCommand} | jq -r .id)\n\n${runCommand}`;
}

function formatCommand(flags, url, body, hasKey) {
  const commandParts = [`curl ${flags} ${url}`];
  if (hasKey) commandParts.push('-H "Authorization: Bearer $STREAMWEIR_API_KEY"');
  const json = quoteForShell(
    JSON.stringify(body, null, 2).replace(/[\x7f-\x9f]/g, escapeControlCharacter),
  );
  if (json.length <= MAX_ARGUMENT_LENGTH) return [...commandParts, `-d ${json}`].join(" \\\n  ");
  return `printf %s ${json} | ${[...commandParts, "--data-binary @-"].join(" \\\n  ")}`;
}

const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// `JSON.stringify` does not escape DEL and the C1 controls, which a terminal would interpret.
const escapeControlCharacter = (character) => `\\u00${character.charCodeAt(0).toString(16)}`;
