// HTTP requests to one gateway. Error responses are thrown as `StreamweirError`.

/** An error response from the gateway, or a stream that ended without a terminal event. */
export class StreamweirError extends Error {
  name = "StreamweirError";

  constructor({ message, ...errorInfo }, cause) {
    super(message, cause && { cause });
    Object.assign(this, errorInfo);
  }
}

export class GatewayTransport {
  #baseUrl;
  #headers;

  constructor(url, apiKey) {
    // Accept a `url` without a scheme (`localhost:8000`) or with the `/v1` suffix that other SDKs
    // use.
    const rootUrl = String(url)
      .replace(/^[\w.-]+:\d/, "http://$&")
      .replace(/(\/v1)?\/?$/, "/");
    this.#baseUrl = new URL(rootUrl, globalThis.location?.href);
    // `Headers` validates its values, so a malformed `apiKey` throws here and is never retried.
    this.#headers = new Headers(apiKey ? { authorization: `Bearer ${apiKey.trim()}` } : {});
    this.#headers.set("content-type", "application/json");
  }

  resolveUrl(path) {
    return new URL(path, this.#baseUrl);
  }

  async sendRequest(method, path, { body, headers, signal }) {
    const response = await fetch(this.resolveUrl(path), {
      method,
      headers: { ...Object.fromEntries(this.#headers), ...headers },
      body,
      signal,
      // Chromium's HTTP cache would block a second request for a URL until the first one completes.
      cache: "no-store",
    });
    if (response.ok) return response;
    const { status } = response;
    const errorInfo = (await response.json().catch(() => null))?.error;
    const fallbackErrorInfo = {
      code: "unavailable",
      message: `HTTP ${status}`,
      retryable: status >= 500,
    };
    throw new StreamweirError({ ...(errorInfo?.code ? errorInfo : fallbackErrorInfo), status });
  }

  async requestJson(method, path, body) {
    const response = await this.sendRequest(method, path, { body: JSON.stringify(body) });
    return response.status === 204 ? undefined : response.json();
  }
}

export function buildQueryString(parameters) {
  const definedEntries = Object.entries(parameters).filter(([, value]) => value !== undefined);
  return definedEntries.length ? `?${new URLSearchParams(definedEntries)}` : "";
}

export function parseStreamUrl(url) {
  const { id, token } = Object.fromEntries(new URLSearchParams(url.split("?")[1]));
  return { id, token };
}
