// Renders one row of a list.

import { createElement } from "./dom.js";
import { formatNumber } from "./format.js";

// Each field that only some lists have, with its format.
const NOTE_FORMATS = {
  score: (score) => `score ${formatNumber(score)}`,
  group: (group) => `group ${group}`,
  test_row: (row) => `test row ${row}`,
  distance: (distance) => `distance ${formatNumber(distance)}`,
};

// Returns an <li> whose only child is a button.
export function createRowItem(item) {
  const notes = Object.entries(NOTE_FORMATS)
    .filter(([field]) => field in item)
    .map(([field, formatNote]) => formatNote(item[field]));
  const heading = [`row ${item.row}`, ...("id" in item ? [`id ${item.id}`] : []), ...notes].join(" · ");
  const content = createElement("span", {}, createElement("small", {}, heading));
  if ("label" in item) content.append(createLabelLine(item));
  if (item.text) content.append(createElement("span", { className: "text", dir: "auto" }, item.text));

  const button = createElement("button", { title: "Show the neighbours" }, content);
  if (item.image) button.prepend(createElement("img", { src: item.image, alt: "" }));
  const element = createElement("li", {}, button);
  element.dataset.row = item.row;
  return element;
}

function createLabelLine({ label, suggested_label: suggestedLabel = label }) {
  const line = createElement("span", { className: "label" }, "label ", createElement("bdi", {}, label));
  if (suggestedLabel !== label) line.append(", suggested ", createElement("bdi", {}, suggestedLabel));
  return line;
}
