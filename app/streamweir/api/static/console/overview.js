// Spending, requests, errors and first-token time: over time, and by key, model or user.

import { createElement, getElement } from "../playground/dom.js";
import { createErrorEntry, renderError } from "../playground/errors.js";
import { fetchAdminJson, sendAdminRequest } from "./admin-client.js";
import { createChart, setCssVariables } from "./chart.js";
import {
  createEmptyState,
  createLink,
  createName,
  createNote,
  createPlaygroundLink,
  createTable,
  createNameFilter,
} from "./components.js";
import {
  formatCompactCount,
  formatCost,
  formatCount,
  formatDuration,
  formatPercentage,
  formatQuantity,
} from "./format.js";
import { setPatchKey } from "./patch.js";
import { buildHref, navigateTo, parseRoute } from "./router.js";

const PERIODS = { "24h": "24 hours", "7d": "7 days", "30d": "30 days", "90d": "90 days" };
const DIMENSIONS = { key: "Key", model: "Model", user: "User" };
const GROUP_LIMIT = 20;
// The group into which the gateway folds the names beyond its bound.
const OVERFLOW_GROUP_NAME = "(other)";
const COUNT_AXIS = { format: formatCount, formatTick: formatCompactCount, minimumAxisLimit: 2 };
// Indexed by the `orderBy` value, which is also the field's name.
const METRICS = {
  cost: {
    label: "Spending",
    fields: [{ name: "cost", label: "Spending", className: "success" }],
    format: formatCost,
    formatTick: (dollars) =>
      dollars < 1 ? formatCost(dollars) : `$${formatCompactCount(dollars)}`,
    minimumAxisLimit: 0.002,
    describeTotal: (total) => `${formatCompactCount(total.totalTokens)} tokens`,
  },
  requests: {
    label: "Requests",
    fields: [
      { name: "requests", label: "Admitted", className: "success" },
      { name: "refusals", label: "Refused", className: "warning" },
    ],
    ...COUNT_AXIS,
    describeTotal: (total) => (total.refusals ? `and ${formatCount(total.refusals)} refused` : ""),
  },
  errors: {
    label: "Errors",
    fields: [{ name: "errors", label: "Errors", className: "error" }],
    ...COUNT_AXIS,
    describeTotal: ({ errors, requests }) =>
      requests ? `${formatPercentage(errors / requests)} of requests` : "",
  },
  firstContentMs: {
    label: "First token",
    fields: [{ name: "firstContentMs", label: "Mean", className: "success" }],
    format: formatDuration,
    formatTick: formatDuration,
    minimumAxisLimit: 10,
    isLine: true,
    describeTotal: (total) => (total.firstContentMs === undefined ? "" : "mean"),
  },
};

const selectOption = (options, value) =>
  Object.hasOwn(options, value) ? value : Object.keys(options)[0];

/** `name`, if given, limits the charts to one key, model or user. */
const parseQuery = (query) => ({
  period: selectOption(PERIODS, query.period),
  groupBy: selectOption(DIMENSIONS, query.groupBy),
  orderBy: selectOption(METRICS, query.orderBy),
  name: query.name,
});

const changeQuery = (changes) => navigateTo("overview", { ...parseRoute().query, ...changes });

function createSegmentedControl(name, ariaLabel, labelsByValue, onchange) {
  const options = Object.entries(labelsByValue).map(([value, label]) =>
    createElement("label", {}, createElement("input", { type: "radio", name, value }), label),
  );
  return createElement("fieldset.segmented-control", { ariaLabel, onchange }, ...options);
}

const nameInput = createNameFilter("groupName");
const toolbar = createElement(
  "form.toolbar",
  {
    onsubmit(event) {
      event.preventDefault();
      changeQuery({ name: nameInput.value });
    },
  },
  createSegmentedControl("period", "Period", PERIODS, ({ target }) =>
    changeQuery({ period: target.value }),
  ),
  createSegmentedControl("groupBy", "Group by", DIMENSIONS, ({ target }) =>
    changeQuery({ groupBy: target.value, name: "" }),
  ),
  nameInput,
);

export const overviewView = {
  title: "Overview",
  toolbar,
  refreshIntervalMs: 15_000,

  applyQuery(query) {
    const { period, groupBy, name = "" } = parseQuery(query);
    toolbar.elements.period.value = period;
    toolbar.elements.groupBy.value = groupBy;
    nameInput.ariaLabel = nameInput.placeholder = `Show one ${groupBy}`;
    if (nameInput.defaultValue !== name) nameInput.value = nameInput.defaultValue = name;
  },

  fetchData(route, signal) {
    const { name, ...query } = parseQuery(route.query);
    const fetchStats = (query) => fetchAdminJson("stats", { query, signal });
    return Promise.all([
      fetchStats({ ...query, limit: GROUP_LIMIT }),
      name && fetchStats({ period: query.period, [query.groupBy]: name }),
    ]);
  },

  render([report, filteredReport], route) {
    const query = parseQuery(route.query);
    if (!report.total.requests && !report.total.refusals) {
      const text =
        "Spending, errors and first-token time appear here when requests end. The demo models are free.";
      const title = `No requests in the last ${PERIODS[query.period]}`;
      return [createEmptyState(title, createElement("p", {}, text), createPlaygroundLink())];
    }
    const charts = Object.values(METRICS).map((metric) =>
      createChart(metric, filteredReport || report),
    );
    return [
      query.name && createFilterBanner(query, report),
      setPatchKey("charts", createElement("div.charts", {}, ...charts)),
      setPatchKey("groups", createGroupSection(query, report)),
    ];
  },
};

function createFilterBanner(query, report) {
  const { groupBy, name } = query;
  return createElement(
    "p.filter-banner",
    {},
    createElement("span", {}, `${DIMENSIONS[groupBy]}: `, createElement("b", {}, createName(name))),
    createLink("requests", { [groupBy]: name, since: report.series[0].time }, "View requests"),
    createLink("overview", { ...query, name: "" }, `Show all ${groupBy}s`),
  );
}

const createRefusalCount = ({ refusals }) =>
  refusals > 0 &&
  createElement("small.muted", {}, ` +\u00a0${formatCompactCount(refusals)}\u00a0refused`);

function createGroupSection(query, report) {
  const { groupBy, orderBy } = query;
  const metricColumns = Object.entries(METRICS).map(([field, { label, format, fields }]) => {
    const maximum = Math.max(...report.groups.map((group) => group[field] ?? 0)) || 1;
    const createBar = (value = 0) =>
      setCssVariables(createElement(`i.meter.${fields[0].className}`), { ratio: value / maximum });
    return {
      label,
      className: "measure",
      header: createLink("overview", { ...query, orderBy: field }, label),
      ariaSort: field === orderBy ? "descending" : undefined,
      render: (group) => [
        format(group[field]),
        field === "requests" && createRefusalCount(group),
        createBar(group[field]),
      ],
    };
  });
  const renderName = ({ name }) => {
    if (!name) return createElement("span.muted", {}, `No ${groupBy}`);
    if (name === OVERFLOW_GROUP_NAME) return createElement("span.muted", {}, `Other ${groupBy}s`);
    const properties = {
      href: buildHref("overview", { ...query, name }),
      onclick: () => scrollTo(0, 0),
    };
    return createElement(
      "a",
      { ...properties, ariaCurrent: name === query.name ? "true" : null },
      createName(name),
    );
  };
  const title = `By ${groupBy}`;
  return createElement(
    "section",
    {},
    createElement(
      "header.section-header",
      {},
      createElement("h3", {}, title),
      report.groups.length === GROUP_LIMIT &&
        createNote(`Top ${formatQuantity(GROUP_LIMIT, groupBy)}`),
      createElement(
        "button.text-button",
        { onclick: () => downloadUsage(query, report) },
        "Export CSV",
      ),
    ),
    createTable({
      label: title,
      className: "stacked sortable",
      columns: [{ label: DIMENSIONS[groupBy], render: renderName }, ...metricColumns],
      rows: report.groups,
      getRowKey: (group) => group.name,
    }),
  );
}

/** Saves the ledger's rows for the UTC days that the period touches. */
async function downloadUsage({ groupBy, name }, report) {
  const since = report.series[0].time.slice(0, 10);
  const query = { groupBy: `day,${groupBy}`, since, [groupBy]: name, format: "csv" };
  try {
    const href = URL.createObjectURL(await (await sendAdminRequest("usage", { query })).blob());
    createElement("a", { href, download: `usage-by-${groupBy}-since-${since}.csv` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  } catch (error) {
    getElement("refresh-error").replaceChildren(...renderError(createErrorEntry(error)));
    scrollTo(0, 0);
  }
}
