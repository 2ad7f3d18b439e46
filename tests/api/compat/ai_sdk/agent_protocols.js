// Runs a tool loop for each [client, model, options] and prints each one's outcome.
import { HttpAgent } from "@ag-ui/client";
import { EventSchema } from "@ag-ui/core/schemas";
import * as pi1 from "@earendil-works/pi-agent-core";
import * as pi0 from "@mariozechner/pi-agent-core";

const [url, runs] = process.argv.slice(2);
const prompt = "What is the weather?";
const weather = {
  name: "weather",
  description: "Reports the weather.",
  parameters: { type: "object", properties: { city: { type: "string" } } },
};

async function runAgUi(model, options, outcome) {
  const initialMessages = [{ id: "prompt", role: "user", content: prompt }];
  const agent = new HttpAgent({ url: `${url}/v1/ag-ui`, initialMessages });
  const events = [];
  const subscriber = { onEvent: ({ event }) => void events.push(event) };
  for (let step = 0; step < 2; step++) {
    await agent.runAgent({ tools: [weather], forwardedProps: { model, ...options } }, subscriber);
    const pendingIds = events.at(-1).outcome?.pendingToolCallIds;
    if (!pendingIds) break;
    for (const call of agent.messages.flatMap((message) => message.toolCalls ?? [])) {
      if (!pendingIds.includes(call.id)) continue;
      const { city } = JSON.parse(call.function.arguments);
      outcome.cities.push(city);
      const content = `Sunny in ${city}.`;
      agent.addMessage({ id: `result-${city}`, role: "tool", toolCallId: call.id, content });
    }
  }
  for (const event of events) EventSchema.parse(event);
  const { type, message, usage } = events.at(-1);
  const error = type === "RUN_FINISHED" ? null : message;
  return { text: agent.messages.at(-1).content, error, usage, messages: agent.messages };
}

async function runPi({ Agent, streamProxy }, name, options, outcome) {
  const [provider, id] = name.split("/");
  const execute = async (_, { city }) => {
    outcome.cities.push(city);
    return { content: [{ type: "text", text: `Sunny in ${city}.` }], details: {} };
  };
  const proxyOptions = { authToken: "unused", proxyUrl: url, metadata: { streamweir: options } };
  const agent = new Agent({
    initialState: {
      systemPrompt: "Be brief.",
      model: { provider, id, api: "unused", baseUrl: "http://127.0.0.1:1" },
      tools: [{ ...weather, label: "Weather", execute }],
    },
    streamFn: (model, context, defaults) =>
      streamProxy(model, context, { ...defaults, ...proxyOptions }),
  });
  await agent.prompt(prompt);
  const { content, errorMessage, usage } = agent.state.messages.at(-1);
  const text = content.map((block) => block.text ?? "").join("");
  return { text, error: errorMessage ?? null, usage };
}

const clients = {
  "ag-ui": runAgUi,
  "pi-0": (...parameters) => runPi(pi0, ...parameters),
  "pi-1": (...parameters) => runPi(pi1, ...parameters),
};
const outcomes = [];
for (const [client, model, options] of JSON.parse(runs)) {
  const outcome = { cities: [] };
  const result = await clients[client](model, options, outcome).catch((error) => ({
    error: `Thrown: ${error.message}`,
  }));
  outcomes.push({ ...result, ...outcome });
}
console.log(JSON.stringify(outcomes));
