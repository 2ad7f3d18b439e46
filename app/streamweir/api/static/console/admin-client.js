// Requests to `/admin`. The admin key is sent only in the `Authorization` header.

import { loadStoredValue, storeValue } from "../playground/storage.js";
import { encodeQuery } from "./router.js";

const TIMEOUT_MS = 30_000;

let adminKey = loadStoredValue("adminKey");

export const hasAdminKey = () => Boolean(adminKey);

export function setAdminKey(key) {
  adminKey = key;
  storeValue("adminKey", key);
}

export const isAccessError = (error) => error.status === 401 || error.status === 403;

/** Returns the `Response`, or throws an error with the wire's `code` and the HTTP `status`. */
export async function sendAdminRequest(path, options = {}) {
  const { method, query = {}, body, signal, key = adminKey } = options;
  // The URL is relative, so that it also resolves under a mount prefix.
  const response = await fetch(`admin/${path}${encodeQuery(query)}`, {
    method,
    signal: AbortSignal.any([AbortSignal.timeout(TIMEOUT_MS), ...(signal ? [signal] : [])]),
    cache: "no-store",
    headers: {
      ...(key && { authorization: `Bearer ${key}` }),
      ...(body && { "content-type": "application/json" }),
    },
    body: body && JSON.stringify(body),
  }).catch((error) => {
    throw error.name === "TimeoutError"
      ? new Error(`The gateway did not respond within ${TIMEOUT_MS / 1000} s.`)
      : error;
  });
  if (response.ok) return response;
  // A proxy's error page is not JSON.
  const error = (await response.json().catch(() => undefined))?.error;
  const message = error?.message ?? "The response is not the gateway's. Check the proxy before it.";
  throw Object.assign(new Error(message), { code: error?.code, status: response.status });
}

export async function fetchAdminJson(path, options) {
  return (await sendAdminRequest(path, options)).json();
}
