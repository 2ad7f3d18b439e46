// The module that the gateway serves, and a loopback proxy that injects connection faults.

import { once } from "node:events";
import http from "node:http";

export const streamweir = await import(process.env.STREAMWEIR_MODULE);
export const gatewayUrl = process.env.STREAMWEIR_URL;

export async function collectEvents(stream) {
  const events = [];
  for await (const event of stream) events.push(event);
  return events;
}

export const joinDeltas = (events) => events.map((event) => event.delta ?? "").join("");

/** Returns a deterministic generator of integers in [0, limit). */
export function createRandom(seed) {
  return (limit) => (seed = (seed * 48271) % 2147483647) % limit;
}

export async function startServer(test, handler) {
  const server = http.createServer(handler).listen(0, "127.0.0.1");
  test.after(() => server.close().closeAllConnections());
  await once(server, "listening");
  return `http://127.0.0.1:${server.address().port}`;
}

/**
 * `getFault(index)` returns the fault for a request. With `status` or `comment`, the proxy responds
 * instead of the gateway. Otherwise it forwards `bytes` of the body, and `then` is "end", "hang" or
 * "reset". Without `bytes`, it does not forward the headers either.
 */
export async function startFaultProxy(test, getFault) {
  const proxy = { requests: [], streamIds: new Set() };
  proxy.url = await startServer(test, (request, response) => {
    const fault = getFault(proxy.requests.push(request) - 1) ?? { bytes: Infinity };
    if (fault.status) return response.writeHead(fault.status).end("<h1>Bad gateway</h1>");
    if (fault.comment) {
      response.writeHead(200, { "content-type": "text/event-stream" });
      return response.end(`: ${fault.comment}\n\n`);
    }
    const { method, headers } = request;
    const upstreamRequest = http.request(
      gatewayUrl + request.url,
      { method, headers },
      (upstreamResponse) => {
        if (upstreamResponse.headers["x-stream-id"])
          proxy.streamIds.add(upstreamResponse.headers["x-stream-id"]);
        forwardResponse(upstreamResponse, response, fault).catch(() => response.destroy());
      },
    );
    response.on("close", () => upstreamRequest.destroy());
    request.pipe(upstreamRequest.on("error", () => response.destroy()));
  });
  return proxy;
}

async function forwardResponse(upstreamResponse, response, { bytes, then = "reset" }) {
  if (bytes !== undefined) {
    response.writeHead(upstreamResponse.statusCode, upstreamResponse.headers).flushHeaders();
    for await (const chunk of upstreamResponse) {
      await new Promise((resolve) => response.write(chunk.subarray(0, bytes), resolve));
      if ((bytes -= chunk.length) < 0) break;
    }
  }
  if (bytes >= 0 || then === "end") response.end();
  else if (then === "reset") response.destroy();
}
