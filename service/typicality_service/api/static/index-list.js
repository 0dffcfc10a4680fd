// The sidebar's list of indexes, each with a delete button.

import { fetchBody, fetchJson } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { formatDate, formatRowCount, formatTitle } from "./format.js";
import { wrapWithErrorDisplay } from "./messages.js";

// Renders the list, and returns the summary of the index whose id or name is `reference`, if any.
export async function renderIndexList(reference, signal, onDelete) {
  const [summaries, fileNames] = await Promise.all([
    fetchJson("indexes", { signal }),
    fetchJson("file-names", { signal }),
  ]);
  for (const summary of summaries) summary.fileName = fileNames[summary.id];
  const selected = summaries.find(({ id, names }) => id === reference || names.includes(reference));
  const entries = summaries.toReversed().map((summary) => createEntry(summary, summary === selected, onDelete));
  getElement("indexes").replaceChildren(...entries);
  return selected;
}

function createEntry(summary, isSelected, onDelete) {
  const { id, names, fileName, info } = summary;
  const title = formatTitle(summary);
  const details = info.rows ? [names.length > 0 && fileName, formatRowCount(info.rows)] : ["damaged"];
  const lines = [details.filter(Boolean).join(" · "), info.created && formatDate(info.created)].filter(Boolean);
  const link = createElement("a", { href: `#${id}` }, title, ...lines.map((line) => createElement("small", {}, line)));
  const onclick = wrapWithErrorDisplay(async () => {
    if (!confirm(`Delete the index “${title}”? This cannot be undone.`)) return;
    await deleteIndex(id);
    await onDelete(id);
  });
  const button = createElement("button", { onclick, title: "Delete", ariaLabel: `Delete ${title}` }, "×");
  return createElement("div", { ariaCurrent: String(isSelected) }, link, button);
}

async function deleteIndex(id) {
  try {
    await fetchBody(`indexes/${id}`, "text", { method: "DELETE" });
  } catch (error) {
    if (error.status !== 404) throw error; // a retry, or another client, finds it already deleted
  }
}
