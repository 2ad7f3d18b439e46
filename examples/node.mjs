// Streams a response to stdout, without dependencies.    node node.mjs [MODEL] [PROMPT]
const [model = "demo/echo", prompt = "Hello from Node."] = process.argv.slice(2);
const gateway = process.env.STREAMWEIR_URL ?? "http://127.0.0.1:8000";
// Strip control characters, so that model output cannot inject terminal escape sequences.
const stripControls = (text) => text.replace(/[^\P{Cc}\n\t]/gu, "");

// Avoid node:readline: newer versions also split lines at U+2028, which JSON strings can contain.
async function* readLines(body) {
  let partialLine = "";
  for await (const text of body.pipeThrough(new TextDecoderStream())) {
    const lines = text.split("\n");
    lines[0] = partialLine + lines[0];
    partialLine = lines.pop();
    yield* lines;
  }
}

async function streamResponse() {
  const response = await fetch(`${gateway}/v1/stream`, {
    method: "POST",
    headers: { authorization: `Bearer ${process.env.STREAMWEIR_API_KEY ?? ""}` },
    body: JSON.stringify({ model, prompt }),
  });
  if (!response.ok) throw new Error(await response.text());

  for await (const line of readLines(response.body)) {
    if (!line.startsWith("data: ")) continue;
    const event = JSON.parse(line.slice("data: ".length));
    if (event.type === "text_delta") process.stdout.write(stripControls(event.delta));
    if (event.type === "error") throw new Error(`${event.error.code}: ${event.error.message}`);
    if (event.type === "done") return console.log();
  }
  throw new Error("The stream ended without a terminal event.");
}

await streamResponse().catch((error) => {
  console.error(`\n${stripControls(error.message)}`);
  process.exitCode = 1;
});
