// A JSON value of any size that survives a reload. It is written to `sessionStorage` synchronously,
// so that a write during `pagehide` is kept. Strings that do not fit are replaced by references.

import { generateId } from "./dom.js";
import { deleteString, readString, writeString } from "./overflow-store.js";
import { loadStoredValue, storeValue } from "./storage.js";

// Browsers allow 2.5 to 5 million characters for all values together.
const MAX_INLINE_CHARACTERS = 1_000_000;
const MIN_OVERFLOW_LENGTH = 500;
// The arguments of a tool call are stored too, so this must not be a plausible field name.
const REFERENCE_KEY = "\0overflowId";
const MISSING_TEXT = "[The browser did not keep this content.]";

export class StoredState {
  #name;
  // By string, its record: `id`, `isStored`, and the `writePromise` if this page wrote it.
  #records = new Map();
  #isInlinePartStored = true;

  constructor(name) {
    this.#name = name;
  }

  /** Whether a reload would now restore the whole value. */
  get isSaved() {
    return (
      this.#isInlinePartStored && [...this.#records.values()].every(({ isStored }) => isStored)
    );
  }

  load() {
    return this.#resolveReferences(loadStoredValue(this.#name));
  }

  /** Strings that are earlier in `value` have priority for `sessionStorage`. */
  save(value) {
    const previousRecords = this.#records;
    this.#records = new Map();
    let inlineLength = 0;
    const replaceString = (_, member) => {
      if (typeof member !== "string") return member;
      const fits = inlineLength + member.length <= MAX_INLINE_CHARACTERS;
      if (fits || member.length < MIN_OVERFLOW_LENGTH) {
        inlineLength += member.length;
        return member;
      }
      const record =
        this.#records.get(member) ?? previousRecords.get(member) ?? createRecord(member);
      this.#records.set(member, record);
      return { [REFERENCE_KEY]: record.id };
    };
    this.#isInlinePartStored = storeValue(this.#name, value, replaceString);
    // A record from an earlier page load is left to expire, because a duplicated tab may share it.
    for (const [text, { id, writePromise }] of previousRecords) {
      if (!this.#records.has(text)) writePromise?.then(() => deleteString(id)).catch(() => {});
    }
  }

  async #resolveReferences(value) {
    if (!value || typeof value !== "object") return value;
    if (value[REFERENCE_KEY]) {
      const text = await readString(value[REFERENCE_KEY]).catch(() => undefined);
      if (text) this.#records.set(text, { id: value[REFERENCE_KEY], isStored: true });
      return text ?? MISSING_TEXT;
    }
    for (const [key, member] of Object.entries(value)) {
      value[key] = await this.#resolveReferences(member);
    }
    // A file with invalid `data` would fail every later request.
    return value.data === MISSING_TEXT ? { type: "text", text: MISSING_TEXT } : value;
  }
}

function createRecord(text) {
  const record = { id: generateId(), isStored: false };
  record.writePromise = writeString(record.id, text).then(
    () => (record.isStored = true),
    () => {},
  );
  return record;
}
