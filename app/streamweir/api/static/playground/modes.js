// The conversation modes: `stream` sends the full history with each request, and `session` stores
// it in the gateway. The page renders run events, so `stream` converts its events to that format.

import { getChatMessages } from "./history.js";
import { getPendingToolCalls } from "./tool-results.js";

const streamMode = {
  async start(client, chat, settings, input, options) {
    const messages = [...getChatMessages(chat), ...streamMode.createLocalEntries(chat, input)];
    return client.stream({ ...settings, messages }, options);
  },

  /** Returns the entries that the page must add itself, because no event contains them. */
  createLocalEntries(chat, { content, results }) {
    if (content) return [{ role: "user", content }];
    const calls = getPendingToolCalls(getChatMessages(chat));
    return results.map((result, index) => ({
      role: "toolResult",
      toolName: calls[index].name,
      ...result,
    }));
  },

  attach: (client, id, options) => client.attach(id, options),

  /** Returns the session, which the gateway still stores after its run's stream is gone. */
  fetchSession: async () => undefined,

  toRunEvents(event) {
    if (!event.message) return [{ type: "message_update", assistantMessageEvent: event }];
    const status = event.reason === "error" ? "failed" : "completed";
    return [
      { type: "message_end", message: event.message },
      { type: "agent_end", status, error: event.error },
    ];
  },
};

const sessionMode = {
  async start(client, chat, settings, input, options) {
    const session = await ensureSession(client, chat, settings);
    return input.content ? session.prompt(input, options) : session.toolResults(input, options);
  },
  createLocalEntries: () => [],
  attach: (client, id, options) => client.attachRun(id, options),
  fetchSession: (client, chat) => client.session(chat.sessionId).get(),
  toRunEvents: (event) => [event],
};

/**
 * Creates or updates the session of `chat` with `settings`. A new session gets the chat's messages.
 */
async function ensureSession(client, chat, settings) {
  if (!chat.sessionId) {
    chat.sessionId = (
      await client.createSession({ ...settings, messages: getChatMessages(chat) })
    ).id;
  } else if (JSON.stringify(settings) !== JSON.stringify(chat.sessionSettings)) {
    // Null resets an option to its default, whereas omitting it would keep the current value.
    const changes = Object.entries(settings).map(([name, value]) => [name, value ?? null]);
    await client.session(chat.sessionId).update(Object.fromEntries(changes));
  }
  chat.sessionSettings = settings;
  return client.session(chat.sessionId);
}

export const MODES = { stream: streamMode, session: sessionMode };
