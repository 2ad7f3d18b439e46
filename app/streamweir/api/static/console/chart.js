// Time-series charts. They are laid out by CSS, so text keeps its size at every width.

import { createElement } from "../playground/dom.js";
import { createTable } from "./components.js";
import { formatDayAndHour, formatHour, formatUtcDay } from "./format.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const TIME_LABEL_COUNT = 4;

export function setCssVariables(element, variables) {
  for (const [name, value] of Object.entries(variables))
    element.style.setProperty(`--${name}`, value);
  return element;
}

/**
 * Draws the `fields` of `report.series`, each `{ name, label, className }`, as stacked bars, or as
 * a line if `metric.isLine`. The table after the plot has the same values.
 */
export function createChart(metric, report) {
  const { label, fields, format, describeTotal } = metric;
  const isHourly = report.interval === "hour";
  const formatPointTime = isHourly ? formatDayAndHour : formatUtcDay;
  const columns = [
    { label: isHourly ? "Hour" : "Day (UTC)", render: (point) => formatPointTime(point.time) },
    ...fields.map(({ name, label }) => ({
      label,
      className: "number",
      render: (point) => format(point[name]),
    })),
  ];
  const table = createTable({
    label: `${label} over time`,
    columns,
    rows: report.series.toReversed(),
    className: "",
  });
  return createElement(
    "section.card.chart",
    { ariaLabel: label },
    createElement("h3", {}, label),
    createElement(
      "p.total",
      {},
      createElement("b", {}, format(report.total[fields[0].name])),
      " ",
      createElement("span", {}, describeTotal(report.total)),
    ),
    createPlot(metric, report.series, formatPointTime, isHourly ? formatHour : formatUtcDay),
    createElement(
      "details",
      {},
      createElement("summary", { ariaLabel: `${label} as a table` }, "Table"),
      createElement(
        "div.scroll-container",
        { tabIndex: 0, role: "group", ariaLabel: `${label} values` },
        table,
      ),
    ),
    fields.length > 1 && createLegend(fields),
  );
}

export const createLegend = (items) =>
  createElement(
    "p.legend",
    { ariaHidden: "true" },
    ...items.map(({ label, className }) => createElement("span", { className }, label)),
  );

function createPlot(
  { fields, format, formatTick, isLine, minimumAxisLimit },
  series,
  formatPointTime,
  formatTimeLabel,
) {
  const sums = series.map((point) => fields.reduce((sum, { name }) => sum + (point[name] ?? 0), 0));
  const axisLimit = computeAxisLimit(Math.max(...sums) || minimumAxisLimit, minimumAxisLimit);
  const timeLabelStep = Math.ceil(series.length / TIME_LABEL_COUNT);
  const columns = series.map((point, index) => {
    const marks = fields
      .filter(({ name }) => (isLine ? point[name] !== undefined : point[name]))
      .map(({ name, className }) =>
        setCssVariables(createElement(`i.${isLine ? "dot" : "bar"}.${className}`), {
          ratio: point[name] / axisLimit,
        }),
      );
    const values = fields.map(({ name, label }) => `${label}: ${format(point[name])}`);
    const tooltip = createElement(
      "span.tooltip",
      {},
      [formatPointTime(point.time), ...values].join("\n"),
    );
    const hasTimeLabel = index % timeLabelStep === Math.floor((timeLabelStep - 1) / 2);
    const timeLabel =
      hasTimeLabel && createElement("span.time-label", {}, formatTimeLabel(point.time));
    setCssVariables(tooltip, { ratio: (index + 0.5) / series.length });
    return createElement("div", {}, createElement("div.marks", {}, ...marks, timeLabel), tooltip);
  });
  const ticks = [axisLimit, axisLimit / 2].map(formatTick);
  return createElement(
    "div.plot",
    { ariaHidden: "true" },
    createElement(
      "div.ticks",
      {},
      ...[...ticks, "0"].map((tick) => createElement("span", {}, tick)),
    ),
    createElement(
      "div.columns",
      {},
      ...columns,
      isLine && createLine(series, fields[0].name, axisLimit),
    ),
  );
}

/** Returns a round number that is at least `maximum`, and whose half is round too. */
function computeAxisLimit(maximum, minimumLimit) {
  const magnitude = 10 ** Math.floor(Math.log10(maximum));
  const factor = [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].find(
    // An odd limit would put a fractional count on the axis.
    (factor) => factor * magnitude >= maximum && (magnitude !== 1 || factor % 2 === 0),
  );
  return Math.max((factor ?? 10) * magnitude, minimumLimit);
}

/** The line has a gap at each point without a value. */
function createLine(series, name, axisLimit) {
  const commands = series.map((point, index) => {
    if (point[name] === undefined) return "";
    const command = series[index - 1]?.[name] === undefined ? "M" : "L";
    return `${command}${index + 0.5},${1 - point[name] / axisLimit}`;
  });
  const svg = document.createElementNS(SVG_NAMESPACE, "svg");
  svg.setAttribute("viewBox", `0 0 ${series.length} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg
    .appendChild(document.createElementNS(SVG_NAMESPACE, "path"))
    .setAttribute("d", commands.join(""));
  return svg;
}
