// The raw event pane. It keeps the last `MAX_ROWS` rows, and serializes an event only when its row
// is expanded.

import { createElement, enableAutoScroll, throttleToAnimationFrame, truncateText } from "./dom.js";

const MAX_ROWS = 400;
const PREVIEW_LENGTH = 80;
// The base64 `data` of a file can be megabytes long.
const MAX_FILE_DATA_LENGTH = 400;

export class EventLog {
  #rows = createElement("div.event-rows");
  #pendingRowFactories = [];
  #getLaneLabel;
  #scheduleRender = throttleToAnimationFrame(() => this.#render());

  /** `getLaneLabel(lane)` returns the row prefix that identifies a lane when there are two. */
  constructor(pane, getLaneLabel) {
    this.#getLaneLabel = getLaneLabel;
    pane.append(this.#rows);
    pane.onkeydown = handleArrowKey;
    enableAutoScroll(pane, this.#rows);
  }

  addEvent(lane, id, event) {
    this.#enqueueRow(() => createEventRow(this.#getLaneLabel(lane), id, event));
  }

  addNotice(lane, text) {
    this.#enqueueRow(() =>
      createElement("p.notice", {}, `${this.#getLaneLabel(lane)} ${text}`.trim()),
    );
  }

  clear() {
    this.#pendingRowFactories = [];
    this.#rows.replaceChildren();
  }

  #enqueueRow(createRow) {
    this.#pendingRowFactories.push(createRow);
    this.#scheduleRender();
  }

  #render() {
    this.#rows.append(
      ...this.#pendingRowFactories.slice(-MAX_ROWS).map((createRow) => createRow()),
    );
    this.#pendingRowFactories = [];
    let excessRowCount = this.#rows.childElementCount - MAX_ROWS;
    while (excessRowCount-- > 0) this.#rows.firstChild.remove();
  }
}

function createEventRow(label, id, event) {
  const { type, ...fields } = event.assistantMessageEvent ?? event;
  const preview =
    fields.delta ??
    fields.reason ??
    fields.status ??
    fields.name ??
    fields.model ??
    fields.blockType ??
    fields.citation?.url ??
    fields.message?.role;
  const summary = createElement(
    "summary",
    {},
    createElement("span.sequence-number", {}, label + parseInt(id.split(":")[1])),
    createElement(type.endsWith("_delta") ? "span" : "b", {}, type),
    preview && createElement("span.preview", {}, JSON.stringify(preview.slice(0, PREVIEW_LENGTH))),
  );
  const row = createElement("details", {}, summary);
  // There can be hundreds of rows, so they are excluded from the tab order. Arrow keys move focus.
  summary.tabIndex = -1;
  row.ontoggle = () => {
    row.ontoggle = null;
    const json = JSON.stringify(event, truncateFileData, 2);
    row.append(createElement("pre", {}, `id: ${id}\ndata: ${json}`));
  };
  return row;
}

function truncateFileData(_, value) {
  const isFile = value?.mimeType && typeof value.data === "string";
  return isFile ? { ...value, data: truncateText(value.data, MAX_FILE_DATA_LENGTH) } : value;
}

function handleArrowKey(event) {
  const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!offset) return;
  event.preventDefault();
  const rows = [...event.currentTarget.querySelectorAll("summary")];
  const index = rows.indexOf(event.target);
  rows[index < 0 ? rows.length - 1 : index + offset]?.focus();
}
