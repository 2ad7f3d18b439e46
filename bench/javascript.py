"""Measures the JavaScript client in Node, reading a stream and taking a snapshot after each delta.

    python -m bench.javascript

Results are CPU time, which other load on the machine affects little. Lower is better.
"""

import subprocess
from pathlib import Path

from bench.table import Table
from tests.support.services import require_executable

MODULE = Path(__file__).parent.parent / "app/streamweir/api/static/streamweir.js"
ACCUMULATOR_SCRIPT = """
const { Client } = await import(process.argv[1]);
const frame = (event) => `id: s:0\\ndata: ${JSON.stringify(event)}\\n\\n`;
const delta = frame({ type: "text_delta", contentIndex: 0, delta: "word " });
const batch = Buffer.from(delta.repeat(100));
const end = Buffer.from(frame({ type: "done", reason: "stop", message: { usage: {} } }));
const headers = { "content-type": "text/event-stream", "x-stream-id": "s" };

async function measureMicrosecondsPerDelta(count) {
  const chunks = [...Array(count / 100).fill(batch), end];
  globalThis.fetch = async () => new Response(ReadableStream.from(chunks), { headers });
  const started = process.cpuUsage();
  const stream = new Client().stream({});
  for await (const _ of stream) stream.snapshot();
  const { user, system } = process.cpuUsage(started);
  if (stream.snapshot().blocks[0].text !== "word ".repeat(count)) throw new Error("Wrong text.");
  return (user + system) / count;
}

for (const count of process.argv.slice(2).map(Number)) {
  const rounds = [];
  while (rounds.length < 3) rounds.push(await measureMicrosecondsPerDelta(count));
  console.log(Math.min(...rounds));
}
"""
DELTA_COUNTS = (10_000, 100_000, 1_000_000)


def main() -> None:
    node_arguments = ["--input-type=module", "-e", ACCUMULATOR_SCRIPT, MODULE.as_uri()]
    command = [require_executable("node"), *node_arguments, *map(str, DELTA_COUNTS)]
    costs = subprocess.check_output(command, env={}, text=True).split()
    table = Table(["Deltas"], ["µs a delta"])
    for count, cost in zip(DELTA_COUNTS, costs, strict=True):
        table.print_row([f"{count:,}"], [float(cost)])


if __name__ == "__main__":
    main()
