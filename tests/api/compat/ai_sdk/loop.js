// Runs a two-step tool loop for each [dialect, model, streamed] and prints what each came to.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, jsonSchema, stepCountIs, streamText, tool } from "ai";

const [url, runs] = process.argv.slice(2);
const settings = { baseURL: `${url}/v1`, apiKey: "unused" };
const dialects = {
  chat: createOpenAI(settings).chat,
  responses: createOpenAI(settings),
  messages: createAnthropic(settings),
};
globalThis.AI_SDK_LOG_WARNINGS = false;

async function run([dialect, model, streamed]) {
  const cities = [];
  const errors = [];
  const weather = tool({
    inputSchema: jsonSchema({ type: "object", properties: { city: { type: "string" } } }),
    execute: async ({ city }) => (cities.push(city), `Sunny in ${city}.`),
  });
  const result = await (streamed ? streamText : generateText)({
    model: dialects[dialect](model),
    prompt: "What is the weather?",
    tools: { weather },
    stopWhen: stepCountIs(3),
    maxRetries: 0,
    onError: ({ error }) => errors.push(String(error.message)),
  });
  const { inputTokens, outputTokens } = await result.totalUsage;
  return { text: await result.text, cities, errors, tokens: [inputTokens, outputTokens] };
}

const failed = (error) => ({ errors: [String(error.stack)] });
console.log(JSON.stringify(await Promise.all(JSON.parse(runs).map((one) => run(one).catch(failed)))));
