// Incremental server-sent events parser. The output does not depend on chunk boundaries.

export class SSEParser {
  lastEventId = "";
  #decoder = new TextDecoder();
  #isAfterCarriageReturn = false;
  #partialLine = "";
  #dataLines = [];
  #eventType = "";
  #pendingEventId = "";
  #retryField = {};

  feed(bytes) {
    return this.#parseText(this.#decoder.decode(bytes, { stream: true }));
  }

  close() {
    this.#isAfterCarriageReturn = false;
    return this.#parseText(`${this.#decoder.decode()}\n\n`);
  }

  #parseText(text) {
    if (!text) return [];
    const lines = (this.#isAfterCarriageReturn && text[0] === "\n" ? text.slice(1) : text).split(
      /\r\n?|\n/,
    );
    this.#isAfterCarriageReturn = text.endsWith("\r");
    // Only `text` is scanned for line breaks, so a long line in small chunks takes linear time.
    lines[0] = this.#partialLine + lines[0];
    this.#partialLine = lines.pop();
    const events = [];
    for (const line of lines) line ? this.#parseField(line) : this.#dispatchEvent(events);
    return events;
  }

  #parseField(line) {
    const colonIndex = line.indexOf(":");
    const field = colonIndex < 0 ? line : line.slice(0, colonIndex);
    const value = line.slice(field.length + (line[field.length + 1] === " " ? 2 : 1));
    if (field === "data") this.#dataLines.push(value);
    else if (field === "event") this.#eventType = value;
    else if (field === "id" && !value.includes("\0")) this.#pendingEventId = value;
    else if (field === "retry" && /^[0-9]+$/.test(value)) {
      this.#retryField = { retry: Number(value) };
    }
  }

  #dispatchEvent(events) {
    const id = (this.lastEventId = this.#pendingEventId);
    const event = this.#eventType || "message";
    if (this.#dataLines.length) {
      events.push({ data: this.#dataLines.join("\n"), event, id, ...this.#retryField });
    }
    this.#dataLines = [];
    this.#eventType = "";
  }
}
