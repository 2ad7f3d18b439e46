import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import test from "node:test";
import { streamweir } from "./support.mjs";

const { Accumulator, RunAccumulator, SSEParser } = streamweir;
const vectors = JSON.parse(readFileSync(new URL("../../vectors.json", import.meta.url)));

function accumulate(items, accumulator = new Accumulator()) {
  for (const item of items) accumulator.push(item);
  return accumulator;
}

function computeResult(items) {
  const accumulator = accumulate(items);
  return {
    ...accumulator.snapshot(),
    text: accumulator.text(),
    reasoning: accumulator.reasoning(),
  };
}

for (const { name, text, hex, events, lastEventId, atClose } of vectors.parser) {
  test(`parses identically for every split: ${name}`, () => {
    const body = hex ? Buffer.from(hex, "hex") : Buffer.from(text);
    const byteByByte = [...body].map((byte) => Uint8Array.of(byte));
    const twoChunkSplits = [...body.keys()].map((index) => [
      body.subarray(0, index),
      body.subarray(index),
    ]);
    for (const chunks of [byteByByte, ...twoChunkSplits]) {
      const parser = new SSEParser();
      const parsedEvents = chunks.flatMap((chunk) => parser.feed(chunk));
      assert.deepEqual([parsedEvents, parser.lastEventId], [events, lastEventId]);
      assert.deepEqual([parser.close(), parser.close()], [atClose, []]);
    }
  });
}

for (const { name, items, result } of vectors.accumulator) {
  test(name, () => assert.deepEqual(computeResult(items), result));
}

for (const { name, events, chunks, result } of vectors.streams) {
  test(`events and chunks accumulate equally: ${name}`, () => {
    assert.deepEqual([computeResult(events), computeResult(chunks)], [result, result]);
  });

  test(`a snapshot never changes: ${name}`, () => {
    const accumulator = new Accumulator();
    const snapshots = events.map((event) => accumulate([event], accumulator).snapshot());
    accumulator.reset();
    assert.deepEqual(accumulator.snapshot(), { blocks: [] });
    snapshots.forEach((snapshot, index) => {
      assert.deepEqual(snapshot, accumulate(events.slice(0, index + 1)).snapshot());
      const parts = [snapshot, snapshot.blocks, snapshot.usage, ...snapshot.blocks];
      assert.ok(parts.every(Object.isFrozen));
    });
  });
}

for (const { name, events, message } of vectors.messages) {
  test(name, () => assert.deepEqual(accumulate(events).message(), message));
}

test("snapshots share the blocks that did not change", () => {
  const delta = (contentIndex) => ({ type: "text_delta", contentIndex, delta: "a" });
  const accumulator = accumulate([delta(0), delta(1)]);
  const before = accumulator.snapshot();
  const after = accumulate([delta(1)], accumulator).snapshot();
  assert.equal(after.blocks[0], before.blocks[0]);
  assert.notEqual(after.blocks[1], before.blocks[1]);
});

test("a run snapshot omits a discarded message and freezes a completed one", () => {
  const { message } = vectors.streams[0].events.at(-1);
  const initialEvents = [
    { type: "message_start", message: { role: "assistant", content: [] } },
    {
      type: "message_update",
      assistantMessageEvent: { type: "text_delta", contentIndex: 0, delta: "Hel" },
    },
  ];
  const accumulator = accumulate(initialEvents, new RunAccumulator());
  assert.deepEqual(accumulator.snapshot().partial.blocks, [{ type: "text", text: "Hel" }]);
  accumulator.push({ type: "message_discarded", reason: "rule" });
  assert.deepEqual(accumulator.snapshot(), { messages: [] });
  accumulate([...initialEvents, { type: "message_end", message }], accumulator);
  assert.deepEqual(accumulator.snapshot(), { messages: [message] });
  assert.ok(Object.isFrozen(accumulator.snapshot().messages[0].content[0]));
});

test("orders blocks by index whatever the order of arrival", () => {
  const deltas = [[5, "e"], [1, "a"], [7, "g"], [3, "c"], [1, "b"]];
  const accumulator = accumulate(deltas.map(([index, text]) => ({ type: "text-delta", index, text })));
  const snapshot = accumulator.snapshot();
  accumulator.push({ type: "text-delta", index: 3, text: "d" });
  assert.deepEqual(snapshot.blocks.map(({ text }) => text), ["ab", "c", "e", "g"]);
  assert.equal(accumulator.text(), "abcdeg");
});
