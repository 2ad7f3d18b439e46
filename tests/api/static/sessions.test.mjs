import assert from "node:assert/strict";
import test from "node:test";
import {
  collectEvents,
  createRandom,
  gatewayUrl,
  startFaultProxy,
  streamweir,
} from "./support.mjs";

const { Client } = streamweir;
const apiKey = process.env.STREAMWEIR_API_KEY;
const client = new Client({ url: gatewayUrl, apiKey });
const listRoles = ({ messages }) => messages.map(({ role }) => role);
const longPrompt = "word ".repeat(100);

test("a tool round trip, and then the session's other routes", async () => {
  const session = await client.createSession({ model: "demo/tools", tools: [{ name: "clock" }] });
  const { status, pendingToolCalls } = await session.prompt("What time is it?").result();
  assert.equal(status, "requires_action");
  const run = session.toolResults([{ toolCallId: pendingToolCalls[0].id, content: "noon" }]);
  assert.equal((await run.result()).status, "completed");
  assert.match(run.snapshot().messages.at(-1).content[0].text, /noon/);

  const expectedRoles = ["user", "assistant", "toolResult", "assistant"];
  assert.deepEqual(listRoles(await session.get()), expectedRoles);
  assert.equal((await session.update({ model: "demo/echo" })).model, "demo/echo");
  assert.equal((await client.sessions({ limit: 1 })).data[0].id, session.id);
  await session.delete();
  await assert.rejects(session.get(), { code: "not_found" });
});

test("a run resumes as a response does, and its prompt is stored once", async (t) => {
  const random = createRandom(11);
  const cases = Array.from({ length: 6 }, async () => {
    const { id } = await client.createSession({ model: "demo/echo" });
    const faults = [{}, { bytes: random(600) }, { bytes: random(600), then: "end" }];
    const proxy = await startFaultProxy(t, (index) => faults[index]);
    const run = new Client({ url: proxy.url, apiKey }).session(id).prompt("one two three four");
    assert.deepEqual(await collectEvents(run), await collectEvents(client.attachRun(run.id)));
    assert.deepEqual(listRoles(await client.session(id).get()), ["user", "assistant"]);
  });
  await Promise.all(cases);
});

test("a message that a rule discards is removed from the snapshot", async () => {
  const rules = [{ name: "plain", pattern: "delve", reminder: "Be plain." }];
  const session = await client.createSession({ model: "demo/echo", rules });
  const run = session.prompt("Now let us delve in.");
  assert.ok((await collectEvents(run)).some(({ type }) => type === "message_discarded"));
  const responses = run.snapshot().messages.filter(({ role }) => role === "assistant");
  assert.equal(responses.length, 1);
  assert.equal(responses[0].content[0].text, "I have been reminded: Be plain.");
});

test("a queued message joins the live run, or else starts one", async () => {
  const session = await client.createSession({ model: "demo/echo" });
  const runId = await session.steer(longPrompt);
  assert.equal(await session.followUp("And then?"), runId);
  const run = client.attachRun(runId);
  await run.result();
  assert.deepEqual(listRoles(run.snapshot()), ["user", "assistant", "user", "assistant"]);
});

test("the session accepts the next prompt after an early loop exit", async () => {
  const session = await client.createSession({ model: "demo/echo" });
  for (let round = 0; round < 3; round++) {
    for await (const { type } of session.prompt(longPrompt)) if (type === "message_update") break;
  }
  assert.equal((await session.get()).status, "idle");
});

test("a run is stopped by its own cancel and by the session's abort", async () => {
  const session = await client.createSession({ model: "demo/echo" });
  for (const stop of [(run) => run.cancel(), () => session.abort()]) {
    const run = session.prompt(longPrompt);
    for await (const { type } of run) if (type === "agent_start") await stop(run);
    assert.equal((await run.result()).status, "aborted");
  }
});
