// Elements that several views use.

import { createElement } from "../playground/dom.js";
import { ABSENT_VALUE } from "./format.js";
import { setPatchKey } from "./patch.js";
import { buildHref } from "./router.js";

/** Untrusted text on one line. `bdi` keeps it from reordering the text around it. */
export const createName = (text) =>
  text ? createElement("bdi.name", { title: text }, text) : ABSENT_VALUE;

export const createLink = (path, query, ...children) =>
  createElement("a", { href: buildHref(path, query) }, ...children);

/** `severity` is `success`, `warning`, `error` or `neutral`. */
export const createBadge = (severity, text) => createElement(`span.badge.${severity}`, {}, text);

export const createNote = (...children) => createElement("p.note", {}, ...children);

export const createRowButton = (label, subject, onclick) =>
  createElement(
    "button.small",
    { type: "button", ariaLabel: `${label} ${subject}`, onclick },
    label,
  );

export const createEmptyState = (title, ...children) =>
  createElement("section.empty-state", {}, createElement("h3", {}, title), ...children);

export const createPlaygroundLink = () =>
  createElement("a.button", { href: "./" }, "Open the playground");

export const createIncompleteNotice = () =>
  createElement("p.notice", {}, "A replica or Valkey did not respond, so this may be incomplete.");

/** Omits the entries whose value is absent. */
export function createDefinitionList(entries) {
  const items = Object.entries(entries)
    .filter(([, value]) => value && value !== ABSENT_VALUE)
    .map(([term, value]) =>
      createElement("div", {}, createElement("dt", {}, term), createElement("dd", {}, value)),
    );
  return createElement("dl", {}, ...items);
}

/**
 * A column is `{ label, render(row), className?, header?, ariaSort? }`, and the first one heads
 * its row. The roles are explicit because the narrow layout changes the elements' `display`.
 */
export function createTable({ label, columns, rows, getRowKey, className = "stacked" }) {
  const headers = columns.map(({ label, header = label, className = "", ariaSort }) =>
    createElement("th", { role: "columnheader", scope: "col", className, ariaSort }, header),
  );
  const createCell = (row, { label, render, className = "" }, index) => {
    const properties = index ? { role: "cell" } : { role: "rowheader", scope: "row" };
    const cell = createElement(
      index ? "td" : "th",
      { ...properties, className },
      ...[render(row)].flat(),
    );
    cell.dataset.label = label;
    if (cell.textContent === ABSENT_VALUE) cell.classList.add("absent");
    return cell;
  };
  const createRow = (cells) => createElement("tr", { role: "row" }, ...cells);
  const bodyRows = rows.map((row, rowIndex) =>
    setPatchKey(
      getRowKey?.(row) ?? rowIndex,
      createRow(columns.map((column, index) => createCell(row, column, index))),
    ),
  );
  const table = createElement(
    "table",
    { role: "table", ariaLabel: label, className },
    createElement("thead", {}, createRow(headers)),
    createElement("tbody", {}, ...bodyRows),
  );
  return setPatchKey(label, table);
}

/** Links to the adjacent pages of a list. `query.cursors` has the cursors of the pages so far. */
export function createPager(path, query, nextCursor, summary) {
  const { cursors } = query;
  const createPageLink = (label, pageCursors) => {
    const href = buildHref(path, { ...query, cursors: pageCursors });
    return setPatchKey(label, createElement("a.button", { href }, label));
  };
  const pager = createElement(
    "nav.pager",
    { ariaLabel: "Pages" },
    createNote(cursors.length || nextCursor ? `Page ${cursors.length + 1} · ${summary}` : summary),
    cursors.length > 0 && createPageLink("Previous", cursors.slice(0, -1)),
    nextCursor && createPageLink("Next", [...cursors, nextCursor]),
  );
  return setPatchKey("pager", pager);
}

export const createField = (label, control) => createElement("label", {}, label, control);

export const createTextInput = (name, properties) =>
  createElement("input", {
    name,
    spellcheck: false,
    autocapitalize: "off",
    autocomplete: "off",
    ...properties,
  });

/** Submits its form on Enter, and when it is cleared. */
export const createNameFilter = (name, properties) =>
  createTextInput(name, {
    type: "search",
    oninput: ({ target }) => target.value || target.form.requestSubmit(),
    ...properties,
  });

/** `labelsByValue` gives the options. */
export function createSelect(name, labelsByValue) {
  const options = Object.entries(labelsByValue).map(([value, label]) => new Option(label, value));
  return createElement("select", { name }, ...options);
}
