import assert from "node:assert/strict";
import test from "node:test";
import {
  collectEvents,
  createRandom,
  gatewayUrl,
  joinDeltas,
  startFaultProxy,
  startServer,
  streamweir,
} from "./support.mjs";

const { Client, StreamweirError } = streamweir;
const apiKey = process.env.STREAMWEIR_API_KEY;
const client = new Client({ url: gatewayUrl, apiKey });
const prompt = "één 한글 😀 two\nthree four five six";
const echoRequest = { model: "demo/echo", prompt, coalesceMs: 0 };
const longRequest = { model: "demo/echo", prompt: "word ".repeat(150) };

async function streamThroughProxy(t, getFault, request = echoRequest, options = {}) {
  const proxy = await startFaultProxy(t, getFault);
  return { proxy, stream: new Client({ url: proxy.url, apiKey }).stream(request, options) };
}

async function assertCompleteAndGeneratedOnce({ proxy, stream }) {
  const events = await collectEvents(stream);
  assert.equal(joinDeltas(events), prompt);
  const otherTypes = events.map(({ type }) => type).filter((type) => type !== "text_delta");
  assert.deepEqual(otherTypes, ["start", "text_start", "text_end", "done"]);
  assert.deepEqual([...proxy.streamIds], [stream.id]);
}

test("snapshot and lastEventId follow the iterator, not the network", async () => {
  const stream = client.stream(echoRequest);
  assert.equal((await stream.result()).content[0].text, prompt);
  const events = [];
  for await (const event of stream) {
    assert.match(stream.lastEventId, new RegExp(`:${events.push(event) - 1}\\b`));
    assert.equal(stream.snapshot().blocks[0]?.text ?? "", joinDeltas(events));
  }
  assert.equal(stream.snapshot().finishReason, "stop");
});

test("a model's failure is a result, with the partial response", async () => {
  const stream = client.stream({ model: "demo/fail", prompt });
  const message = await stream.result();
  assert.deepEqual([message.stopReason, stream.error.code], ["error", "upstream_disconnected"]);
  assert.match(message.content[0].text, /^This answer/);
});

test("an HTTP error rejects with its code and is not retried", async (t) => {
  const { proxy, stream } = await streamThroughProxy(t, () => {}, { model: "nobody/x", prompt });
  await assert.rejects(collectEvents(stream), StreamweirError);
  await assert.rejects(stream.result(), { code: "not_found", status: 404, message: /nobody/ });
  assert.equal(proxy.requests.length, 1);
  await assert.rejects(new Client({ url: gatewayUrl }).models(), { code: "authentication" });
});

test("disconnects at any byte deliver each event once", async (t) => {
  const random = createRandom(7);
  const cases = Array.from({ length: 24 }, async () => {
    const faults = [1, 2, 3].map(() => ({ bytes: random(400), then: ["end", "reset"][random(2)] }));
    const proxied = await streamThroughProxy(t, (index) => faults[index]);
    await assertCompleteAndGeneratedOnce(proxied);
    assert.equal(proxied.proxy.requests.length, 4);
  });
  await Promise.all(cases);
});

const FAULTS = {
  "a drop before the first byte": [{}],
  "a proxy's error pages": [{ status: 502 }, { bytes: 300 }, { status: 504 }],
  "a replica that is draining": [{ bytes: 300 }, { comment: "Draining." }, { status: 503 }],
  "an idle connection": [{ bytes: 300, then: "hang" }],
  "a request without a response": [{ then: "hang" }],
};
for (const [name, faults] of Object.entries(FAULTS)) {
  test(`${name} starts no second generation`, async (t) => {
    const proxied = await streamThroughProxy(t, (index) => faults[index], echoRequest, {
      idleMs: 1000,
    });
    await assertCompleteAndGeneratedOnce(proxied);
    assert.ok(proxied.proxy.requests.every(({ url }) => !url.includes(apiKey)));
  });
}

test("pings keep an idle connection open", async () => {
  const changes = [];
  const options = { idleMs: 2000, onConnection: ({ state }) => changes.push(state) };
  const message = await client
    .stream({ model: process.env.DELAYED_MODEL, prompt }, options)
    .result();
  assert.deepEqual([message.stopReason, changes], ["stop", ["open"]]);
});

const FATAL_FAULTS = {
  "gets status 204": { status: 204 },
  "is always truncated": { bytes: 20, then: "end" },
  "gets only error pages": { status: 502 },
  "gets only empty streams": { comment: "Draining." },
};
for (const [name, fault] of Object.entries(FATAL_FAULTS)) {
  test(`a stream that ${name} rejects, after the events that it received`, async (t) => {
    const getFault = (index) => (index ? fault : { bytes: 300, then: "end" });
    const { stream } = await streamThroughProxy(t, getFault, echoRequest, { maxRetries: 1 });
    await assert.rejects(collectEvents(stream), { code: "unavailable" });
    assert.equal(stream.snapshot().blocks.length, 1);
  });
}

test("a gateway's address may lack its scheme, or end in /v1", async () => {
  for (const url of [gatewayUrl.replace("http://", ""), `${gatewayUrl}/v1/`]) {
    assert.ok((await new Client({ url, apiKey }).models()).length);
  }
});

test("an HTML response is not treated as an empty stream", async (t) => {
  const url = await startServer(t, (_, response) => response.end("<h1>Log in</h1>"));
  await assert.rejects(new Client({ url }).stream(echoRequest).result(), /Expected a stream/);
});

test("cancel works before the id is known", async () => {
  const stream = client.stream(longRequest);
  await stream.cancel();
  assert.equal((await stream.result()).stopReason, "aborted");
});

test("an early loop exit cancels, unless the stream was attached", async () => {
  const stream = client.stream(longRequest);
  for await (const event of stream) {
    if (event.type !== "start") continue;
    for await (const _ of client.attach(stream.id)) break;
    assert.equal((await stream.result()).stopReason, "stop");
  }
  const abandonedStream = client.stream(longRequest);
  for await (const _ of abandonedStream) break;
  assert.equal((await abandonedStream.result()).stopReason, "aborted");
});

test("a signal cancels, and one that is already aborted sends nothing", async () => {
  const stream = client.stream(longRequest, { signal: AbortSignal.timeout(50) });
  assert.equal((await stream.result()).stopReason, "aborted");
  assert.throws(() => client.stream(longRequest, { signal: AbortSignal.abort() }), {
    name: "AbortError",
  });
});

test("a stream url reads and cancels without a key, and its host receives none", async (t) => {
  const headers = { "x-api-key": apiKey };
  const body = JSON.stringify({ ...longRequest, format: "chunks" });
  const response = await fetch(`${gatewayUrl}/v1/streams`, { method: "POST", headers, body });
  const { url } = await response.json();
  const proxy = await startFaultProxy(t, () => {});
  const streams = [client.attach(proxy.url + url), new Client({ url: gatewayUrl }).attach(url)];
  await streams[0].cancel();
  for (const stream of streams) assert.equal((await stream.result()).stopReason, "aborted");
  assert.ok(proxy.requests.every((request) => !request.headers.authorization));
});

test("`message()` has the provider blocks and citations so far, then the final message", async () => {
  const stream = client.stream({
    model: "demo/search",
    prompt,
    providerTools: [{ type: "webSearch" }],
  });
  let partialMessage;
  for await (const event of stream)
    if (event.type === "text_end") partialMessage = stream.message();
  const { role, content, citations } = await stream.result();
  assert.equal(citations.length, 2);
  assert.deepEqual(partialMessage, { role, content, citations });
  assert.equal(stream.message(), await stream.result());
});
