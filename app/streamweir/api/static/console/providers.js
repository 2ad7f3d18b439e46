// Each provider's health, which the gateway derives from recent attempts.

import { createElement } from "../playground/dom.js";
import { fetchAdminJson } from "./admin-client.js";
import {
  createBadge,
  createEmptyState,
  createIncompleteNotice,
  createLink,
  createName,
  createNote,
  createTable,
} from "./components.js";
import {
  ABSENT_VALUE,
  formatCount,
  formatPercentage,
  formatQuantity,
  formatTime,
} from "./format.js";
import { setPatchKey } from "./patch.js";

// In the order of the list.
const STATUS_BADGES = {
  failing: ["error", "Failing"],
  degraded: ["warning", "Degraded"],
  healthy: ["success", "Healthy"],
  idle: ["neutral", "Idle"],
};
const UNAVAILABILITY_TEXTS = {
  cooldown: "is tried last until",
  exhausted: "has used up its rate limit until",
};
const FAILURE_COLUMNS = [
  { label: "Time", className: "time", render: (failure) => formatTime(failure.at) },
  {
    label: "Model",
    className: "wide",
    render: ({ model }) => createLink("requests", { model }, createName(model)),
  },
  { label: "Error", render: (failure) => failure.code },
  { label: "Provider status", render: (failure) => failure.status?.toString() ?? ABSENT_VALUE },
  {
    label: "Provider request id",
    className: "wide",
    render: (failure) => createName(failure.requestId),
  },
];

export const providersView = {
  title: "Providers",
  refreshIntervalMs: 5000,

  fetchData: (route, signal) => fetchAdminJson("providers", { signal }),

  render({ data, isComplete }) {
    if (!data.length) {
      const text =
        "Set a provider's API key in the gateway's environment, or add the provider to streamweir.toml.";
      return [createEmptyState("No providers", createElement("p", {}, text))];
    }
    const getRank = (provider) => Object.keys(STATUS_BADGES).indexOf(provider.status);
    const cards = data
      .toSorted((first, second) => getRank(first) - getRank(second))
      .map(createProviderCard);
    return [
      !isComplete && createIncompleteNotice(),
      createNote("From the attempts of the last 15 minutes. The gateway sends no test requests."),
      setPatchKey("providers", createElement("div.providers", {}, ...cards)),
    ];
  },
};

function createProviderCard(provider) {
  const { name, api, status, unavailableModels } = provider;
  // The request log names a model as `provider/model`.
  const recentFailures = provider.recentFailures.map((failure) => ({
    ...failure,
    model: `${name}/${failure.model}`,
  }));
  const notices = unavailableModels.map(({ model, reason, until }) =>
    createElement(
      "p.notice",
      {},
      createElement("bdi", {}, model),
      ` ${UNAVAILABILITY_TEXTS[reason]} ${formatTime(until)}.`,
    ),
  );
  const failures = createElement(
    "details",
    {},
    createElement("summary", {}, "Recent failures"),
    createTable({
      label: `Recent failures of ${name}`,
      columns: FAILURE_COLUMNS,
      rows: recentFailures,
    }),
  );
  const card = createElement(
    "section.card",
    { ariaLabel: name },
    createElement(
      "header",
      {},
      createElement("h3", {}, createName(name)),
      createBadge(...STATUS_BADGES[status]),
      api !== name && createElement("span.muted", {}, api),
      createNote(describeAttempts(provider)),
    ),
    ...notices,
    recentFailures.length > 0 && setPatchKey("failures", failures),
  );
  return setPatchKey(name, card);
}

function describeAttempts({ attemptCount, failureCount }) {
  if (!attemptCount) return "No recent attempts";
  const attempts = formatQuantity(attemptCount, "attempt");
  if (!failureCount) return `${attempts}, none failed`;
  return `${attempts}, ${formatCount(failureCount)} failed (${formatPercentage(failureCount / attemptCount)})`;
}
