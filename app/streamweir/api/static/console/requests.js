// The request log, with filters and paging.

import { createElement } from "../playground/dom.js";
import { fetchAdminJson } from "./admin-client.js";
import {
  createBadge,
  createEmptyState,
  createField,
  createLink,
  createName,
  createPager,
  createPlaygroundLink,
  createSelect,
  createTable,
  createTextInput,
} from "./components.js";
import {
  formatCost,
  formatDuration,
  formatTime,
  fromLocalInputValue,
  toLocalInputValue,
} from "./format.js";
import { buildHref, navigateTo } from "./router.js";

const PAGE_SIZE = 50;
const OUTCOMES = {
  ok: { label: "OK", severity: "success" },
  error: { label: "Error", severity: "error" },
  aborted: { label: "Aborted", severity: "neutral" },
  refused: { label: "Refused", severity: "warning" },
};
const OUTCOME_OPTIONS = {
  "": "Any",
  ...Object.fromEntries(Object.entries(OUTCOMES).map(([value, { label }]) => [value, label])),
  admitted: "Not refused",
};
const COLUMNS = [
  {
    label: "Time",
    className: "time",
    render: (request) => createLink(`requests/${request.sequence}`, {}, formatTime(request.time)),
  },
  { label: "Outcome", className: "outcome", render: renderOutcome },
  { label: "Model or route", className: "wide", render: renderModel },
  { label: "Key", render: (request) => createName(request.key) },
  { label: "User", render: (request) => createName(request.user) },
  {
    label: "First token",
    className: "number",
    render: (request) => formatDuration(request.firstContentMs),
  },
  {
    label: "Duration",
    className: "number",
    render: (request) => formatDuration(getDurationMs(request)),
  },
  { label: "Cost", className: "number", render: (request) => formatCost(getCost(request)) },
];

export function createOutcomeBadge(outcome) {
  const { severity = "neutral", label = outcome } = OUTCOMES[outcome] ?? {};
  return createBadge(severity, label);
}

// A refusal has zeros here, which are not measurements.
export const getDurationMs = ({ outcome, totalMs }) =>
  outcome === "refused" ? undefined : totalMs;
export const getCost = ({ outcome, cost }) => (outcome === "refused" ? undefined : cost);

/** The route identifies a request that was refused before its model was read. */
function renderModel({ model, route }) {
  return model || !route ? createName(model) : createElement("span.muted", {}, createName(route));
}

function renderOutcome({ outcome, error, attempts }) {
  const errorCode = outcome !== "aborted" && error?.code;
  const detail = errorCode || (attempts.length > 1 && `${attempts.length} attempts`);
  return [createOutcomeBadge(outcome), " ", detail && createElement("span.muted", {}, detail)];
}

const createTimeInput = (name) =>
  createElement("input", { name, type: "datetime-local", max: "9998-12-31T23:59" });
const moreFilters = createElement(
  "details",
  {},
  createElement("summary", {}, "More filters"),
  createElement(
    "div.filters",
    {},
    createField("Request or stream id", createTextInput("id")),
    createField("Tag", createTextInput("tag")),
    createField("Error code", createTextInput("code")),
    createField(
      "HTTP status",
      createElement("input", { name: "status", type: "number", min: 100, max: 599 }),
    ),
    createField("From", createTimeInput("since")),
    createField("Until", createTimeInput("until")),
  ),
);
const toolbar = createElement(
  "form.filter-form",
  { role: "search", ariaLabel: "Filters", onsubmit: applyFilters },
  createElement(
    "div.filters",
    {},
    createField("Outcome", createSelect("outcome", OUTCOME_OPTIONS)),
    createField("Model", createTextInput("model")),
    createField("Key", createTextInput("key")),
    createField("User", createTextInput("user")),
  ),
  moreFilters,
  createElement(
    "div.actions",
    {},
    createElement(
      "a.button.text-button",
      { href: buildHref("requests"), onclick: () => toolbar.reset() },
      "Clear",
    ),
    createElement("button.primary", {}, "Filter"),
  ),
);
const filterControls = [...toolbar.querySelectorAll("[name]")];
const isTimeInput = (control) => control.type === "datetime-local";
const pickFilters = (query) =>
  Object.fromEntries(filterControls.map(({ name }) => [name, query[name]]));

let appliedFilters;
let listQuery = {};

/** The URL of the list as it was last shown. */
export const getRequestListHref = () => buildHref("requests", listQuery);

function applyFilters(event) {
  event.preventDefault();
  const entries = filterControls.map((control) => [
    control.name,
    isTimeInput(control) ? fromLocalInputValue(control.value) : control.value.trim(),
  ]);
  navigateTo("requests", Object.fromEntries(entries));
}

export const requestsView = {
  title: "Requests",
  toolbar,

  applyQuery(query) {
    listQuery = query;
    // Paging and opening a request keep filters that were typed but not yet applied.
    const filters = JSON.stringify(pickFilters(query));
    if (filters === appliedFilters) return;
    appliedFilters = filters;
    for (const control of filterControls) {
      const value = query[control.name];
      control.value = isTimeInput(control) ? toLocalInputValue(value) : (value ?? "");
      if (value && moreFilters.contains(control)) moreFilters.open = true;
    }
  },

  fetchData: ({ query }, signal) =>
    fetchAdminJson("requests", {
      query: { ...pickFilters(query), cursor: query.cursors.at(-1), limit: PAGE_SIZE },
      signal,
    }),

  render({ data, nextCursor }, { query }) {
    const pager = createPager("requests", query, nextCursor, "Newest first, in local time");
    if (data.length) {
      return [
        createTable({
          label: "Requests",
          columns: COLUMNS,
          rows: data,
          getRowKey: (request) => request.sequence,
        }),
        pager,
      ];
    }
    if (nextCursor || query.cursors.length)
      return [createEmptyState("No requests on this page"), pager];
    if (Object.values(pickFilters(query)).some(Boolean)) {
      const text = "A filter matches a whole name, not a part of it.";
      return [createEmptyState("No requests match these filters", createElement("p", {}, text))];
    }
    const text =
      "Each request is logged when it ends, with its attempts, timings and cost. Prompts and answers are not stored.";
    return [
      createEmptyState("No requests yet", createElement("p", {}, text), createPlaygroundLink()),
    ];
  },
};
