// Runs scenarios of the UI message stream with the AI SDK's own client, and prints their results.
// Usage: node ui_chat.js GATEWAY_URL '[[SCENARIO, MODEL, OPTIONS], ...]'
import { Chat } from "@ai-sdk/react";
import {
  DefaultChatTransport,
  isToolUIPart,
  lastAssistantMessageIsCompleteWithToolCalls,
  readUIMessageStream,
  validateUIMessages,
} from "ai";

const [gatewayUrl, runs] = process.argv.slice(2);
const tools = [{ name: "weather", parameters: { type: "object", properties: { city: { type: "string" } } } }];
const createUserMessage = (text) => ({ id: crypto.randomUUID(), role: "user", parts: [{ type: "text", text }] });

async function readMessage(transport, chatId, messages) {
  const stream = await transport.sendMessages({ chatId, messages, trigger: "submit-message" });
  let message = messages.at(-1).role === "assistant" ? messages.at(-1) : undefined;
  for await (message of readUIMessageStream({ message, stream, terminateOnError: true }));
  return message;
}

function createChat(transport, options) {
  const calls = [];
  const chat = new Chat({
    transport,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithToolCalls,
    onToolCall({ toolCall: { toolCallId, input } }) {
      calls.push(input);
      chat.addToolOutput({ tool: "weather", toolCallId, output: `Sunny in ${input.city}.` });
    },
    ...options,
  });
  return { chat, calls };
}

async function waitUntil(isSatisfied) {
  for (const deadline = Date.now() + 30_000; !isSatisfied(); await new Promise((resolve) => setTimeout(resolve, 5))) {
    if (Date.now() > deadline) throw new Error(`Timed out waiting for ${isSatisfied}`);
  }
}

const scenarios = {
  async toolLoop(transport, chatId) {
    const question = createUserMessage("What is the weather?");
    const message = await readMessage(transport, chatId, [question]);
    for (const part of message.parts.filter(isToolUIPart)) {
      Object.assign(part, { state: "output-available", output: `Sunny in ${part.input.city}.` });
    }
    const messages = [question, await readMessage(transport, chatId, [question, message])];
    await validateUIMessages({ messages });
    return { message: messages[1], isResumable: (await transport.reconnectToStream({ chatId })) !== null };
  },

  async twoTurns(transport, chatId) {
    const messages = [createUserMessage("First.")];
    messages.push(await readMessage(transport, chatId, messages), createUserMessage("Second."));
    await validateUIMessages({ messages });
    await readMessage(transport, chatId, messages);
    return { message: messages[1] };
  },

  // Disconnects in the second step of a tool loop, and resumes in a new `Chat`, as a reload does.
  async reloadInSecondStep(transport, id, { releaseUrl }) {
    const first = createChat(transport, { id });
    first.chat.sendMessage({ text: "What is the weather?" });
    await waitUntil(() => first.chat.lastMessage?.parts.some((part) => part.text === "Both are "));
    await first.chat.stop();
    const before = structuredClone(first.chat.messages);
    const second = createChat(transport, { id, messages: structuredClone(before) });
    const resumed = second.chat.resumeStream();
    await fetch(releaseUrl);
    await resumed;
    return { before, after: second.chat.messages, repeatedCalls: second.calls, status: second.chat.status };
  },
};

const results = JSON.parse(runs).map(([scenario, model, options]) => {
  const transport = new DefaultChatTransport({ api: `${gatewayUrl}/v1/ui/chat`, body: { model, tools } });
  return scenarios[scenario](transport, crypto.randomUUID(), options).catch((error) => ({ error: error.message }));
});
console.log(JSON.stringify(await Promise.all(results)));
