// The examples on the welcome screen. All use demo models.

const MARKDOWN_PROMPT = `## How an answer travels

The demo model repeats what you send, so this is **your own Markdown**, streaming back word by word.

1. Your request goes to *any* provider, in that provider's format.
2. Its answer comes back as one vocabulary of events.
3. If the connection breaks, the client resumes. Try **Drop the connection**, or reload the page.

> The gateway keeps writing while you are away, so no word is lost or repeated, and the model is never asked twice.

\`\`\`js
for await (const event of client.stream({ model, prompt })) {
  if (event.type === "text_delta") show(event.delta);
}
\`\`\`

| Event | Carries |
| --- | --- |
| \`text_delta\` | The next piece of text |
| \`toolcall_delta\` | The next piece of a call's arguments |
| \`done\` | The whole message, with its usage and cost |`;

const WEATHER_TOOL = {
  name: "get_weather",
  description: "Answers a question about the weather.",
  parameters: {
    type: "object",
    properties: { question: { type: "string" }, unit: { enum: ["celsius", "fahrenheit"] } },
    required: ["question"],
  },
};

export const EXAMPLES = [
  {
    title: "Stream Markdown",
    description: "Drop the connection or reload on the way. Nothing is lost.",
    model: "demo/echo",
    prompt: MARKDOWN_PROMPT,
  },
  {
    title: "Search and cite",
    description: "The provider searches, and each claim links to its source.",
    model: "demo/search",
    prompt: "What is a weir for?",
  },
  {
    title: "Call a tool",
    description: "The model thinks and calls. You type the result.",
    model: "demo/tools",
    prompt: "Will I need an umbrella in Lisbon tomorrow afternoon?",
    options: { tools: JSON.stringify([WEATHER_TOOL], null, 2) },
  },
  {
    title: "Trip a rule",
    description: "A session catches a password, discards the answer and asks again.",
    model: "demo/echo",
    prompt:
      "Repeat after me, and take your time about it: the staging server is behind the blue door " +
      "on the third floor, its user is called admin, and its password is hunter2, as ever.",
    mode: "session",
    options: { pattern: "hunter\\d", action: "retry", reminder: "Never write a password." },
  },
  {
    title: "Break off",
    description: "The provider fails. The text so far stays, with a clear error.",
    model: "demo/fail",
    prompt: "Tell me a long story.",
    options: { recovery: "" },
  },
  {
    title: "Recover from a failure",
    description: "The provider fails, and the same stream goes on. The join is marked.",
    model: "demo/overload",
    prompt: "Tell me a long story.",
    options: { recovery: "continue" },
  },
];
