// Stores in IndexedDB the strings that do not fit in `sessionStorage`. IndexedDB outlives the tab,
// so each string is encrypted with a key that only the tab's `sessionStorage` has.

import { STORAGE_PREFIX } from "./storage.js";

const STORE_NAME = "strings";
const KEY_ITEM_NAME = `${STORAGE_PREFIX}overflow-key`;
// A record expires this long after the last page load that read it.
const RETENTION_MS = 7 * 24 * 3600 * 1000;
const NONCE_BYTES = 12;

let databasePromise;

export async function writeString(id, text) {
  const iv = crypto.getRandomValues(new Uint8Array(NONCE_BYTES));
  const bytes = new TextEncoder().encode(text);
  // `crypto.subtle` is unavailable on insecure (plain HTTP) origins.
  const data = crypto.subtle
    ? await crypto.subtle.encrypt({ name: "AES-GCM", iv }, await loadKey(), bytes)
    : bytes;
  await runTransaction((store) => store.put({ iv, data, usedAt: Date.now() }, id));
}

/** Rejects if the record is missing. */
export async function readString(id) {
  const { iv, data } = await runTransaction((store) => store.get(id));
  runTransaction((store) => store.put({ iv, data, usedAt: Date.now() }, id)).catch(() => {});
  const bytes = crypto.subtle
    ? await crypto.subtle.decrypt({ name: "AES-GCM", iv }, await loadKey(), data)
    : data;
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
}

export const deleteString = (id) => runTransaction((store) => store.delete(id));

export function deleteExpiredStrings() {
  return runTransaction((store) => {
    const range = IDBKeyRange.upperBound(Date.now() - RETENTION_MS);
    const request = store.index("usedAt").getAllKeys(range);
    request.onsuccess = () => request.result.forEach((id) => store.delete(id));
    return request;
  });
}

function loadKey() {
  sessionStorage[KEY_ITEM_NAME] ??= crypto.getRandomValues(new Uint8Array(32)).join();
  const keyBytes = Uint8Array.from(sessionStorage[KEY_ITEM_NAME].split(","));
  return crypto.subtle.importKey("raw", keyBytes, "AES-GCM", false, ["encrypt", "decrypt"]);
}

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("streamweir");
    request.onupgradeneeded = () =>
      request.result.createObjectStore(STORE_NAME).createIndex("usedAt", "usedAt");
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** Resolves with the result of `createRequest(store)`, once the transaction has committed. */
async function runTransaction(createRequest) {
  const database = await (databasePromise ??= openDatabase());
  const transaction = database.transaction(STORE_NAME, "readwrite");
  const request = createRequest(transaction.objectStore(STORE_NAME));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}
