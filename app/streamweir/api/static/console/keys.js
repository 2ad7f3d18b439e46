// The list of keys, which is searched and paged by the gateway.

import { announceToScreenReader, createElement } from "../playground/dom.js";
import { fetchAdminJson, sendAdminRequest } from "./admin-client.js";
import {
  createBadge,
  createEmptyState,
  createLink,
  createName,
  createPager,
  createRowButton,
  createTable,
  createTextInput,
} from "./components.js";
import { confirmAction, showSecret } from "./dialogs.js";
import { formatCost, formatCount, formatExpiryTime, formatQuantity } from "./format.js";
import { buildKeyPath, openKeyEditor } from "./key-editor.js";
import { navigateTo } from "./router.js";

const PAGE_SIZE = 50;
const SEARCH_DELAY_MS = 200;
const STATUS_BADGES = {
  active: ["success", "Active"],
  expired: ["warning", "Expired"],
  shadowed: ["error", "Shadowed"],
};
const LIMIT_FORMATTERS = {
  usdPerDay: (dollars) => `${formatCost(dollars)}/day`,
  usdPerMonth: (dollars) => `${formatCost(dollars)}/month`,
  requestsPerMinute: (count) => `${formatCount(count)}\u00a0requests/min`,
  concurrentStreams: (count) => formatQuantity(count, "stream").replace(" ", "\u00a0"),
};

const createMutedText = (text) => createElement("span.muted", {}, text);
const COLUMNS = [
  {
    label: "Name",
    render: ({ name }) =>
      createLink("overview", { groupBy: "key", name, period: "30d" }, createName(name)),
  },
  { label: "Status", className: "outcome", render: renderStatus },
  {
    label: "Models",
    render: ({ models }) =>
      models?.length ? createName(models.join(", ")) : createMutedText(models ? "None" : "All"),
  },
  {
    label: "Expires",
    className: "time",
    render: ({ expiresAt }) => (expiresAt ? formatExpiryTime(expiresAt) : createMutedText("Never")),
  },
  { label: "Limits", className: "wide", render: renderLimits },
  { label: "Actions", className: "row-actions", render: renderActions },
];

let searchTimer;
const searchInput = createTextInput("search", {
  type: "search",
  ariaLabel: "Search keys",
  placeholder: "Search keys",
  oninput() {
    clearTimeout(searchTimer);
    searchTimer = setTimeout(applySearch, SEARCH_DELAY_MS);
  },
});

function applySearch() {
  searchTimer = undefined;
  if (searchInput.isConnected) navigateTo("keys", { search: searchInput.value }, { replace: true });
}

export const keysView = {
  title: "Keys",
  refreshIntervalMs: 15_000,
  toolbar: createElement(
    "div.toolbar",
    {},
    searchInput,
    createElement("button.primary", { onclick: () => openKeyEditor() }, "New key"),
  ),

  applyQuery({ search = "" }) {
    if (searchTimer === undefined) searchInput.value = search;
  },

  // The additional key shows whether there is a next page.
  fetchData: ({ query }, signal) =>
    fetchAdminJson("keys", {
      query: { search: query.search?.trim(), after: query.cursors.at(-1), limit: PAGE_SIZE + 1 },
      signal,
    }),

  render({ data, total }, { query }) {
    if (!total && query.search) return [createEmptyState("No key has this text in its name")];
    if (!total) {
      const text =
        "Give each application or person a key, to limit and track what it spends. A new key works without a restart.";
      return [createEmptyState("No keys yet", createElement("p", {}, text))];
    }
    // A shadowed key has the same name as a key of the configuration.
    const rows = data.slice(
      0,
      data[PAGE_SIZE]?.name === data[PAGE_SIZE - 1]?.name ? undefined : PAGE_SIZE,
    );
    const nextCursor = data.length > PAGE_SIZE && rows.at(-1).name;
    return [
      createTable({
        label: "Keys",
        columns: COLUMNS,
        rows,
        getRowKey: (key) => `${key.source}/${key.name}`,
      }),
      createPager("keys", query, nextCursor, formatQuantity(total, "key")),
    ];
  },
};

function renderStatus({ status, source }) {
  const detail =
    (source === "config" && "read-only") || (status === "shadowed" && "by a configured key");
  return [createBadge(...STATUS_BADGES[status]), " ", detail && createMutedText(detail)];
}

function renderLimits(key) {
  const limits = Object.entries(LIMIT_FORMATTERS)
    .filter(([name]) => key[name] !== undefined)
    .map(([name, format]) => format(key[name]));
  return limits.join(", ") || createMutedText("None");
}

function renderActions(key) {
  const { name, source, status } = key;
  if (source === "config") return createRowButton("View", name, () => openKeyEditor(key));
  return [
    status !== "shadowed" && createRowButton("Edit", name, () => openKeyEditor(key)),
    status === "active" && createRowButton("Rotate", name, () => confirmRotation(name)),
    createRowButton("Revoke", name, () => confirmRevocation(name)),
  ];
}

function confirmRotation(name) {
  confirmAction({
    title: `Rotate ${name}?`,
    text: "The current secret stops working, and you get a new one. The key keeps its settings, its sessions and its open streams.",
    label: "Rotate key",
    action: () => fetchAdminJson(`${buildKeyPath(name)}/rotate`, { method: "POST" }),
    onSuccess: showSecret,
  });
}

function confirmRevocation(name) {
  confirmAction({
    title: `Revoke ${name}?`,
    text: "The key stops working and its streams end. This cannot be undone. Its usage stays in the reports.",
    label: "Revoke key",
    action: () => sendAdminRequest(buildKeyPath(name), { method: "DELETE" }),
    onSuccess: () => announceToScreenReader(`The key ${name} is revoked.`),
  });
}
