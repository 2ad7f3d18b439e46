// The live streams of all replicas.

import { announceToScreenReader, createElement } from "../playground/dom.js";
import { fetchAdminJson, sendAdminRequest } from "./admin-client.js";
import {
  createEmptyState,
  createIncompleteNotice,
  createName,
  createPager,
  createPlaygroundLink,
  createRowButton,
  createTable,
  createNameFilter,
} from "./components.js";
import { confirmAction } from "./dialogs.js";
import { formatCount, formatElapsedTime, formatQuantity } from "./format.js";
import { navigateTo } from "./router.js";

const PAGE_SIZE = 50;
const KIND_LABELS = { response: "Response", run: "Session run", embeddings: "Embeddings" };
const COLUMNS = [
  { label: "Model", className: "wide", render: (stream) => createName(stream.model) },
  { label: "Key", render: (stream) => createName(stream.key) },
  { label: "User", render: (stream) => createName(stream.user) },
  { label: "Kind", render: (stream) => KIND_LABELS[stream.kind] ?? stream.kind },
  { label: "Replica", render: (stream) => createName(stream.replica) },
  {
    label: "Elapsed",
    className: "number",
    render: (stream) => formatElapsedTime(Date.now() - Date.parse(stream.startedAt)),
  },
  {
    label: "Actions",
    className: "row-actions",
    render: (stream) =>
      createRowButton("Cancel", `stream ${stream.id}`, () => confirmCancellation(stream)),
  },
];

const keyInput = createNameFilter("key", {
  ariaLabel: "Show one key",
  placeholder: "Show one key",
});

export const streamsView = {
  title: "Live streams",
  refreshIntervalMs: 2000,
  toolbar: createElement(
    "form.toolbar",
    {
      onsubmit(event) {
        event.preventDefault();
        navigateTo("streams", { key: keyInput.value.trim() });
      },
    },
    keyInput,
  ),

  applyQuery({ key = "" }) {
    if (keyInput.defaultValue !== key) keyInput.value = keyInput.defaultValue = key;
  },

  fetchData: ({ query }, signal) =>
    fetchAdminJson("streams", { query: { key: query.key }, signal }),

  render({ data, total, isComplete }, { query }) {
    const notice = !isComplete && createIncompleteNotice();
    if (!data.length) {
      const title = query.key ? "This key has no live streams" : "No live streams";
      const text = "A response or a session run is listed here while it is being generated.";
      return [
        notice,
        createEmptyState(title, createElement("p", {}, text), createPlaygroundLink()),
      ];
    }
    // The gateway does not page this list. Rendering all of it every 2 s would block input.
    const lastPageIndex = Math.floor((data.length - 1) / PAGE_SIZE);
    const cursors = query.cursors.slice(0, lastPageIndex);
    const endIndex = (cursors.length + 1) * PAGE_SIZE;
    const rows = data.slice(endIndex - PAGE_SIZE, endIndex);
    const count = formatQuantity(total, "stream");
    const summary =
      total > data.length ? `The newest ${formatCount(data.length)} of ${count}` : count;
    return [
      notice,
      createTable({ label: "Live streams", columns: COLUMNS, rows, getRowKey: ({ id }) => id }),
      createPager("streams", { ...query, cursors }, endIndex < data.length && endIndex, summary),
    ];
  },
};

// Rows move as streams start and end, so the dialog names the stream that was chosen.
function confirmCancellation({ id, model, key }) {
  confirmAction({
    title: "Cancel this stream?",
    text: [
      "The stream from ",
      createElement("bdi", {}, model),
      key ? ` for ${key}` : "",
      " ends with an error. The tokens so far are billed.",
    ],
    label: "Cancel stream",
    action: () =>
      sendAdminRequest(`streams/${encodeURIComponent(id)}`, { method: "DELETE" }).catch((error) => {
        // A 404 means that the stream has already ended.
        if (error.status !== 404) throw error;
      }),
    onSuccess: () => announceToScreenReader("The stream has ended."),
  });
}
