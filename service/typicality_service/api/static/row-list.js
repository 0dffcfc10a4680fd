// The paged list of rows beside the map, and its download.
//
// A list is { name, title, description, path, exportPath, query, exportQuery, offset }. GET `path` returns a page
// of its rows, and GET `${path}/rows` the indices of all of them.

import { createSignalSource, downloadFile, fetchJson, fetchNpy } from "./api.js";
import { getElement } from "./dom.js";
import { formatCount, formatRowCount } from "./format.js";
import { wrapWithErrorDisplay } from "./messages.js";
import { createRowItem } from "./row-item.js";
import { highlightRows, setMarker } from "./scatterplot.js";

const PAGE_SIZE = 50;

const panel = getElement("list");
const rowsElement = getElement("rows");
const renewSignal = createSignalSource();

let currentIndex;
let lists = []; // a stack, whose last list is displayed
let isLoading = false;

export function resetRowList(index) {
  renewSignal();
  currentIndex = index;
  lists = [];
  isLoading = false;
  panel.hidden = true;
  rowsElement.replaceChildren();
  getElement("search").reset();
}

export function isRowListOpen() {
  return isLoading || lists.length > 0;
}

export function openRowList(list) {
  return renderLists([list]);
}

export function openPolygon(vertices) {
  const polygon = vertices.flat().map((value) => Number(value.toPrecision(6))).join(",");
  return openRowList(createSelection("lasso", "Lasso", { polygon }));
}

// The Back button returns to the list that was displayed, at its scroll position.
export function openNeighbours(row) {
  const list = createSelection(`neighbours-${row}`, `Row ${row} and its neighbours`, { neighbours_of: row });
  if (lists.length > 0) lists.at(-1).scrollTop = rowsElement.scrollTop;
  return renderLists([...lists, list]);
}

function createSelection(name, title, query) {
  const path = `indexes/${currentIndex.id}/selection`;
  return { name, title, path, exportPath: `${path}/export`, query };
}

// Changes nothing until both responses have arrived, so the download always matches the displayed list.
async function renderLists(newLists) {
  const list = newLists.at(-1);
  const { path, query, offset = 0 } = list;
  const signal = renewSignal();
  panel.ariaBusy = isLoading = true;
  try {
    const [page, rows] = await Promise.all([
      fetchJson(path, { query: { ...query, offset, limit: PAGE_SIZE }, signal }),
      list.rows ?? fetchNpy(`${path}/rows`, Uint32Array, { query, signal }),
    ]);
    signal.throwIfAborted();
    lists = newLists.with(-1, { ...list, offset, rows });
    renderPage(lists.at(-1), page);
  } finally {
    if (!signal.aborted) panel.ariaBusy = isLoading = false;
  }
}

function renderPage({ name, title, description, offset, rows, scrollTop = 0, query }, { total, items }) {
  panel.hidden = false;
  getElement("list-title").textContent = title;
  getElement("list-description").textContent = description ?? formatRowCount(total);
  getElement("back").hidden = lists.length < 2;
  for (const button of getElement("findings").children) button.ariaPressed = button.name === name;

  const centerItem = "neighbours_of" in query ? items[0] : undefined;
  rowsElement.replaceChildren(...items.map((item, position) => {
    const element = createRowItem(item);
    element.classList.toggle("group-start", position > 0 && item.group !== items[position - 1].group);
    element.onpointerenter = element.firstChild.onfocus = () => setMarker(item);
    element.onpointerleave = () => setMarker(centerItem);
    element.firstChild.onclick = wrapWithErrorDisplay(() => getSelection().isCollapsed && openNeighbours(item.row));
    return element;
  }));
  rowsElement.scrollTop = scrollTop;

  const end = offset + items.length;
  getElement("range").textContent = total ? `${formatCount(offset + 1)} to ${formatCount(end)} of ${formatCount(total)}` : "";
  getElement("previous").disabled = offset === 0;
  getElement("next").disabled = end >= total;
  getElement("download").disabled = total === 0;
  highlightRows(rows);
  setMarker(centerItem);
}

function changePage(step) {
  const list = lists.at(-1);
  return renderLists(lists.with(-1, { ...list, offset: list.offset + step * PAGE_SIZE, scrollTop: 0 }));
}

getElement("previous").onclick = wrapWithErrorDisplay(() => changePage(-1));
getElement("next").onclick = wrapWithErrorDisplay(() => changePage(1));
getElement("back").onclick = wrapWithErrorDisplay(() => renderLists(lists.slice(0, -1)));

getElement("search").onsubmit = wrapWithErrorDisplay(async (event) => {
  const search = event.target.elements.search.value.trim();
  if (search) await openRowList(createSelection("search", `Search for “${search}”`, { search }));
});

getElement("download").onclick = wrapWithErrorDisplay(() => {
  const { name, exportPath, query, exportQuery } = lists.at(-1);
  const format = getElement("format").value;
  return downloadFile(exportPath, { ...query, ...exportQuery, format }, `${currentIndex.fileStem}-${name}.${format}`);
});
