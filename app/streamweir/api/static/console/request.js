// One logged request, with its attempts on a timeline.

import { createElement } from "../playground/dom.js";
import { createErrorMessage, renderError } from "../playground/errors.js";
import { fetchAdminJson } from "./admin-client.js";
import { createLegend, setCssVariables } from "./chart.js";
import { createBadge, createDefinitionList, createLink, createNote } from "./components.js";
import { formatCost, formatCount, formatDuration, formatFullTime } from "./format.js";
import { createOutcomeBadge, getCost, getDurationMs, getRequestListHref } from "./requests.js";

const LEGEND_ITEMS = [
  { label: "Waiting", className: "waiting" },
  { label: "Streaming", className: "streaming" },
];

const createCode = (text) => text && createElement("code", {}, text);
const createText = (text) => text && createElement("bdi", {}, text);
const createFilterLink = (name, value) =>
  value && createLink("requests", { [name]: value }, createText(value));
const createSection = (title, ...children) =>
  createElement(
    "section",
    {},
    createElement("header.section-header", {}, createElement("h3", {}, title)),
    ...children,
  );

export const requestView = {
  title: "Request",

  fetchData: ({ id }, signal) => fetchAdminJson(`requests/${encodeURIComponent(id)}`, { signal }),

  render(request) {
    const { error, warnings, attempts } = request;
    const warningMessages = warnings.map((warning) =>
      createElement("p.notice", {}, ...renderError({ text: warning })),
    );
    return [
      createElement("a.back-link", { href: getRequestListHref() }, "Back to the list"),
      error && createErrorMessage({ text: error.message, code: error.code }),
      createElement("section.card", { ariaLabel: "Summary" }, createSummary(request)),
      warnings.length > 0 && createSection("Warnings", ...warningMessages),
      createSection(
        "Attempts",
        attempts.length ? createTimeline(request) : createNote("No provider was called."),
      ),
    ];
  },
};

function createSummary(request) {
  const { usage, tags, model, requestedModel } = request;
  const tokenCounts = {
    input: usage.input,
    output: usage.output,
    "cache read": usage.cacheRead,
    "cache write": usage.cacheWrite,
  };
  return createDefinitionList({
    Outcome: createOutcomeBadge(request.outcome),
    Time: formatFullTime(request.time),
    Model: createFilterLink("model", model),
    "Requested model": requestedModel !== model && createFilterLink("model", requestedModel),
    Key: createFilterLink("key", request.key),
    User: createFilterLink("user", request.user),
    Tags:
      tags.length > 0 &&
      createElement("span.tags", {}, ...tags.map((tag) => createFilterLink("tag", tag))),
    "First token": formatDuration(request.firstContentMs),
    Duration: formatDuration(getDurationMs(request)),
    Cost: formatCost(getCost(request)),
    Tokens: Object.entries(tokenCounts)
      .filter(([, count]) => count)
      .map(([kind, count]) => `${formatCount(count)}\u00a0${kind}`)
      .join(", "),
    "Stop reason": createText(request.stopReason),
    Route: createCode(request.route),
    "HTTP status": request.status?.toString(),
    "Request id": createCode(request.id),
    "Stream id": createCode(request.streamId),
  });
}

function createTimeline({ attempts, totalMs }) {
  const axisLimitMs = Math.max(
    1,
    totalMs,
    ...attempts.map(({ startMs, durationMs }) => startMs + durationMs),
  );
  const ticks = [0, axisLimitMs / 2, axisLimitMs].map((offsetMs) =>
    createElement("span", {}, formatDuration(offsetMs)),
  );
  return createElement(
    "div.card.timeline",
    {},
    createElement("div.time-axis", { ariaHidden: "true" }, ...ticks),
    createElement(
      "ol",
      { ariaLabel: "Attempts" },
      ...attempts.map((attempt, index) => createAttempt(attempt, index, axisLimitMs)),
    ),
    createLegend(LEGEND_ITEMS),
  );
}

function createAttempt(attempt, index, axisLimitMs) {
  const { startMs, durationMs, firstContentMs, error } = attempt;
  // `aborted` is a cancelled request or a hedge that lost, which is not the provider's failure.
  const severity = error ? (error.code === "aborted" ? "neutral" : "error") : "success";
  const waitingMs = firstContentMs === undefined ? durationMs : firstContentMs - startMs;
  const bar = setCssVariables(createElement(`i.${severity}`), {
    start: startMs / axisLimitMs,
    ratio: durationMs / axisLimitMs,
    waiting: durationMs ? waitingMs / durationMs : 0,
  });
  return createElement(
    "li",
    {},
    createElement(
      "h4",
      {},
      `${index + 1}. `,
      createText(attempt.model),
      " ",
      createBadge(severity, error?.code ?? "OK"),
    ),
    createElement("div.track", { ariaHidden: "true" }, bar),
    createDefinitionList({
      "Started at": formatDuration(startMs),
      "First token at": formatDuration(firstContentMs),
      Duration: formatDuration(durationMs),
      "Provider status": attempt.providerStatus?.toString(),
      "Provider request id": createCode(attempt.providerRequestId),
      Tokens: attempt.totalTokens && formatCount(attempt.totalTokens),
      Cost: formatCost(attempt.cost),
    }),
    severity === "error" && createErrorMessage({ text: error.message }),
  );
}
