// The streamweir client, for browsers and Node 20 or newer. MIT licence. A gateway serves it as one
// file at /streamweir.js, and its type declarations at /streamweir.d.ts.

import { Accumulator, RunAccumulator } from "./client/accumulator.js";
import { GatewayTransport, StreamweirError, buildQueryString } from "./client/gateway.js";
import { Session } from "./client/session.js";
import { SSEParser } from "./client/sse.js";
import { RESPONSE_STREAM, RUN_STREAM, attachStream, startStream } from "./client/stream.js";

export { Accumulator, RunAccumulator, SSEParser, StreamweirError };

// `GatewayTransport` strips one `/v1` suffix, which must not be that of a mount prefix.
const DEFAULT_URL = import.meta.url.startsWith("http")
  ? new URL("v1", import.meta.url)
  : "http://127.0.0.1:8000";

export class Client {
  #gateway;

  constructor({ url = DEFAULT_URL, apiKey } = {}) {
    this.#gateway = new GatewayTransport(url, apiKey);
  }

  stream(request, options) {
    const body = { ...request, format: "events" };
    return startStream(this.#gateway, RESPONSE_STREAM, "v1/stream", body, options);
  }

  attach(idOrUrl, options) {
    return attachStream(this.#gateway, RESPONSE_STREAM, idOrUrl, options);
  }

  attachRun(idOrUrl, options) {
    return attachStream(this.#gateway, RUN_STREAM, idOrUrl, options);
  }

  async models() {
    return (await this.#gateway.requestJson("GET", "v1/models")).data;
  }

  async createSession(options) {
    return this.session((await this.#gateway.requestJson("POST", "v1/sessions", options)).id);
  }

  session(id) {
    return new Session(this.#gateway, id);
  }

  sessions(query = {}) {
    return this.#gateway.requestJson("GET", `v1/sessions${buildQueryString(query)}`);
  }
}
