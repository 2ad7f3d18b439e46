// Formats numbers and times. An absent value is a dash.

export const ABSENT_VALUE = "–";

const createNumberFormatter = (options) => new Intl.NumberFormat("en-US", options).format;
const createTimeFormatter = (options) => {
  const { format } = new Intl.DateTimeFormat("en-US", { hourCycle: "h23", ...options });
  return (time) => format(new Date(time));
};

const CURRENCY = { style: "currency", currency: "USD" };
const DAY = { month: "short", day: "numeric" };
const MINUTE = { hour: "2-digit", minute: "2-digit" };
const formatCents = createNumberFormatter(CURRENCY);
const formatSmallCost = createNumberFormatter({ ...CURRENCY, maximumSignificantDigits: 2 });
const formatThreeDigits = createNumberFormatter({ maximumSignificantDigits: 3 });

export const formatCount = createNumberFormatter();
export const formatCompactCount = createNumberFormatter({
  notation: "compact",
  maximumSignificantDigits: 3,
});
export const formatPercentage = createNumberFormatter({
  style: "percent",
  maximumSignificantDigits: 2,
});
export const formatHour = createTimeFormatter(MINUTE);
export const formatDayAndHour = createTimeFormatter({ ...DAY, ...MINUTE });
export const formatUtcDay = createTimeFormatter({ ...DAY, timeZone: "UTC" });
export const formatTime = createTimeFormatter({ ...DAY, ...MINUTE, second: "2-digit" });
export const formatFullTime = createTimeFormatter({ dateStyle: "medium", timeStyle: "long" });
export const formatExpiryTime = createTimeFormatter({ dateStyle: "medium", timeStyle: "short" });

export const formatQuantity = (count, noun) =>
  `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export function formatCost(dollars) {
  if (dollars === undefined) return ABSENT_VALUE;
  return dollars > 0 && dollars < 0.095 ? formatSmallCost(dollars) : formatCents(dollars);
}

export function formatDuration(milliseconds) {
  if (milliseconds === undefined) return ABSENT_VALUE;
  if (milliseconds < 999.5) return `${Math.round(milliseconds)} ms`;
  if (milliseconds < 60_000) return `${formatThreeDigits(milliseconds / 1000)} s`;
  return formatElapsedTime(milliseconds);
}

export function formatElapsedTime(milliseconds) {
  const seconds = Math.max(0, Math.floor(milliseconds / 1000));
  const minutes = Math.floor(seconds / 60);
  if (minutes >= 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${seconds % 60} s` : `${seconds} s`;
}

/** Converts an RFC 3339 time to the value of a `datetime-local` input. */
export function toLocalInputValue(time) {
  const date = new Date(time ?? NaN);
  if (Number.isNaN(date.getTime())) return "";
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
}

export const fromLocalInputValue = (value) => (value ? new Date(value).toISOString() : null);
