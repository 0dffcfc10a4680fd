// Text formats for numbers, dates and index titles.

export function formatCount(count) {
  return count.toLocaleString("en");
}

export function formatRowCount(count) {
  return count === 1 ? "1 row" : `${formatCount(count)} rows`;
}

export function formatNumber(value, significantDigits = 3) {
  return String(Number.isInteger(value) ? value : Number(value.toPrecision(significantDigits)));
}

export function formatDate(timestamp) {
  return new Date(timestamp).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
}

export function formatTitle({ id, names, fileName }) {
  return names.join(", ") || fileName || id.slice(0, 12);
}
