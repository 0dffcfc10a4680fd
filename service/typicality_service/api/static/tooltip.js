// The tooltip of the point under the pointer.

import { createSignalSource, fetchJson } from "./api.js";
import { createElement, getElement } from "./dom.js";

const OFFSET = "12px";

const container = getElement("map");
const tooltip = getElement("tip");
const renewSignal = createSignalSource();

// `left` and `top` are the point's position in the map, in pixels. A failed request shows no tooltip and no error.
export async function showTooltip(indexId, row, [left, top]) {
  const options = { signal: renewSignal(), retryTimeout: -1 };
  const record = await fetchJson(`indexes/${indexId}/rows/${row}`, options).catch(() => {});
  if (!record) return;

  const lines = [`row ${record.row}`];
  if (record.id !== null) lines.push(`id ${record.id}`);
  if (record.label !== null) lines.push(`label ${record.label}`);
  if (record.text) lines.push(record.text);
  tooltip.replaceChildren(...lines.map((line) => createElement("div", {}, line)));
  if (record.image) tooltip.append(createElement("img", { src: record.image, alt: "" }));

  tooltip.style.left = `${left}px`;
  tooltip.style.top = `${top}px`;
  tooltip.style.translate = `${computeShift(left, container.clientWidth)} ${computeShift(top, container.clientHeight)}`;
  tooltip.hidden = false;
}

export function hideTooltip() {
  renewSignal();
  tooltip.hidden = true;
}

// Returns the CSS translation along one axis that moves the tooltip from its point towards the plot's center.
function computeShift(position, containerSize) {
  return position < containerSize / 2 ? OFFSET : `calc(-100% - ${OFFSET})`;
}
