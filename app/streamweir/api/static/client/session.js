// Client for the routes of one session.

import { RUN_STREAM, startStream } from "./stream.js";

export class Session {
  #gateway;
  #path;

  constructor(gateway, id) {
    this.id = id;
    this.#gateway = gateway;
    this.#path = `v1/sessions/${encodeURIComponent(id)}`;
  }

  prompt(input, options) {
    return this.#startRun("prompt", toPromptRequest(input), options);
  }

  toolResults(input, options) {
    return this.#startRun(
      "tool-results",
      Array.isArray(input) ? { results: input } : input,
      options,
    );
  }

  steer(input) {
    return this.#queueMessage("steer", input);
  }

  followUp(input) {
    return this.#queueMessage("followUp", input);
  }

  abort() {
    return this.#gateway.requestJson("POST", `${this.#path}/abort`);
  }

  compact(request = {}) {
    return this.#gateway.requestJson("POST", `${this.#path}/compact`, request);
  }

  get() {
    return this.#gateway.requestJson("GET", this.#path);
  }

  update(changes) {
    return this.#gateway.requestJson("PATCH", this.#path, changes);
  }

  delete() {
    return this.#gateway.requestJson("DELETE", this.#path);
  }

  #startRun(action, body, options) {
    const path = `${this.#path}/${action}`;
    // Force `fetch`: EventSource cannot POST, and no route starts a run without streaming it.
    return startStream(this.#gateway, RUN_STREAM, path, body, { ...options, transport: "fetch" });
  }

  async #queueMessage(mode, input) {
    const body = JSON.stringify({ ...toPromptRequest(input), mode });
    const response = await this.#gateway.sendRequest("POST", `${this.#path}/prompt`, { body });
    if (response.status === 202) return (await response.json()).id;
    // No run was active, so the message started one. Only the run's id is needed, not its events.
    await response.body.cancel();
    return response.headers.get("x-stream-id");
  }
}

const toPromptRequest = (input) => (typeof input === "string" ? { prompt: input } : input);
